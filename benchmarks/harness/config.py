"""The interface of a benchmark: the `Config` that it receives, the rows that it produces, and how it is skipped."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

CHECKOUT_DIRECTORY = Path(__file__).parents[2]

type Cell = str | float | list[int] | None
# One row of a result table, by column name.
type Row = dict[str, Cell]
# Functions by row name, each of which returns one row or yields several. Building this dict must initialize no device.
type Measurements = dict[str, Callable[[], Row | Iterable[Row]]]
# A generator of rows runs as a unit. The rows of `Measurements` can be selected by name, and fail independently.
type Benchmark = Callable[[Config], Iterator[Row] | Measurements]


@dataclasses.dataclass(frozen=True)
class Config:
    """The command-line options that every benchmark receives.

    Attributes:
        data_directory: The directory with the public instances (`--data`).
        repeat_count: The number of timings to take the median of (`--repeats`).
        is_quick: Whether to use minimal sizes, which only check that a benchmark runs (`--quick`).
    """

    data_directory: Path
    repeat_count: int
    is_quick: bool

    def skip_if_quick(self) -> None:
        """Skip the calling benchmark if `is_quick` is set."""
        if self.is_quick:
            raise SkipBenchmark("not supported with --quick")


class SkipBenchmark(Exception):
    """Raised when a benchmark cannot run in this environment. The message is reported as the reason."""
