"""Ahead-of-time compilation, which keeps compile time out of time limits, and the XLA options for a CPU."""

import functools
import threading
from collections.abc import Callable
from typing import Literal

import jax
from jaxtyping import ArrayLike, PyTree

from jaxnet.backend import devices, persistent_cache
from jaxnet.backend.internals import import_optional
from jaxnet.backend.tracing import MAX_EXECUTABLE_COUNT, Computation, get_signature, get_trace

type OptimizationLevel = Literal["full", "quick"]

_CPU_OPTIONS: dict[str, str | int] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # library fusions would split the loops of a step
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # each core already has a batch
}
# "quick" halves the compile time. Large steps run up to a third slower with it, and small steps no slower.
_CPU_OPTIMIZATION_LEVELS: dict[OptimizationLevel, int] = {"full": 3, "quick": 2}

_INTERPRETER_LOCK = threading.Lock()
# Raised under `jax.debug_nans`. JAX translates it to `FloatingPointError` only for `jit`.
_InternalNanError = import_optional("jax._src.api_util:InternalFloatingPointError", FloatingPointError)


class CompiledFunction[Result]:
    """A function of pytrees that is traced on construction and compiled on demand.

    The arrays in `example_arguments` give the shapes and dtypes of the inputs, and all other leaves are static. With
    `donate`, the result reuses the memory of the first argument. Set `is_interpreted` if `function` uses Pallas's
    interpreter, which runs one kernel at a time in a process.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        device: jax.Device,
        *example_arguments: PyTree,
        optimization_level: OptimizationLevel = "quick",
        donate: bool = False,
        is_interpreted: bool = False,
    ) -> None:
        signature = get_signature(example_arguments)
        trace = get_trace(function, signature, device, len(jax.tree.leaves(example_arguments[0])) if donate else 0)
        self._input_mask = [isinstance(leaf, jax.ShapeDtypeStruct) for leaf in signature[1]]
        self._constants, self._is_interpreted = trace.constants, is_interpreted
        self.output_shapes: PyTree = trace.output_shapes  # the result, with a `ShapeDtypeStruct` for each array
        self.executable = LazyExecutable(trace.get_computation(), device, optimization_level)

    @property
    def is_compiled(self) -> bool:
        return self.executable.compiled is not None

    def compile(self) -> None:
        self.executable.compile()

    def __call__(self, *arguments: PyTree) -> Result:
        leaves = zip(jax.tree.leaves(arguments), self._input_mask, strict=True)
        inputs = [leaf for leaf, is_input in leaves if is_input] + self._constants
        try:
            if not self._is_interpreted:
                return self.executable.compile()(*inputs)
            with _INTERPRETER_LOCK:
                result = jax.block_until_ready(self.executable.compile()(*inputs))
                jax.effects_barrier()
            return result
        except _InternalNanError as error:
            raise FloatingPointError(f"`jax_debug_nans` is set, and a result is NaN: {error.args[0]}") from None

    def bind_trailing_arguments(self, *arguments: PyTree) -> Callable[[ArrayLike], Result]:
        """Fix all arguments but the first, which must be an array, and return a function with less call overhead."""
        leaves = zip(jax.tree.leaves(arguments), self._input_mask[1:], strict=True)
        inputs = jax.device_put([leaf for leaf, is_input in leaves if is_input] + self._constants)
        return lambda first_argument: self.executable.compile()(first_argument, *inputs)


@functools.lru_cache(maxsize=MAX_EXECUTABLE_COUNT)
class LazyExecutable:
    """An XLA executable that is compiled or loaded on first use. Equal constructor arguments give the same instance."""

    def __init__(self, computation: Computation, device: jax.Device, level: OptimizationLevel) -> None:
        self._computation = computation
        self._key = computation.persistent_key and f"{computation.persistent_key}-{level}"
        self._stored_executable = persistent_cache.read_entry(self._key)
        if self._stored_executable is None:  # trace now, while JAX has the settings of `computation`
            self.traced = computation.traced
        self.compiled: jax.stages.Compiled | None = None
        self.device, self._level, self._lock = device, level, threading.Lock()

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        """The traced program. Compilation frees it, so a later access traces again."""
        return self._computation.traced

    def compile(self) -> jax.stages.Compiled:
        """Return the executable. Concurrent callers wait for a single compilation."""
        with self._lock:
            self.compiled = self.compiled or self._build_executable()
            return self.compiled

    def _build_executable(self) -> jax.stages.Compiled:
        if self._stored_executable is not None:
            return persistent_cache.load_executable(self._stored_executable, self.device)
        lowered = self.traced.lower()
        compile_program = functools.partial(compile_lowered, self.device, lowered, self._level)
        compiled = persistent_cache.compile_and_store(self._key, lowered, compile_program)
        del self.traced
        self._computation.release_trace()
        return compiled


def choose_optimization_level(element_count: int) -> OptimizationLevel:
    """Return "quick" for a network of at most 400 elements, whose compile time exceeds most of its run times."""
    return "quick" if element_count <= 400 else "full"


def compile_lowered(device: jax.Device, lowered: jax.stages.Lowered, level: OptimizationLevel) -> jax.stages.Compiled:
    """Compile `lowered` for `device`. On a CPU, pass those of `_CPU_OPTIONS` that the installed XLA supports."""
    if not devices.is_cpu(device):
        return lowered.compile()
    module_text = lowered.as_text()
    options = _CPU_OPTIONS | {"xla_backend_optimization_level": _CPU_OPTIMIZATION_LEVELS[level]}
    if "xla_cpu_small_call" in module_text:
        # "full" makes fused serial sweeps five times slower, and the hoisting pass would outline their inner loops.
        options["xla_backend_optimization_level"] = _CPU_OPTIMIZATION_LEVELS["quick"]
        options["xla_disable_hlo_passes"] = f"{options['xla_disable_hlo_passes']},small-while-loop-hoisting"
    if "atan" in module_text:
        del options["xla_cpu_prefer_vector_width"]  # XLA has miscompiled arctangents in 512-bit vectors
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:  # the retry raises any error that is unrelated to the options again
        return lowered.compile({name: value for name, value in options.items() if _is_supported_option(name, value)})


@functools.cache
def _is_supported_option(name: str, value: str | int) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
