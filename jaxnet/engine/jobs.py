"""Jobs, which describe restarts to run, and the assembly of their slices into the inputs of a batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Int
from numpy.typing import NDArray

from jaxnet.backend import devices
from jaxnet.backend.host_threads import convert_large_array
from jaxnet.backend.tracing import Signature, get_signature
from jaxnet.core.arrays import AnyArray, as_dtype, cast_floats
from jaxnet.core.network import Data, Network, State
from jaxnet.core.network_flags import declares_noise
from jaxnet.core.noise import derive_noise_keys
from jaxnet.core.problem import Problem
from jaxnet.core.recording import RecordedQuantities
from jaxnet.core.starts import StateSampler, seed_to_key_data
from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.engine.batch import Batch, DataAxis, SeededStarts, SweptValues, take_trajectories
from jaxnet.engine.plan import KernelName, Plan, as_kernel_name


class RunOptions(NamedTuple):
    """The settings that all jobs of a call share."""

    dtype: np.dtype
    seed: int = 0
    update: str = "synchronous"
    early_stop: bool = True
    kernel: KernelName | None = None
    target: float | None = None  # a cost, so lower is better whatever the problem's sign
    quantities: RecordedQuantities = ()
    record_every: int = 1

    @classmethod
    def from_arguments(cls, dtype: DTypeLike | None, seed: int, update: str, early_stop: bool, kernel: object) -> Self:
        """Validate `dtype`, `seed` and `kernel`, which are arguments of a public function, and return the options."""
        seed_to_key_data(seed)
        return cls(as_dtype(dtype), int(seed), update, bool(early_stop), as_kernel_name(kernel))

    def is_target_met(self, problem: Problem, cost: float, solution: np.ndarray | None) -> bool:
        """Return whether there is a target, and `solution`, whose cost is `cost`, meets it."""
        if self.target is None:
            return False
        return bool(SuccessCriterion.from_user_cost(problem, self.target, solution, self.dtype).is_met_by(cost))


class PreparedInstance:
    """A problem and the `data` that a network has prepared from it."""

    def __init__(self, problem: Problem, data: Data) -> None:
        self.problem, self.data = problem, data
        self._device_data: dict[tuple[np.dtype, jax.Device], Data] = {}

    @functools.cached_property
    def signature(self) -> Signature:
        """The structure and array types of `data`. Instances with equal signatures can share code and batches."""
        return get_signature(self.data)

    @functools.cached_property
    def leaves(self) -> list[object]:
        return jax.tree.leaves(self.data)

    @property
    def byte_count(self) -> int:
        return sum(getattr(leaf, "nbytes", 0) for leaf in self.leaves)

    def get_device_data(self, dtype: np.dtype, device: jax.Device) -> Data:
        """Return a cached copy of `data` on `device`, in the precision `dtype`."""
        if (dtype, device) not in self._device_data:
            converted = jax.tree.map(lambda leaf: convert_large_array(leaf, dtype), self.data)
            self._device_data[dtype, device] = devices.copy_to_device(cast_floats(converted, dtype), device)
        return self._device_data[dtype, device]

    @functools.cached_property
    def exact(self) -> PreparedInstance:
        """The instance with the problem's encoding as `data`. Its float64 costs do not depend on the network."""
        return PreparedInstance(self.problem, self.problem.encode())


class Job(NamedTuple):
    """Independent restarts of one network on one instance."""

    instance: PreparedInstance
    network: Network
    restarts: int
    steps: int
    init: StateSampler | State | None = None  # a sampler, or a stack of one state or of one for each restart
    indices: int | Int[np.ndarray, " restarts"] = 0  # each restart's PRNG stream, or the first of consecutive ones
    swept: SweptValues | None = None  # the parameters that have a value for each restart


class JobSlice(NamedTuple):
    """The restarts `rows` of a job. They fit in one problem's group of a batch."""

    job: Job
    rows: slice

    @property
    def restart_count(self) -> int:
        return self.rows.stop - self.rows.start


class BatchInputs(NamedTuple):
    """The arguments from which the device starts a batch of restarts."""

    batch: Batch
    states: State | SeededStarts
    is_padding: Bool[np.ndarray, " batch"]


def split_job(job: Job, plan: Plan) -> Iterator[JobSlice]:
    """Yield consecutive slices of `job` with at most `plan.group_size` restarts."""
    for start in range(0, job.restarts, plan.group_size):
        yield JobSlice(job, slice(start, min(start + plan.group_size, job.restarts)))


def group_into_batches[Item](items: Sequence[Item], plan: Plan) -> list[Sequence[Item]]:
    """Split `items` into consecutive chunks of at most `plan.problem_count`."""
    return [items[start : start + plan.problem_count] for start in range(0, len(items), plan.problem_count)]


def assemble_batch(
    slices: Sequence[JobSlice], network: Network, options: RunOptions, plan: Plan, is_vmapped: bool, device: jax.Device
) -> BatchInputs:
    """Build a batch in which slice i starts at index `i * plan.group_size`. Padding repeats the preceding restart."""
    job, batch_indices = slices[0].job, np.arange(plan.batch_size)
    counts: NDArray[np.intp] = np.array([job_slice.restart_count for job_slice in slices])
    slice_indices: NDArray[np.intp] = np.minimum(batch_indices // plan.group_size, len(slices) - 1)
    offsets: NDArray[np.intp] = batch_indices - slice_indices * plan.group_size
    starts: NDArray[np.intp] = counts.cumsum() - counts
    lengths: NDArray[np.intp] = counts[slice_indices]
    clipped_offsets: NDArray[np.intp] = np.minimum(offsets, lengths - 1)
    source_indices = starts[slice_indices] + clipped_offsets  # into the concatenated slices

    def concatenate_padded[Tree](trees: list[Tree]) -> Tree:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1)[..., source_indices], *trees)

    key_data = seed_to_key_data(options.seed)
    streams = concatenate_padded([_get_stream_indices(*job_slice) for job_slice in slices]).astype(np.uint32)
    if job.init is None or callable(job.init):
        states: State = SeededStarts(key_data, streams, job.init)
    else:
        indices = concatenate_padded([np.arange(rows.start, rows.stop) for _, rows in slices])
        states = cast_floats(take_starts(job.init, indices), options.dtype)
    swept = concatenate_padded([take_trajectories(source.swept or {}, rows) for source, rows in slices])
    swept = cast_floats(swept, options.dtype)
    data = stack_data([job_slice.job.instance for job_slice in slices], plan, options.dtype, device)
    data_axis: DataAxis = None if plan.problem_count == 1 else "trajectories" if plan.is_on_cpu else "problems"
    noise_keys = derive_noise_keys(key_data, streams) if declares_noise(network) else None
    batch = Batch(network, data, np.int32(job.steps), options.update, swept, None, is_vmapped, data_axis, noise_keys)
    return BatchInputs(batch, states, offsets >= lengths)


def stack_data(instances: Sequence[PreparedInstance], plan: Plan, dtype: np.dtype, device: jax.Device | None) -> Data:
    """Return a batch's data. Several problems stack on a last axis, over restarts on a CPU and else over groups."""
    if plan.problem_count == 1:
        return instances[0].get_device_data(dtype, device or plan.device)
    groups = np.arange(plan.batch_size) // plan.group_size if plan.is_on_cpu else np.arange(plan.problem_count)
    instance_indices = np.minimum(groups, len(instances) - 1)

    def stack_leaves(leaves: tuple[object, ...]) -> object:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        return np.moveaxis(cast_floats(np.array(leaves), dtype), 0, -1).take(instance_indices, -1)

    leaf_tuples = zip(*(instance.leaves for instance in instances), strict=True)
    data = jax.tree.unflatten(instances[0].signature[0], [stack_leaves(leaves) for leaves in leaf_tuples])
    return data if device is None else devices.copy_to_device(data, device)


def take_starts(stack: State, indices: Int[np.ndarray, " batch"]) -> State:
    """Return the states at `indices` modulo the length of `stack`, with the leading axis moved to the end."""

    def take_rows(leaf: AnyArray) -> AnyArray:
        rows = leaf[indices % len(leaf)]
        return (np if isinstance(leaf, np.ndarray) else jax.numpy).moveaxis(rows, 0, -1)

    return jax.tree.map(take_rows, stack)


def _get_stream_indices(job: Job, rows: slice) -> Int[np.ndarray, " restarts"]:
    """Return the indices that are folded into the seed for the initial states and the noise of the restarts `rows`."""
    return job.indices + np.arange(rows.start, rows.stop) if isinstance(job.indices, int) else job.indices[rows]
