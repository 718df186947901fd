"""Coordination of the hosts that `jax.distributed.initialize` joins. They partition the tasks and exchange results."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

import jax

from jaxnet.backend.internals import import_optional
from jaxnet.validation import InputError

if TYPE_CHECKING:
    from jaxlib._jax import DistributedRuntimeClient  # type: ignore[import-not-found]

_TIMEOUT_MS = 2**31 - 1  # a host may compute for days, and JAX ends the job if one crashes
_SIGTERM_KEY = "RECEIVED_PREEMPTION_NOTICE"  # set by JAX's preemption service, which catches SIGTERM on every host
_POLL_SECONDS = 0.2
_EXIT_BARRIER_MS = 2000
_exchange_counter = itertools.count()
_exit_lock = threading.Lock()


class _Message[Value](TypedDict, total=False):
    """One host's contribution to an exchange: a `value`, or an `error` and whether invalid `input` caused it."""

    value: Value
    error: str
    input: bool


def is_primary_host() -> bool:
    return not _is_multi_host() or jax.process_index() == 0


def get_local_tasks[Task](tasks: Sequence[Task]) -> Sequence[Task]:
    """Return the `tasks` that a round-robin partition assigns to this host."""
    return tasks[jax.process_index() :: jax.process_count()] if _is_multi_host() else tasks


def gather_results[Result](function: Callable[[], Result]) -> list[Result]:
    """Return every host's `function()`, which is sent as JSON. An exception on one host is raised on all of them."""
    if not _is_multi_host():
        return [function()]
    with _exit_on_sigterm():
        with _broadcast_error():
            result = function()
        return _exchange_values(result)


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Run a block that every host enters, and raise one host's exception on the others at their next exchange.

    The block may call `gather_results`, and may be nested. It ends with an exchange, so every error is reported.
    """
    if not _is_multi_host():
        yield
        return
    with _exit_on_sigterm():
        with _broadcast_error():
            yield
        _exchange_values(None)


def check_arguments_match(describe_arguments: Callable[[], object]) -> None:
    """Raise an `InputError` unless `describe_arguments()` has the same JSON form on every host."""
    if _is_multi_host() and len(set(map(json.dumps, gather_results(describe_arguments)))) > 1:
        hint = "Seed any random problems, or omit `jax.distributed.initialize()` to run separate jobs."
        raise InputError(f"All hosts of a distributed call must pass the same arguments, but they differ. {hint}")


def _is_multi_host() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


@contextlib.contextmanager
def _broadcast_error() -> Iterator[None]:
    """Send the block's exception to the other hosts as the next exchange, unless they have already received it."""
    try:
        yield
    except Exception as error:
        if not vars(error).get("is_on_all_hosts"):
            _exchange_messages({"error": str(error), "input": isinstance(error, InputError | OSError)})
            vars(error)["is_on_all_hosts"] = True
        raise


def _exchange_values[Value](value: Value) -> list[Value]:
    """Return every host's `value`, or raise the error that a host has sent instead."""
    messages = _exchange_messages({"value": value})
    for host_index, message in enumerate(messages):
        if "error" in message:
            error = (InputError if message["input"] else RuntimeError)(f"On host {host_index}: {message['error']}")
            vars(error)["is_on_all_hosts"] = True
            raise error
    return [message["value"] for message in messages]


def _exchange_messages[Value](message: _Message[Value]) -> list[_Message[Value]]:
    """All-gather `message` through the key-value store. A device collective times out if hosts arrive minutes apart."""
    client, index, host_index = _get_client(), next(_exchange_counter), jax.process_index()
    client.key_value_set(f"jaxnet/{index}/{host_index}", json.dumps(message))
    texts = [client.blocking_key_value_get(f"jaxnet/{index}/{i}", _TIMEOUT_MS) for i in range(jax.process_count())]
    if index:  # every host has reached this exchange, and so has read the previous one
        client.key_value_delete(f"jaxnet/{index - 1}/{host_index}")
    return [json.loads(text) for text in texts]


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Exit the process if any host receives SIGTERM during the block. JAX only records the signal, and continues."""
    client, finished = _get_client(), threading.Event()

    def poll_sigterm_key() -> None:
        while True:
            # The key is absent until the signal arrives. If JAX drops the key or the method, the job only continues.
            with contextlib.suppress(jax.errors.JaxRuntimeError, AttributeError):
                client.key_value_try_get(_SIGTERM_KEY)
                _exit_with_other_hosts(client)
            if finished.wait(_POLL_SECONDS):
                return

    thread = threading.Thread(target=poll_sigterm_key, name="jaxnet-sigterm", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _exit_with_other_hosts(client: DistributedRuntimeClient) -> None:
    """Exit with the shell's status for SIGTERM. The coordinator exits last, since losing it aborts the other hosts."""
    with _exit_lock:
        try:
            client.wait_at_barrier("jaxnet/sigterm", _EXIT_BARRIER_MS)
            if is_primary_host():
                time.sleep(_POLL_SECONDS)
            sys.stdout.flush()
        finally:
            os._exit(128 + signal.SIGTERM)


def _get_client() -> DistributedRuntimeClient:
    """Return the client of JAX's coordination service, for which there is no public replacement."""
    if client := import_optional("jax._src.distributed:global_state.client", None):
        return client
    hint = "Upgrade jaxnet, or omit `jax.distributed.initialize()` to run on one host."
    raise RuntimeError(f"jaxnet cannot access the coordination service of JAX {jax.__version__}. {hint}")
