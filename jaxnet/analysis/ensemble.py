"""The arguments that all analyses share, and the set of trajectories that they define."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import TypedDict, Unpack, cast

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int, PyTree
from numpy.typing import ArrayLike

from jaxnet.analysis import introspection
from jaxnet.analysis.initial_states import resolve_y0
from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.core import starts
from jaxnet.core.arrays import as_dtype, cast_floats, is_traced
from jaxnet.core.complex_states import count_real_scalars
from jaxnet.core.network import Data, DefaultDt, Flow, Network, Outputs, State
from jaxnet.core.network_flags import declares_capability, declares_noise, is_annealed
from jaxnet.core.noise import derive_noise_keys
from jaxnet.core.parameter_grid import ParameterGrid, as_grid_axis
from jaxnet.core.problem import Problem, check_optional_problem
from jaxnet.core.schedules import Schedule
from jaxnet.core.state_partition import mark_variable_leaves
from jaxnet.core.steppers import RunContext, compute_initial_noise_scales
from jaxnet.core.update_orders import check_update
from jaxnet.engine import plan as planning
from jaxnet.engine.batch import Batch, SeededStarts, trace_broadcast_step
from jaxnet.engine.jobs import take_starts
from jaxnet.engine.parameter_batch import is_parameter_dependent
from jaxnet.presets import as_network
from jaxnet.validation import InputError, as_count, check_choice

type Indices = Int[np.ndarray, " trajectories"]

_MAX_STEPS = 2**31 - 1


class AnalysisOptions(TypedDict, total=False):
    """The keyword arguments that every analysis accepts. `simulate` documents them."""

    y0: State | starts.StateSampler | None
    restarts: int | None
    seed: int
    dt: ArrayLike | Schedule | None
    grid: Mapping[str, ArrayLike] | None
    at: ArrayLike | None
    update: str
    drift_only: bool
    dtype: DTypeLike | None
    kernel: planning.KernelName | None
    progress: bool | None


class Ensemble:
    """One trajectory for each combination of a grid point, a step of `at` and an initial state.

    With `freeze`, `at` defaults to 0 for an annealed network. `fallback_y0` is the initial state if neither `y0` nor
    the network provides one. For a complex equation, it holds the real parts and then the imaginary parts.

    Attributes:
        at: None, or the step or steps at which t and the schedules are frozen.
        shape: The axes of the grid, of `at` and of the initial states, if any. Trajectory indices are row-major.
        element_count: The number of real scalars in the state of one trajectory.
        has_per_point_data: Whether `prepare` reads a swept parameter, so that trajectories cannot share a batch.
    """

    def __init__(
        self,
        network: Network | str,
        problem: Problem | None,
        freeze: bool = False,
        fallback_y0: np.ndarray | None = None,
        **options: Unpack[AnalysisOptions],
    ) -> None:
        self._rebuild = functools.partial(Ensemble, network, problem, freeze, fallback_y0, **options)
        for name in options:
            check_choice("argument", name, AnalysisOptions.__annotations__)
        if is_traced(network, problem, options):
            hint = "Pass `grid` or a stack of states as `y0`, or use jn.rollout."
            raise InputError(f"An analysis cannot run inside jit, vmap or grad. {hint}")
        check_optional_problem(problem, "Pass an initial state as y0=[...].")
        y0, dt, at, dtype = options.get("y0"), options.get("dt"), options.get("at"), options.get("dtype")
        network = as_network(network)
        if dt is not None and not isinstance(network, Flow):
            raise InputError(f"`dt` must be omitted for {type(network).__name__}, which is a map, but is {dt}.")
        self.network, self.problem = network if dt is None else network.replace(dt=dt), problem
        # A solver's dt is part of its algorithm, and some published ones overshoot while the neurons switch.
        self.has_solver_dt = problem is not None and dt is None
        self.dtype = as_dtype(np.float64 if dtype is None else dtype)
        self.kernel, self.progress = planning.as_kernel_name(options.get("kernel")), options.get("progress")
        self.device = planning.choose_devices(planning.Workload(1, 1, self.dtype, self.kernel))[0]
        self.update, self._seed = options.get("update", "synchronous"), starts.seed_to_key_data(options.get("seed", 0))
        check_update(self.network, self.update)
        self.grid = grid = ParameterGrid(self.network, options.get("grid"), allow_complex=True)
        self._may_have_noise = declares_noise(grid.min_network) and not options.get("drift_only")
        self.at = _as_frozen_steps(0 if freeze and at is None and is_annealed(self.network) else at)
        restarts = None if options.get("restarts") is None else as_count("restarts", options["restarts"])
        with self.use_device():
            self._network = cast_floats(grid.min_network, self.dtype)
            self.data = data = self._prepare_data(grid.min_network)
            self.state_shapes, states, is_single = resolve_y0(y0, fallback_y0, self._network, data, self.device)
            if is_single and states is not None:
                states = starts.broadcast_initial_state(self._network, data, states, restarts or 1, self._seed)
            extremes = grid.get_extreme_parameters()
            self.has_per_point_data = is_parameter_dependent(grid.min_network, extremes, self._prepare_data, data)
        self._states, self._sampler = states, y0 if callable(y0) else None
        state_count = restarts if is_single else starts.count_states("y0", states, restarts)
        at_shape = () if self.at is None else self.at.shape
        self._counts = grid.size, math.prod(at_shape), state_count or 1
        self.shape = (*grid.shape, *at_shape, *([state_count] if state_count else []))
        self.size = size = math.prod(self._counts)
        self.element_count = count_real_scalars(self.state_shapes)
        self.workload = planning.Workload.from_network(self.network, size, self.element_count, self.dtype, self.kernel)

    def set_device(self, device: jax.Device) -> None:
        """Switch to `device`. The data of a network that sweeps is prepared again, as it depends on the platform."""
        is_new_platform, self.device = self.device.platform != device.platform, device
        if is_new_platform and self.network.sweeps:
            with self.use_device():
                self.data = self._prepare_data(self.grid.min_network)

    def use_device(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which `dtype` and `device` are JAX's defaults."""
        return devices.use_device(self.dtype, self.device)

    def resolve_steps(self, steps: int | None) -> int:
        return self.network.default_steps(self.data) if steps is None else as_count("steps", steps)

    def check_single_trajectory(self, subject: str) -> None:
        if self.shape:
            actual = f"the trajectories have shape {self.shape}. Make one call for each"
            raise InputError(f"{subject} requires one network and one initial state, but {actual}.")

    @property
    def is_annealing(self) -> bool:
        """Whether the network is annealed and not frozen, so that it changes during the run."""
        return self.at is None and is_annealed(self.network)

    @property
    def is_forced(self) -> bool:
        """Whether the system is non-autonomous: its drift or noise reads t, and it is neither frozen nor annealed."""
        if self.at is not None or is_annealed(self.network):
            return False
        return self.dependencies.reads_time or (self.is_noisy and self.dependencies.noise_reads_time)

    @functools.cached_property
    def dependencies(self) -> introspection.Dependencies:
        return introspection.Dependencies(**dict.fromkeys(self._trace_shapes(introspection.trace_dependencies), True))

    @functools.cached_property
    def is_noisy(self) -> bool:
        """Whether the network's `noise_amplitude` is not None, and `drift_only` is not set."""
        return self._may_have_noise and self._trace_shapes(compute_initial_noise_scales) is not None

    @property
    def is_ode(self) -> bool:
        """Whether the network is a noise-free flow whose step the analyses may check and subdivide."""
        return isinstance(self.network, Flow) and self.dependencies.is_ode and not self.is_noisy

    @property
    def is_sde(self) -> bool:
        """Whether the network is a noisy flow whose step the analyses may check, but not subdivide."""
        return isinstance(self.network, Flow) and self.dependencies.is_ode and self.is_noisy

    @property
    def is_switching_flow(self) -> bool:
        """Whether the network is a flow whose vector field may be discontinuous in the state."""
        return isinstance(self.network, Flow) and self.dependencies.jumps_in_state

    @property
    def is_dt_given(self) -> bool:
        return not (isinstance(flow := self.grid.min_network, Flow) and isinstance(flow.dt, DefaultDt))

    @functools.cached_property
    def is_variable_leaf(self) -> list[bool]:
        """For each leaf of the state, whether it holds dynamical variables."""
        return jax.tree.leaves(mark_variable_leaves(self.network, self.state_shapes))

    @property
    def dynamical_variable_count(self) -> int:
        leaves = itertools.compress(jax.tree.leaves(self.state_shapes), self.is_variable_leaf)
        return count_real_scalars(list(leaves))

    @property
    def output_shapes(self) -> Outputs:
        return self._trace_shapes(_compute_outputs)

    def get_dts(self, indices: Indices) -> np.ndarray:
        """Return a flow's `dt` for each trajectory in `indices`, or the largest value of its schedule."""
        points, inverse = np.unique(np.unravel_index(indices, self._counts)[0], return_inverse=True)
        flows = [cast(Flow, self.grid.get_network(point)) for point in points]
        fractions = np.linspace(0, 1, 9) if is_annealed(self.network) else [0.0]
        return np.array([max(float(flow.at(s).dt) for s in fractions) for flow in flows])[inverse]

    def describe_trajectory(self, index: int) -> str:
        """Return a suffix for error messages, such as " (rho=28, at=0, start 3)", or "" if `shape` is empty."""
        coordinates = iter(np.unravel_index(index, self.shape or 1))
        parts = [f"{name}={axis[next(coordinates)]:g}" for name, axis in self.grid.values.items()]
        parts += [f"at={self.at[next(coordinates)]}"] if isinstance(self.at, np.ndarray) else []
        parts += [f"start {coordinate}" for coordinate in coordinates] if self.shape else []
        return f" ({', '.join(parts)})" if parts else ""

    def restrict_to_xla(self, trajectory_count: int) -> Ensemble:
        """Return a copy from which a driver plans to run `trajectory_count` trajectories without a Pallas kernel."""
        other = copy.copy(self)
        other.kernel, other.workload = "xla", self.workload._replace(trajectory_count=trajectory_count, kernel="xla")
        return other

    def scale_dt(self, factor: int) -> Ensemble:
        """Return a copy that runs with `factor` times a flow's constant `dt`. Its public attributes are unchanged."""
        other = copy.copy(self)
        dt = np.asarray(factor * cast(Flow, self._network).dt, self.dtype)
        other._network = eqx.tree_at(lambda flow: flow.dt, self._network, dt)
        return other

    def promote_for_tangents(self) -> Ensemble:
        """Return this ensemble in float64 if its tangent vectors need finite differences, and otherwise unchanged."""
        return self._rebuild(dtype=np.float64) if self.dtype != np.float64 and self.is_switching_flow else self

    def get_batch(self, indices: Indices, total_steps: int, is_vmapped: bool) -> Batch:
        """Return the `Batch` of the trajectories `indices`. Schedules that are not frozen run over `total_steps`."""
        points, at_indices, restarts = np.unravel_index(indices, self._counts)
        steps = total_steps if self.is_annealing else _MAX_STEPS if self.at is None else self.resolve_steps(None)
        frozen_step = self.at[at_indices] if isinstance(self.at, np.ndarray) else self.at
        data = self._prepare_data(self.grid.get_network(points[0])) if self.has_per_point_data else self.data
        swept = cast_floats(self.grid.get_parameters(points), self.dtype)
        keys = derive_noise_keys(self._seed, restarts) if self.is_noisy else None
        return Batch(self._network, data, np.int32(steps), self.update, swept, frozen_step, is_vmapped, None, keys)

    def get_initial_states(self, indices: Indices) -> State | SeededStarts:
        """Return the initial states of `indices` on a trailing batch axis, or the seeds from which to sample them."""
        state_indices = indices % self._counts[-1]
        if self._states is None:
            return SeededStarts(self._seed, state_indices.astype(np.uint32), self._sampler)
        return take_starts(self._states, state_indices)

    def compute_initial_states(self) -> State:
        """Return all initial states on the host, stacked on a leading axis. They are sampled unless `y0` gives them."""
        if self._states is not None:
            return self._states
        arguments = self._network, self.data, *self.get_initial_states(np.arange(self._counts[-1]))
        with self.use_device():
            states = CompiledFunction(starts.sample_initial_states, self.device, *arguments)(*arguments)
        return starts.as_state_batch("y0", cast_floats(states, self.dtype), self.state_shapes)[0]

    def compute_first_initial_state(self) -> State:
        return jax.tree.map(lambda leaf: leaf[0], self.compute_initial_states())

    def can_broadcast(self) -> bool:
        """Return whether a batch can run without `vmap`. Broadcasting over swept values is tested by tracing a step."""
        batch = self.get_batch(np.zeros(1, int), 1, is_vmapped=False)
        has_array_parameter = any(value.ndim > 1 for value in batch.swept.values())
        if not declares_capability(self.network, "broadcasts") or has_array_parameter:
            return False
        if not batch.swept and not isinstance(self.at, np.ndarray):
            return True
        traced = CompiledFunction(trace_broadcast_step, self.device, batch, self.state_shapes, Batch.get_elapsed_time)
        return traced.output_shapes is not None

    def unflatten_results[Tree](self, results: Tree) -> Tree:
        """Reshape the leading trajectory axis of each leaf of `results` to `shape`."""
        return jax.tree.map(lambda leaf: leaf.reshape((*self.shape, *leaf.shape[1:]))[()], results)

    def _trace_shapes(self, function: Callable[[Network, Data, State], PyTree]) -> PyTree:
        with self.use_device():
            return CompiledFunction(function, self.device, self._network, self.data, self.state_shapes).output_shapes

    def _prepare_data(self, network: Network) -> Data:
        return cast_floats(planning.prepare_data(network, self.problem, self.device, self.kernel), self.dtype)


def _compute_outputs(network: Network, data: Data, state: State) -> Outputs:
    return RunContext(network, data, 1).attach_outputs(0, state).x


def _as_frozen_steps(at: ArrayLike | None) -> Int[np.ndarray, " steps"] | np.int32 | None:
    """Validate `at`, which is None, a non-negative integer or a sequence of them, and convert it to int32."""
    if at is None or np.ndim(at) == 0:
        return None if at is None else np.int32(as_count("at", at, minimum=0))
    steps = as_grid_axis("at", at)
    for step in (steps.min(), steps.max()):
        as_count("at", round(step) if np.isfinite(step) else step, minimum=0)
    if (fractional := steps[steps != steps.round()]).size:
        raise InputError(f"`at` must contain integer steps, but contains {fractional[0]}. Try np.arange(0, 3000, 10).")
    return steps.astype(np.int32)
