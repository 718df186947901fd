"""Run generator functions in a long-lived child process, so that a crash or a hang does not end the parent."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

_EXIT_TIMEOUT_SECONDS = 5


class WorkerError(Exception):
    """The function raised an exception in the child process, or the process died."""


class Worker:
    """A child process that starts on first use, and again after it has died or timed out."""

    _connection: Connection

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def run_generator[*Arguments, Item](
        self, function: Callable[[*Arguments], Iterator[Item]], *arguments: *Arguments, timeout: float | None = None
    ) -> Iterator[Item]:
        """Yield the items of `function(*arguments)`, which runs in the child process.

        Raises:
            TimeoutError: If it runs for over `timeout` seconds. The process is killed.
            WorkerError: If it raises an exception, or if the process dies.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._process is None:
            self._process = self._start_process()
        try:
            self._connection.send((function, arguments))
            while self._connection.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
                message_type, payload = self._connection.recv()
                if message_type == "done":
                    return
                if message_type == "error":
                    raise WorkerError(payload)
                yield payload
        except EOFError, ConnectionError:
            self._process.join()
            exit_code = self._process.exitcode
            self.close()
            raise WorkerError(f"The worker process died with exit code {exit_code}.") from None
        self._process.kill()
        self.close()
        raise TimeoutError

    def close(self) -> None:
        """Stop the child process, and kill it if it does not exit within `_EXIT_TIMEOUT_SECONDS`."""
        if self._process is not None:
            self._connection.close()  # a worker that waits for a request then exits
            self._process.join(_EXIT_TIMEOUT_SECONDS)
            self._process.kill()
            self._process.join()
            self._process = None

    def _start_process(self) -> BaseProcess:
        """Start a child process, and connect `_connection` to it."""
        context = multiprocessing.get_context("spawn")  # JAX's threads are not fork-safe
        self._connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_requests, args=(child_connection,), daemon=True)
        process.start()
        child_connection.close()
        return process


def report_exception(error: BaseException) -> str:
    """Print the traceback of `error` to standard error, and return a one-line summary."""
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _serve_requests(connection: Connection) -> None:
    """Run each requested generator and send its items, then "done" or "error", until `connection` is closed."""
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            for item in function(*arguments):
                connection.send(("item", item))
        except Exception as error:
            connection.send(("error", report_exception(error)))
        else:
            connection.send(("done", None))
