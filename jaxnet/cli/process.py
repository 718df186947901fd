"""Settings that shorten the start-up and the exit of a process that runs one command. A library call changes none."""

import atexit
import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import NoReturn

# Dependencies import these modules eagerly, and a command rarely uses them.
_UNUSED_MODULES = ("jax.extend.pallas", "numpy.f2py", "numpy.polynomial", "numpy.testing", "scipy.spatial.transform")
# Only some problems need these. A deferred import would count toward a time limit.
_SOLVER_MODULES = ("psutil", "scipy.optimize", "scipy.spatial")


class _DeferringFinder:
    """An import hook that executes each module in `names` at the first access to one of its attributes."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._names else None
        if spec and spec.loader:
            spec.loader = importlib.util.LazyLoader(spec.loader)
        return spec


@contextlib.contextmanager
def optimize_imports(has_time_limit: bool) -> Iterator[None]:
    """Defer rarely used modules from now on, and exclude this context's new objects from garbage collection."""
    sys.meta_path.insert(0, _DeferringFinder(_UNUSED_MODULES + (() if has_time_limit else _SOLVER_MODULES)))
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_and_exit(get_status: Callable[[], int]) -> NoReturn:
    """Exit with `get_status()`. Threads are joined and exit handlers run, but the interpreter frees no objects."""
    status: int | None = None

    @atexit.register  # handlers run in reverse order, so this one follows those of JAX
    def skip_finalization() -> None:
        if status is not None:
            with contextlib.suppress(AttributeError, OSError):  # the interpreter handles a closed stream
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    status = get_status()
    sys.exit(status)
