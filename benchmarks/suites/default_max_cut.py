"""The mean time of `jn.solve(problem, target=...)` to a cut, compared with D-Wave's annealer at its best run length."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import get_core_count
from benchmarks.harness.timing import time_call
from benchmarks.peers.spin_annealers import Annealer, make_peer_annealers
from benchmarks.problems.generators import make_dense_graph
from benchmarks.problems.public_instances import list_instances

_GSET_FAMILIES = {
    "random": ("G1", "G2", "G6", "G43", "G22", "G27"),
    "toroidal": ("G11", "G12", "G32"),
    "planar": ("G14", "G18", "G35"),
}
_TARGET_FRACTIONS = {"random": 1, "toroidal": 1, "planar": 0.998, "dense": 0.995}  # of the best known cut
_DENSE_REFERENCE_SECONDS = 3
_TIME_LIMIT = 20  # of one call, which only bounds a miss


class _Effort(NamedTuple):
    """How much is sampled on one graph."""

    seed_count: int  # of jaxnet
    sweep_counts: Sequence[int]  # of the peer
    peer_seconds: float  # at each sweep count


_SMALL_EFFORT = _Effort(20, (250, 1000, 4000, 16_000), 2)
_LARGE_EFFORT = _Effort(10, (4000, 16_000, 64_000), 10)
_DENSE_EFFORT = _Effort(20, (200, 400, 800, 1600), 4)
_QUICK_EFFORT = _Effort(1, (50,), 0.01)


def measure_default_time_to_cut(config: Config) -> Iterator[Row]:
    """Time the default search and `dwave-samplers` to a cut. Both use every core, and compilation is excluded.

    The last rows are the geometric means of the ratios in each family, and of those of all Gset graphs.
    """
    ratios: dict[str, list[float]] = {}
    for family, problem, best_known, effort in _list_cases(config):
        target = math.ceil(_TARGET_FRACTIONS[family] * best_known)
        seconds, miss_count = _time_default_search(problem, target, effort.seed_count)
        row: Row = {"graph": problem.name, "family": family, "target": target}
        row |= {"jaxnet ms": 1000 * seconds, "misses": miss_count}
        for annealer in make_peer_annealers(problem, ("dwave",)).values():
            peer_seconds, sweeps, hit_count = _estimate_peer_time(annealer, target, effort)
            row |= {"dwave ms": 1000 * peer_seconds, "sweeps": sweeps, "hits": hit_count}
            row["ratio"] = ratio = peer_seconds / seconds
            for group in (family,) if family == "dense" else (family, "all Gset"):
                ratios.setdefault(group, []).append(ratio)
        yield row
    for group in sorted(ratios, key=lambda group: group == "all Gset"):
        yield {"graph": "geometric mean", "family": group, "ratio": statistics.geometric_mean(ratios[group])}


def _list_cases(config: Config) -> Iterator[tuple[str, jn.MaxCut, float, _Effort]]:
    """Yield each graph with its family, its best known cut and its sampling effort."""
    instances = {row["name"]: (path, row) for path, row in list_instances(config, "gset/best_known.csv")}
    for family, names in _GSET_FAMILIES.items():
        for path, metadata in (instances[name] for name in names if name in instances):
            effort = _LARGE_EFFORT if int(metadata["n"]) > 1000 else _SMALL_EFFORT
            yield family, jn.load(path), float(metadata["best_known"]), _QUICK_EFFORT if config.is_quick else effort
    for vertex_count in () if config.is_quick else (1000, 2000):
        problem = make_dense_graph(vertex_count)
        yield "dense", problem, jn.solve(problem, time_limit=_DENSE_REFERENCE_SECONDS).value, _DENSE_EFFORT


def _time_default_search(problem: jn.MaxCut, target: float, seed_count: int) -> tuple[float, int]:
    """Return the wall-clock seconds of all calls divided by the number that reach `target`, and the miss count."""

    def time_search(seed: int) -> tuple[float, bool]:
        seconds, result = time_call(lambda: jn.solve(problem, target=target, time_limit=_TIME_LIMIT, seed=seed))
        return seconds, result.value >= target

    time_search(seed_count)  # the first call compiles
    seconds, hits = zip(*map(time_search, range(seed_count)), strict=True)
    return sum(seconds) / max(sum(hits), 1), seed_count - sum(hits)


def _estimate_peer_time(annealer: Annealer, target: float, effort: _Effort) -> tuple[float, int, int]:
    """Return the least mean seconds to `target` over the sweep counts, with that sweep count and its number of hits.

    Each core repeats anneals until one of them hits. A sample without a hit counts as one hit, which favors the peer.
    """
    core_count, estimates = get_core_count(), []
    for sweeps in effort.sweep_counts:
        first_seconds, first_cuts = time_call(lambda sweeps=sweeps: annealer(sweeps, core_count, 1))
        round_count = max(int(effort.peer_seconds / first_seconds) - 1, 1)
        seconds, cuts = time_call(lambda sweeps=sweeps, count=round_count: annealer(sweeps, count * core_count, 2))
        hit_count = int((first_cuts >= target).sum() + (cuts >= target).sum())
        miss_rate = 1 - max(hit_count, 1) / (len(first_cuts) + len(cuts))
        estimates.append((seconds / round_count / (1 - miss_rate**core_count), sweeps, hit_count))
    return min(estimates)
