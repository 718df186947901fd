"""Run control: the deadline, Ctrl-C and the progress bar."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from jaxnet.backend.scopes import bind_context

if TYPE_CHECKING:
    from tqdm import tqdm

_PROGRESS_DELAY_SECONDS = 2.0
_MIN_TIME_LIMIT = 1e-9  # seconds


def as_time_limit(seconds: float) -> float | None:
    """Return a positive time limit even if `seconds` is not positive, or None if `seconds` is infinite."""
    return None if seconds == math.inf else max(seconds, _MIN_TIME_LIMIT)


class RunControl:
    """The clock, stop flag and progress of one stage of a call, shared by its workers. Compilation time is separate.

    `sign` converts `best_cost` to the problem's value for the progress bar. With None, the bar shows no best value,
    which suits a stage that runs several problems.
    """

    def __init__(
        self, time_limit: float | None = None, interrupted: threading.Event | None = None, sign: int | None = 1
    ) -> None:
        self.time_limit, self.sign = time_limit, sign
        self.compile_seconds = 0.0
        self.reserved_seconds = 0.0  # of the time limit, for scoring and merging the results of the last batch
        self.stopped_by: str | None = None
        self.work_planned = self.work_done = 0.0
        self.best_cost = math.inf
        self._interrupted = interrupted or threading.Event()
        self._start_time = time.perf_counter()
        self._compile_start_time: float | None = None

    def create_child(self) -> RunControl:
        """Return a control with no time limit that the same Ctrl-C stops, and that does not move the progress bar."""
        return RunControl(None, self._interrupted, self.sign)

    @contextlib.contextmanager
    def open_child(self, seconds: float) -> Iterator[RunControl]:
        """Yield a child with at most `seconds` of the remaining time, and then add its compilation time to this one."""
        child = self.create_child()
        child.time_limit = as_time_limit(min(seconds, self.seconds_left))
        yield child
        self.compile_seconds += child.compile_seconds

    def add_elapsed_seconds(self, seconds: float) -> None:
        """Advance the clock by `seconds` of work that preceded this control."""
        self._start_time -= seconds

    @contextlib.contextmanager
    def exclude_compilation(self) -> Iterator[None]:
        """Stop the clock inside the `with` block, and add the block's duration to `compile_seconds`."""
        self._compile_start_time = start_time = time.perf_counter()
        try:
            yield
        finally:
            self.compile_seconds += time.perf_counter() - start_time
            self._compile_start_time = None

    @property
    def seconds(self) -> float:
        """The elapsed time, without compilation."""
        return (self._compile_start_time or time.perf_counter()) - self._start_time - self.compile_seconds

    @property
    def seconds_left(self) -> float:
        return math.inf if self.time_limit is None else self.time_limit - self.reserved_seconds - self.seconds

    @property
    def completed_fraction(self) -> float:
        """The larger of the completed fractions of the planned work and of the time limit, at most 1."""
        work_fraction = self.work_done / self.work_planned if self.work_planned else 0
        return min(max(work_fraction, self.seconds / (self.time_limit or math.inf)), 1)

    def stop(self, reason: str) -> None:
        """Set the stop flag. `stopped_by` keeps the first `reason`."""
        self.stopped_by = self.stopped_by or reason

    def should_stop(self, margin: float = 0) -> bool:
        """Return whether the run was stopped or interrupted, or has at most `margin` seconds left."""
        if self._interrupted.is_set():
            self.stop("interrupt")
        elif self.seconds_left <= margin:
            self.stop("time limit")
        return self.stopped_by is not None


class InterruptibleRunner:
    """A runner that works in a second thread, so that the calling thread can handle Ctrl-C and the progress bar."""

    def __init__(self, progress: bool | None, stage_count: int = 1) -> None:
        self._stage_count, self._progress = stage_count, progress
        self._controls: list[RunControl] = []
        self._interrupted = threading.Event()

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted.is_set()

    def create_control(self, time_limit: float | None = None, sign: int | None = 1) -> RunControl:
        """Return the control of the next of the `stage_count` stages that the progress bar covers."""
        self._controls.append(RunControl(time_limit, self._interrupted, sign))
        return self._controls[-1]

    def run[Output](self, work: Callable[[], Output], has_partial_result: bool = True) -> Output:
        """Return `work()`. Ctrl-C stops it, and is raised unless it is the first and `has_partial_result` is set."""
        if not has_partial_result and not _should_show_progress(self._progress):
            return work()  # starting a thread would take a tenth of a short analysis's time
        pool = ThreadPoolExecutor(1, "jaxnet")
        future = pool.submit(bind_context(work))
        try:
            with _open_progress_bar(self._progress, self._stage_count) as bar:
                while wait([future], timeout=0.1).not_done:
                    self._update_bar(bar)
        except KeyboardInterrupt:
            self._interrupted.set()
            if not has_partial_result:
                wait([future])
                raise
            print("jaxnet: interrupted; returning the best result so far", file=sys.stderr)
        except BaseException:
            self._interrupted.set()
            raise
        finally:
            pool.shutdown(wait=False)
        return future.result()

    def _update_bar(self, bar: tqdm | None) -> None:
        if bar is not None and self._controls:
            control = self._controls[-1]
            if control.sign is not None and math.isfinite(control.best_cost):
                bar.set_postfix_str(f"best {control.sign * control.best_cost:.6g}", refresh=False)
            bar.update(min(len(self._controls) - 1 + control.completed_fraction, self._stage_count) - bar.n)


def _should_show_progress(progress: bool | None) -> bool:
    is_interactive = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    return is_interactive if progress is None else progress


def _open_progress_bar(progress: bool | None, total: float) -> contextlib.AbstractContextManager[tqdm | None]:
    """Open a bar on standard error, if one is shown. Unless `progress` is True, it appears after a delay."""
    if not _should_show_progress(progress):
        return contextlib.nullcontext()
    from tqdm import tqdm

    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    delay = 0 if progress else _PROGRESS_DELAY_SECONDS
    return tqdm(total=total, bar_format=bar_format, delay=delay, leave=False, miniters=0)
