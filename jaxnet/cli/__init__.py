"""The command-line interface. Exit status: 0 success, 1 no valid solution, 2 invalid input, 130 interrupted."""

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NoReturn

import jaxnet as jn
from jaxnet.cli import process
from jaxnet.cli.options import build_parser


def run_process() -> NoReturn:
    """Run the command in `sys.argv` and exit. This is the entry point of the `jaxnet` program."""
    process.run_and_exit(lambda: main(owns_process=True))


def main(arguments: Sequence[str] | None = None, *, owns_process: bool = False) -> int:
    """Run the command in `arguments`, which defaults to `sys.argv[1:]`, and return its exit status.

    `owns_process` permits process-wide changes to imports and garbage collection, which shorten the start-up.
    """
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe may be unable to encode a city's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _record_interrupts() as interrupt_event:
            with process.optimize_imports(options.time_limit is not None) if owns_process else contextlib.nullcontext():
                from jaxnet.backend import persistent_cache  # deferred, so that --help does not import JAX

                persistent_cache.enable_cache()  # hashes the source before the command's modules are imported
                from jaxnet.cli import commands

                getattr(jn, options.command)  # import the command's modules
            status = commands.run_command(options)
        return 130 if interrupt_event.is_set() else status
    except (jn.InputError, OSError) as error:
        print(f"jaxnet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


@contextlib.contextmanager
def _record_interrupts() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C sets. The library catches `KeyboardInterrupt` to return the best result so far."""
    interrupt_event = threading.Event()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        interrupt_event.set()
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handle_interrupt))
        yield interrupt_event
