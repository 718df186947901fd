"""Migration of version 1 study directories, whose journal entries identify their work by shard number.

This module contains a frozen copy of the rule by which version 1 divided a study into shards. Its constants describe
existing directories, so they are independent of the current engine and must not change.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict, TypeIs

from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.io.serialization.digests import compute_value_digest
from jaxnet.studies.entries import JournalEntry, create_entry
from jaxnet.studies.layout import RestartRange
from jaxnet.studies.shards import StudyPlan

_MAX_CANDIDATE_COUNT = 4096


class Version1Manifest(TypedDict):
    """The keys of a version 1 study.json that determine its rows and its shards."""

    grid: list[tuple[str, list[float]]]
    restarts: int
    repeats: int
    reference: list[float | None]  # for each problem
    networks: str  # their digest
    platform: str
    pieces: str  # the digest of the shards


class SeriesShape(NamedTuple):
    """The properties of one network on one problem that determine its version 1 shards."""

    neuron_count: int
    step_count: int
    problem_size: int
    itemsize: int
    sweeps: bool


type SeriesShapes = Mapping[tuple[int, int], SeriesShape]  # by (network index, problem index), in ascending order


def get_series_shapes(plan: StudyPlan) -> SeriesShapes:
    shapes = {}
    for key, series in plan.series.items():
        group = series.problems
        size, itemsize = group.example.problem.n, group.options.dtype.itemsize
        shapes[key] = SeriesShape(group.neuron_count, group.steps, size, itemsize, group.network.sweeps)
    return shapes


def infer_labels(
    manifest: Version1Manifest, networks: Mapping[str, Network], problem_names: Sequence[str]
) -> tuple[list[str], Sequence[str]]:
    """Return the labels of the stored networks and problems. Version 1 omits them, so new ones must be at the end."""
    prefixes = (dict(list(networks.items())[:count]) for count in range(len(networks), 0, -1))
    stored = next((prefix for prefix in prefixes if compute_value_digest(prefix) == manifest["networks"]), networks)
    return list(stored), problem_names[: len(manifest["reference"])]


def is_version_1_manifest(manifest: Mapping[str, object]) -> TypeIs[Version1Manifest]:
    return "pieces" in manifest


def is_version_1_entry(entry: JournalEntry) -> bool:
    return "piece" in entry


def migrate_entry(entry: JournalEntry, shards: Sequence[RestartRange], problems: Sequence[Problem]) -> JournalEntry:
    """Convert a version 1 `entry`: look up its range in `shards`, and compute the tolerance of its cost."""
    shard = shards[entry["piece"]]
    cost, solution = entry.get("cost"), entry.get("solution")
    best = None if cost is None else SuccessCriterion.from_computed_cost(problems[shard.problem], cost, solution)
    return create_entry(shard, entry["tallies"], best, solution)


def reconstruct_shards(manifest: Version1Manifest, shapes: SeriesShapes) -> list[RestartRange] | None:
    """Return the shards by number, or None if no division matches the manifest's "pieces" digest.

    Whether a series could mix grid points in one batch was decided by tracing its network, and was not recorded.
    The digest selects among the possibilities.
    """
    grid_size = math.prod(len(values) for _, values in manifest["grid"])
    point_restarts = manifest["restarts"] * manifest["repeats"]
    series_restarts, is_cpu = grid_size * point_restarts, manifest["platform"] == "cpu"
    full_sizes = {key: _compute_batch_size(shape, series_restarts, is_cpu) for key, shape in shapes.items()}
    mixable = [key for key in shapes if grid_size > 1 and point_restarts < 4 * full_sizes[key]]
    for mixed in itertools.islice(_enumerate_mixed_series(mixable), _MAX_CANDIDATE_COUNT):
        # No shard crosses a multiple of its series' period.
        periods = {key: series_restarts if key in mixed else point_restarts for key in shapes}
        batch_sizes = {key: _compute_batch_size(shape, periods[key], is_cpu) for key, shape in shapes.items()}
        max_batch_count = sum(series_restarts // size for size in batch_sizes.values()) // 256
        shards = [
            RestartRange(*key, start, min(start + shard_size, offset + periods[key]))
            for key, shape in shapes.items()
            for shard_size in [_compute_shard_size(shape, batch_sizes[key], max_batch_count)]
            for offset in range(0, series_restarts, periods[key])
            for start in range(offset, offset + periods[key], shard_size)
        ]
        sizes = [(batch_sizes[key], shape.step_count) for key, shape in shapes.items()]
        if compute_value_digest([list(map(tuple, shards)), sizes]) == manifest["pieces"]:
            return shards
    return None


def _enumerate_mixed_series(keys: Sequence[tuple[int, int]]) -> Iterator[set[tuple[int, int]]]:
    """Yield subsets of `keys`, most likely first: the choice nearly always depends on the network alone."""
    yield from (set(keys), set())
    networks = sorted({network for network, _ in keys})
    for count in range(1, len(networks)):
        for excluded in itertools.combinations(networks, count):
            yield {key for key in keys if key[0] not in excluded}
    for count in range(1, len(keys)):
        yield from (set(keys) - set(excluded) for excluded in itertools.combinations(keys, count))


def _compute_batch_size(shape: SeriesShape, restart_count: int, is_cpu: bool) -> int:
    """Return the version 1 batch size for `restart_count` restarts."""
    restart_bytes = shape.neuron_count * shape.itemsize
    if not is_cpu:
        size = min(restart_count, max(2**24 // restart_bytes, 1))
        unit = 2 ** max(size.bit_length() - 3, 0)
        return -(-size // unit) * unit
    if shape.sweeps and restart_count > 1:
        return 64
    if restart_count <= 2 or restart_bytes > 2**19:
        return 1
    sizes = [size for size in (64, 256) if size * restart_bytes <= 2**18] or [32]
    return max((size for size in sizes if restart_count > 0.75 * size), default=16)


def _compute_shard_size(shape: SeriesShape, batch_size: int, max_batch_count: int) -> int:
    batch_count = min(1e9 / (shape.neuron_count * shape.step_count), 2**20 / shape.problem_size) // batch_size
    return batch_size * max(min(int(batch_count), max_batch_count), 1)
