"""The worker threads, which run tasks on every core or local device, and the timing of their segments."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Self

import jax
import numpy as np

from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.scopes import bind_context
from jaxnet.engine.run_control import RunControl

type _DeviceFunction = Callable[[jax.Device], object]

SEGMENT_SECONDS = 0.05  # of device work between checks of the deadline and of Ctrl-C

_ACCELERATOR_LOCKS: dict[jax.Device, threading.Lock] = collections.defaultdict(threading.Lock)


class Executor:
    """A context manager with one worker thread for each CPU core, or two for each accelerator.

    An accelerator's two workers alternate, so that one assembles or collects a batch while the other computes.
    """

    def __init__(self, local_devices: Sequence[jax.Device], dtype: np.dtype, control: RunControl) -> None:
        worker_count = get_parallelism(local_devices) * (1 if devices.is_cpu(local_devices[0]) else 2)
        self._worker_devices = [local_devices[i % len(local_devices)] for i in range(worker_count)]
        self._dtype, self._control = dtype, control
        self._pool = ThreadPoolExecutor(max(worker_count - 1, 1), "jaxnet")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()

    def get_devices(self, task_count: int) -> list[jax.Device]:
        """Return the devices that `map` may use for `task_count` tasks."""
        return list(dict.fromkeys(self._worker_devices[:task_count]))

    def map[Task, Output](
        self,
        function: Callable[[Task, jax.Device], Output],
        tasks: Sequence[Task],
        required_count: int = 0,
        max_workers: int | None = None,
    ) -> list[Output | None]:
        """Return `function(task, device)` for each task, called in the device's scope. This thread is also a worker.

        Once the run control stops, tasks after the first `required_count` are skipped, and their result is None.
        """
        outputs: list[Output | None] = [None] * len(tasks)
        pending, lock = iter(range(len(tasks))), threading.Lock()

        def pop_next_index() -> int | None:
            with lock:
                index = next(pending, None)
            return None if index is None or (index >= required_count and self._control.should_stop()) else index

        def run_tasks(device: jax.Device) -> None:
            while (index := pop_next_index()) is not None:
                outputs[index] = function(tasks[index], device)

        self.run_concurrently([(device, run_tasks) for device in self._worker_devices[: len(tasks)][:max_workers]])
        return outputs

    def compile(self, get_functions: Callable[[jax.Device], Sequence[CompiledFunction]], task_count: int) -> None:
        """Compile the functions of each device that `task_count` tasks may use, in parallel and untimed."""
        calls: list[tuple[jax.Device, _DeviceFunction]] = []
        with self._control.exclude_compilation():
            for device in self.get_devices(task_count):
                with devices.use_device(self._dtype, device):
                    functions = [function for function in get_functions(device) if not function.is_compiled]
                calls += [(device, lambda _, function=function: function.compile()) for function in functions]
            self.run_concurrently(calls)

    def run_on_all_cores(self, function: _DeviceFunction) -> None:
        """Call `function` concurrently, once for each CPU core or accelerator."""
        count = get_parallelism(self.get_devices(len(self._worker_devices)))
        self.run_concurrently([(device, function) for device in self._worker_devices[:count]])

    def run_concurrently(self, calls: Sequence[tuple[jax.Device, _DeviceFunction]]) -> None:
        """Call each function in its device's scope. An error stops the run, and is raised once all calls return."""

        def call_in_scope(device: jax.Device, function: _DeviceFunction) -> None:
            try:
                with devices.use_device(self._dtype, device):
                    function(device)
            except BaseException:
                self._control.stop("error")
                raise

        futures = [self._pool.submit(bind_context(call_in_scope), *call) for call in calls[1:]]
        try:
            for call in calls[:1]:
                call_in_scope(*call)
            for future in futures:
                future.result()
        except BaseException:  # including KeyboardInterrupt
            self._control.stop("error")
            wait(futures)
            raise


def get_parallelism(local_devices: Sequence[jax.Device]) -> int:
    """Return the number of batches that `local_devices` compute concurrently."""
    return max(devices.get_core_count(local_devices[0]), len(local_devices))


def lock_device(device: jax.Device) -> contextlib.AbstractContextManager[object]:
    """Return an accelerator's lock, so that a batch's measured time excludes other batches. A CPU needs none."""
    return contextlib.nullcontext() if devices.is_cpu(device) else _ACCELERATOR_LOCKS[device]


class StepTimer:
    """The latest measured duration of one step of a batch, which determines the length of the next segment."""

    def __init__(self, step_seconds: float = math.inf) -> None:
        self.step_seconds = step_seconds

    def get_segment_steps(self, control: RunControl) -> int:
        """Return the number of steps that fit in `SEGMENT_SECONDS` and before the deadline. It may be 0."""
        return max(int(min(SEGMENT_SECONDS, control.seconds_left) / self.step_seconds), 0)

    def update(self, start_time: float, step_count: int) -> None:
        """Record that `step_count` steps have run since `start_time`, a value of `time.perf_counter`."""
        if step_count:
            self.step_seconds = (time.perf_counter() - start_time) / step_count
