import contextlib
import functools
import gc
import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest
from jax._src.random import threefry2x32
from jax.interpreters import mlir

import jaxnet as jn
from jaxnet.backend import compilation, persistent_cache

matplotlib.use("Agg")
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")

# Compilation dominates the run time of the suite. The engine's programs still set their own optimization level.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share a GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each xdist worker has one core
gc.set_threshold(100_000, 50, 100)
# The unrolled Threefry of accelerators gives the same bits as the loop of a CPU, and is one kernel instead of nine.
mlir.register_lowering(threefry2x32.threefry2x32_p, threefry2x32._threefry2x32_lowering_rule, "cpu", inline=False)

# Each of these passes adds kernels, and XLA's compile time is proportional to their number.
LOOP_PASSES = "while-loop-invariant-code-motion,while-loop-constant-sinking,small-while-loop-hoisting"
UnoptimizedExecutable = functools.lru_cache(maxsize=256)(compilation.LazyExecutable.__wrapped__)


@pytest.fixture(scope="session", autouse=True)
def share_compilation_cache(tmp_path_factory, worker_id):
    """Give all xdist workers of a run one persistent compilation cache."""
    worker_directory = tmp_path_factory.getbasetemp()
    run_directory = worker_directory if worker_id == "master" else worker_directory.parent
    jax.config.update("jax_compilation_cache_dir", str(run_directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield
    gc.freeze()  # garbage collection of JAX's caches at exit takes seconds


@pytest.fixture(autouse=True)
def isolate_program_cache():
    """Disable the cache of stored programs after each test, since a command enables it for the rest of its process."""
    yield
    persistent_cache._store = None


@pytest.fixture(scope="session")
def tsplib_directory():
    directory = Path(os.environ.get("JAXNET_DATA", Path(__file__).parents[2] / "shared" / "data")) / "tsplib"
    if not directory.is_dir():
        pytest.skip("the TSPLIB files are absent; set JAXNET_DATA")
    return directory


@pytest.fixture(scope="session")
def hopfield10():
    """Return the ten-city TSP of Hopfield and Tank."""
    return jn.load("hopfield10")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def record_compilations():
    """Return a context manager that yields a list, and appends to it for each XLA compilation in any thread."""

    @contextlib.contextmanager
    def record_events():
        events = []

        def record_event(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                events.append(details)

        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            yield events
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)

    return record_events


@pytest.fixture
def disable_optimization(monkeypatch):
    """Compile at level 0 and without `LOOP_PASSES`, for tests whose programs take longer to optimize than to run.

    The executables have their own cache, so that no test without this fixture reuses one.
    """
    disabled_passes = f"{compilation._CPU_OPTIONS['xla_disable_hlo_passes']},{LOOP_PASSES}"
    monkeypatch.setitem(compilation._CPU_OPTIONS, "xla_disable_hlo_passes", disabled_passes)
    monkeypatch.setattr(compilation, "_CPU_OPTIMIZATION_LEVELS", {"full": 0, "quick": 0})
    monkeypatch.setattr(compilation, "LazyExecutable", UnoptimizedExecutable)
