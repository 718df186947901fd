"""Run benchmarks row by row, under an optional deadline, and report each row as it finishes."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from benchmarks.harness.config import Benchmark, Config, Measurements, Row, SkipBenchmark
from benchmarks.harness.environment import describe_machine
from benchmarks.harness.report import Report, format_table
from benchmarks.harness.worker import Worker, WorkerError, report_exception


class Selection(NamedTuple):
    """The rows of one benchmark to run. `row_names` is `[None]` for a generator, which runs as a unit."""

    name: str
    benchmark: Benchmark
    row_names: Sequence[str | None]


def select_rows(name: str, benchmark: Benchmark, pattern: str, config: Config) -> Selection:
    """Select the rows whose names contain `pattern`. A generator has no row names, so only "" matches it."""
    if inspect.isgeneratorfunction(benchmark):
        return Selection(name, benchmark, [] if pattern else [None])
    measurements = cast(Measurements, benchmark(config))
    return Selection(name, benchmark, [row_name for row_name in measurements if pattern in row_name])


def run_benchmarks(
    selections: Sequence[Selection], config: Config, report: Report, deadline: float | None, row_timeout: float | None
) -> None:
    """Add the machine's description and every selected row to `report`, and print each benchmark's table.

    `deadline` limits the seconds of the entire run, and `row_timeout` those of one row. If either is set, the rows run
    in a worker process, which is killed when the limit expires.
    """
    end_time = time.monotonic() + (math.inf if deadline is None else deadline)

    def run_job[*Arguments](function: Callable[[*Arguments], Iterator[Row]], *arguments: *Arguments) -> Iterator[Row]:
        """Yield the rows of `function(*arguments)`, and a "skipped" or "error" row if it times out or raises."""
        timeout = min(end_time - time.monotonic(), math.inf if row_timeout is None else row_timeout)
        if timeout <= 0:
            yield {"skipped": f"the deadline of {deadline:g} s has passed"}
            return
        try:
            if math.isinf(timeout):
                yield from function(*arguments)
            else:
                yield from worker.run_generator(function, *arguments, timeout=timeout)
        except Exception as error:
            if isinstance(error, TimeoutError) and time.monotonic() >= end_time:
                yield {"skipped": f"stopped at the deadline of {deadline:g} s"}
            elif isinstance(error, TimeoutError) and timeout == row_timeout:
                yield {"error": f"The row exceeded the timeout of {row_timeout:g} s."}
            else:
                yield {"error": str(error) if isinstance(error, WorkerError) else report_exception(error)}

    with contextlib.closing(Worker()) as worker:
        for description in run_job(_yield_machine_description):
            report.set_machine_description(description)
        for name, benchmark, row_names in selections:
            print(f"\n## {name}\n{inspect.getdoc(benchmark)}\n", flush=True)
            for row_name in row_names:
                for row in run_job(_measure_rows, benchmark, row_name, config):
                    report.add_row(name, row if row_name is None else {"row": row_name} | row)
            print(f"\n{format_table(report.tables.get(name, []))}", flush=True)


def _yield_machine_description() -> Iterator[Row]:
    """Wrap `describe_machine` as a job, so that it initializes the devices in the process that runs the rows."""
    yield describe_machine()


def _measure_rows(benchmark: Benchmark, row_name: str | None, config: Config) -> Iterator[Row]:
    """Yield the rows of the measurement `row_name`, or of the generator `benchmark` if `row_name` is None."""
    try:
        rows: Row | Iterable[Row]
        if row_name is None:
            rows = cast(Iterator[Row], benchmark(config))
        else:
            rows = cast(Measurements, benchmark(config))[row_name]()
        yield from [rows] if isinstance(rows, dict) else rows
    except SkipBenchmark as reason:
        yield {"skipped": str(reason)}
