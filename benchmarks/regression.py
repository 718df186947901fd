"""Compare the time of warm CPU calls in this checkout and in another, in two worker processes that alternate."""

# A worker imports this module before it selects its checkout, so the top level must import neither jaxnet nor JAX.
import argparse
import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.harness.config import CHECKOUT_DIRECTORY, Config, Row
from benchmarks.harness.report import Report, compare_with_maximum, format_table
from benchmarks.harness.worker import Worker, WorkerError

_MIN_SAMPLE_SECONDS = 0.1  # a shorter call is repeated within one sample
_COOLDOWN_SECONDS = 0.03  # for the other worker's threads to stop spin-waiting
_MIN_PAIR_COUNT = 4
_MAX_RATIO = 1.05


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the time ratio of each selected call. Return the exit status, which is 1 if a call raised an exception."""
    from benchmarks.regression_calls import CALLS

    parser = argparse.ArgumentParser("python -m benchmarks.regression", description=__doc__)
    parser.add_argument("other_checkout", type=Path, help="the directory that contains the baseline's jaxnet/")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a substring of a name in: {'; '.join(CALLS)}")
    parser.add_argument("--seconds", type=float, default=4, help="the sampling time for each row (default: 4)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    parser.add_argument("--quick", action="store_true", help="use minimal sizes, only to check that the calls run")
    options = parser.parse_args(arguments)
    if not (options.other_checkout / "jaxnet" / "__init__.py").is_file():
        parser.error(f"{options.other_checkout} has no jaxnet package")
    if unmatched := [pattern for pattern in options.names if not any(pattern in name for name in CALLS)]:
        parser.error(f"no row's name contains {unmatched[0]!r}")

    config, report = Config(Path(), _MIN_PAIR_COUNT, options.quick), Report(options.json)
    checkouts = [CHECKOUT_DIRECTORY.resolve(), options.other_checkout.resolve()]
    print(f"The ratio is the time of {checkouts[0]} divided by that of {checkouts[1]}.", flush=True)
    with contextlib.closing(Worker()) as current_worker, contextlib.closing(Worker()) as baseline_worker:
        for name in CALLS:
            if options.names and not any(pattern in name for pattern in options.names):
                continue
            samplers = [
                functools.partial(_request_sample, worker, checkout, name, config)
                for worker, checkout in zip((current_worker, baseline_worker), checkouts, strict=True)
            ]
            try:
                row = compare_samplers(samplers, 0 if options.quick else options.seconds)
            except WorkerError as error:
                row = {"error": str(error)}
            report.add_row("regression", {"row": name} | row)
    print(f"\n{format_table(report.tables['regression'])}")
    return int(report.error_count > 0)


def compare_samplers(samplers: Sequence[Callable[[], float]], min_seconds: float) -> Row:
    """Return the median times of two samplers, and the median and quartiles of the first's time over the second's.

    A sampler returns one duration in seconds. Pairs are sampled in alternating order for at least `min_seconds`.
    """
    for take_sample in samplers:
        take_sample()  # the first call compiles
    pairs: list[list[float]] = []
    end_time = time.monotonic() + min_seconds
    while len(pairs) < _MIN_PAIR_COUNT or time.monotonic() < end_time:
        stride = 1 if len(pairs) % 2 else -1
        pairs.append([take_sample() for take_sample in samplers[::stride]][::stride])
    current_seconds, baseline_seconds = (statistics.median(samples) for samples in zip(*pairs, strict=True))
    ratios = [current / baseline for current, baseline in pairs]
    lower_quartile, median, upper_quartile = statistics.quantiles(ratios, method="inclusive")
    return {
        "ms": 1000 * current_seconds,
        "baseline ms": 1000 * baseline_seconds,
        "pairs": len(pairs),
        "quartiles": f"{lower_quartile:.2f} to {upper_quartile:.2f}",
        **compare_with_maximum("ratio", median, _MAX_RATIO),
    }


def _request_sample(worker: Worker, checkout: Path, name: str, config: Config) -> float:
    """Return the mean seconds of the call `name`, as `worker` measures it with the jaxnet in `checkout`."""
    time.sleep(_COOLDOWN_SECONDS)
    (seconds,) = worker.run_generator(_measure_sample, checkout, name, config)
    return seconds


def _measure_sample(checkout: Path, name: str, config: Config) -> Iterator[float]:
    """Repeat the call `name` for at least `_MIN_SAMPLE_SECONDS`, and yield its mean duration. This runs in a worker."""
    _import_jaxnet(checkout)
    call, call_count, start_time = _build_call(name, config), 0, time.perf_counter()
    while not call_count or time.perf_counter() - start_time < _MIN_SAMPLE_SECONDS:
        call()
        call_count += 1
    yield (time.perf_counter() - start_time) / call_count


def _import_jaxnet(checkout: Path) -> None:
    """Import jaxnet from `checkout`, with JAX restricted to the CPU. Raise `ImportError` if another copy is loaded."""
    if "jaxnet" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"
        sys.path.insert(0, str(checkout))
    import jaxnet

    if Path(jaxnet.__file__).parents[1] != checkout:
        raise ImportError(f"jaxnet was imported from {jaxnet.__file__}, not from {checkout}.")


@functools.lru_cache(maxsize=1)
def _build_call(name: str, config: Config) -> Callable[[], object]:
    """Build the call `name`. The cache lets consecutive samples reuse its inputs."""
    from benchmarks.regression_calls import CALLS

    return CALLS[name].build_call(config)


if __name__ == "__main__":
    sys.exit(main())
