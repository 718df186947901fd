"""The costs of individual restarts, which paired tests need. Only the first starts of each grid point have a record."""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_MAX_STUDY_RECORDS = 2**21
_MAX_POINT_RECORDS = 2**16  # so that the index of a start fits in uint16
_MIN_POINT_RECORDS = 32  # these take less memory than a row's statistics


class RestartRecords(NamedTuple):
    """The records of a table's rows, concatenated. The last axis has the final state, and then the best state seen."""

    counts: Int[np.ndarray, " rows"]
    signs: Int[np.ndarray, " rows"]  # value = sign·cost
    tolerances: Float[np.ndarray, " rows"]  # the rounding error of the problem's best cost
    starts: Int[np.ndarray, " records"]  # the index of each restart's initial state
    costs: Float[np.ndarray, "records 2"]  # NaN if the solution is invalid
    successes: Bool[np.ndarray, "records 2"]

    def select_rows(self, mask: Bool[np.ndarray, " rows"]) -> RestartRecords:
        record_mask = np.repeat(mask, self.counts)
        return RestartRecords._make([*(item[mask] for item in self[:3]), *(item[record_mask] for item in self[3:])])


class RecordBlock(NamedTuple):
    """The records of consecutive starts of one row, with the largest final and best costs that are successes."""

    first_start: int
    costs: Float[np.ndarray, "records 2"]
    thresholds: list[float]


def get_record_limit(point_count: int) -> int:
    """Return the number of starts that have a record at each of `point_count` combinations of labels.

    An extension can only lower the limit, so it has the same records as a new study.
    """
    return min(max(_MAX_STUDY_RECORDS // point_count, _MIN_POINT_RECORDS), _MAX_POINT_RECORDS)


def encode_costs(costs: Float[np.ndarray, "records 2"]) -> str:
    """Return `costs` as base64 of zlib-compressed little-endian float64, or "" if there are none."""
    content = np.asarray(costs, "<f8").tobytes()
    return base64.b64encode(zlib.compress(content, 1)).decode() if content else ""


def decode_costs(text: str) -> Float[np.ndarray, "records 2"]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f8").reshape(-1, 2)


def concatenate_blocks(
    rows: Sequence[Sequence[RecordBlock]], signs: Sequence[int], tolerances: Sequence[float]
) -> RestartRecords | None:
    """Return the records of `rows`, each of which has ascending blocks, or None if there is no block."""
    if not (blocks := [block for row in rows for block in row]):
        return None
    first_starts, costs, thresholds = zip(*blocks, strict=True)
    sizes, all_costs = np.array(list(map(len, costs))), np.concatenate(costs)
    start_offsets: np.ndarray = np.array(first_starts) - (sizes.cumsum() - sizes)
    starts: np.ndarray = np.arange(len(all_costs)) + np.repeat(start_offsets, sizes)
    return RestartRecords(
        counts=np.array([sum(len(block.costs) for block in row) for row in rows]),
        signs=np.array(signs, np.int8),
        tolerances=np.array(tolerances, float),
        starts=starts.astype(np.uint16),
        costs=all_costs,
        successes=all_costs <= np.repeat(thresholds, sizes, 0),
    )
