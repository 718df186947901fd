"""The choice of devices and batch size. It follows fixed rules, and never depends on timings."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, cast

import jax
import numpy as np

from jaxnet.backend import devices
from jaxnet.core.arrays import round_up_size
from jaxnet.core.capabilities import HasFloatSweeps
from jaxnet.core.custom_data import attach_encoding
from jaxnet.core.network import Data, Network
from jaxnet.core.problem import Problem
from jaxnet.engine.executor import get_parallelism
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.validation import InputError

type KernelName = Literal["xla", "pallas"]

SEARCH_BATCH_SIZE = 1024  # the maximum on an accelerator
WORKING_COPIES = 10  # an upper bound on the number of batch-sized arrays that are live at once

# The number of elements that one core updates during an accelerator's minimum step latency.
_MIN_ELEMENTS_XLA = 2**13
_MIN_ELEMENTS_SWEEP = 2**17
_MIN_ELEMENTS_PALLAS = 2**8

_CPU_BATCH_BYTES = 2**18  # a step touches about four arrays of this size, which then stay in a core's L2 cache
_CPU_FUSED_BYTES = 2**14  # a loop that is one kernel is fastest while its arrays stay near the L1 cache
_CPU_SINGLE_BYTES = 2**19  # above this trajectory size, a row of neurons fills the SIMD registers without a batch
_CPU_SWEEP_BATCH_SIZE = 64  # the bytes in one SIMD register
_INTERPRETED_BATCH_SIZE = 64
CPU_MIN_BATCH_SIZE = 16  # the smallest at which matrix products reach full speed
_ACCELERATOR_BATCH_BYTES = 2**29
_REPRODUCIBLE_BATCH_BYTES = 2**27  # fills an accelerator, fits the smallest, and leaves batches for other devices
_SEARCH_BATCH_BYTES = 2**25
_STACKED_DATA_BYTES = 2**26
_ACCELERATOR_UPDATE_RATE = 5e10  # neuron updates per second, as a low estimate


class Workload(NamedTuple):
    """The properties of a call that determine its plan."""

    trajectory_count: int
    element_count: float  # in the state of one trajectory
    dtype: np.dtype
    kernel: KernelName | None = None
    sweeps: bool = False  # whether a step is a sweep over the neurons
    is_sequential: bool = False  # whether elements update in sequence, so that only trajectories run in parallel
    is_serial: bool = False  # whether trajectories also run in sequence, which only a CPU does efficiently
    has_float_sweeps: bool = False  # whether a sweep updates floats, and not one byte for each element

    @classmethod
    def from_network(
        cls, network: Network, trajectory_count: int, element_count: int, dtype: np.dtype, kernel: KernelName | None
    ) -> Workload:
        has_float_sweeps = isinstance(network, HasFloatSweeps) and network.has_float_sweeps
        is_sequential = isinstance(network, DiscreteHopfield) and network.order in ("serial", "random")
        flags = network.sweeps, is_sequential or has_float_sweeps, network.serial, has_float_sweeps
        return cls(trajectory_count, element_count, dtype, kernel, *flags)

    @property
    def trajectory_bytes(self) -> int:
        return math.ceil(self.element_count * self.dtype.itemsize)


class Plan(NamedTuple):
    """The devices and the batch layout: `group_size` trajectories for each of `problem_count` problems, and padding."""

    devices: tuple[jax.Device, ...]
    batch_size: int
    problem_count: int = 1

    @property
    def device(self) -> jax.Device:
        return self.devices[0]

    @property
    def is_on_cpu(self) -> bool:
        return devices.is_cpu(self.device)

    @property
    def group_size(self) -> int:
        return self.batch_size // self.problem_count

    @property
    def parallelism(self) -> int:
        return get_parallelism(self.devices)


def as_kernel_name(kernel: object) -> KernelName | None:
    """Validate the `kernel` argument of a public function."""
    if kernel is not None and not (isinstance(kernel, str) and kernel in ("xla", "pallas")):
        raise InputError(f"`kernel` must be 'xla', 'pallas' or None, but is {kernel!r}.")
    return cast(KernelName | None, kernel)


def get_device_setting(plans: Iterable[Plan]) -> str:
    """Return the value of `settings["device"]` for a call whose batches ran under `plans`."""
    return " and ".join(sorted({plan.device.device_kind for plan in plans}))


def get_kernel_setting(kernels: set[str]) -> str:
    """Return the value of `settings["kernel"]` for a call whose batches ran in `kernels`."""
    return "mixed" if len(kernels) > 1 else next(iter(kernels), "xla")


def choose_devices(workload: Workload, uses_pallas: Callable[[], bool] | None = None) -> tuple[jax.Device, ...]:
    """Return all local devices of the default kind, or the host if they lack the precision or would be slower.

    `uses_pallas` returns whether a Pallas kernel would run entire segments, which lowers the threshold.
    """
    local_devices, host = devices.get_local_devices(), devices.get_host_device()
    if devices.is_cpu(local_devices[0]):
        return local_devices
    if workload.dtype == np.float64 and not devices.has_float64(local_devices[0]):
        if not devices.has_float64(host):
            hint = "Pass dtype='float32', or add cpu to JAX_PLATFORMS."
            raise InputError(f"`dtype` is float64, but a {host.device_kind} has no float64 support. {hint}")
        return (host,)
    if workload.is_serial:
        return (host,)
    if devices.is_device_pinned() or workload.kernel == "pallas":
        return local_devices
    core_elements: float = -(-workload.trajectory_count // devices.get_core_count(host))
    core_elements *= 1 if workload.is_sequential else workload.element_count
    if core_elements >= (_MIN_ELEMENTS_SWEEP if workload.sweeps and not workload.is_sequential else _MIN_ELEMENTS_XLA):
        return local_devices
    may_use_pallas = workload.kernel is None and core_elements >= _MIN_ELEMENTS_PALLAS
    return local_devices if may_use_pallas and uses_pallas is not None and uses_pallas() else (host,)


def prepare_data(network: Network, problem: Problem | None, device: jax.Device, kernel: KernelName | None) -> Data:
    """Return `network.prepare(problem)`, with the update order that suits `device` and `kernel`."""
    order = choose_order(network, device, kernel)
    network = network if order is None else network.replace(order=order)
    return attach_encoding(network.prepare(problem), problem)


def choose_order(network: Network, device: jax.Device, kernel: KernelName | None) -> str | None:
    """Return the update order for a `DiscreteHopfield` whose `order` is None, and None for any other network."""
    if not isinstance(network, DiscreteHopfield) or network.order is not None:
        return None
    return "serial" if devices.is_cpu(device) and kernel != "pallas" else "colours"


def choose_batch_size(local_devices: tuple[jax.Device, ...], workload: Workload, is_reproducible: bool = False) -> int:
    """Return the batch size for `workload`. It is one of a few sizes, so that a new trajectory count rarely compiles.

    With `is_reproducible` it ignores the cores, devices and free memory, so that rounding does not depend on them.
    """
    device, count, trajectory_bytes = local_devices[0], workload.trajectory_count, workload.trajectory_bytes
    parallelism = 1 if is_reproducible else get_parallelism(local_devices)
    if not devices.is_cpu(device):
        max_bytes = _REPRODUCIBLE_BATCH_BYTES
        if not is_reproducible:
            max_bytes = min(_ACCELERATOR_BATCH_BYTES, devices.get_free_memory(device) // (4 * WORKING_COPIES))
        batch_count = parallelism * -(-count // (parallelism * max(max_bytes // trajectory_bytes, 1)))
        return round_up_size(-(-count // batch_count))
    if workload.kernel == "pallas":  # the interpreter's time is proportional to the padded size
        return min(round_up_size(count), _INTERPRETED_BATCH_SIZE)
    if workload.has_float_sweeps and count > 1:
        fits_cache = _CPU_SWEEP_BATCH_SIZE * trajectory_bytes <= 2 * _CPU_BATCH_BYTES
        return (
            _CPU_SWEEP_BATCH_SIZE if fits_cache and count > 2 * CPU_MIN_BATCH_SIZE * parallelism else CPU_MIN_BATCH_SIZE
        )
    if workload.sweeps:
        return _CPU_SWEEP_BATCH_SIZE if count > 1 else 1
    if count <= 2 or trajectory_bytes > _CPU_SINGLE_BYTES:
        return 1
    candidates = [size for size in (64, 256) if size * trajectory_bytes <= _CPU_BATCH_BYTES] or [32]
    # A larger batch is faster only if it occupies every core and has little padding.
    return max((size for size in candidates if count > 0.75 * size * parallelism), default=CPU_MIN_BATCH_SIZE)


def choose_search_batch_size(local_devices: tuple[jax.Device, ...], workload: Workload, reheats: bool) -> int:
    """Return the batch size of a multi-round search. One that `reheats` gains more from many rounds than large ones."""
    if not devices.is_cpu(local_devices[0]):
        count = max(min(_SEARCH_BATCH_BYTES // workload.trajectory_bytes, SEARCH_BATCH_SIZE), 1)
        return choose_batch_size(local_devices[:1], workload._replace(trajectory_count=count))
    if reheats and not workload.sweeps:
        return 32 if workload.trajectory_bytes <= _CPU_BATCH_BYTES // 2 else 1
    return choose_batch_size(local_devices, workload._replace(trajectory_count=64 * get_parallelism(local_devices)))


def choose_fused_batch_size(local_devices: tuple[jax.Device, ...], workload: Workload) -> int:
    """Return the batch size of a fused CPU loop: a power of two that divides the trajectories among the cores."""
    step_bytes = 64 if workload.sweeps else workload.trajectory_bytes  # a sweep accesses one row of the state at a time
    size = min(-(-workload.trajectory_count // get_parallelism(local_devices)), max(_CPU_FUSED_BYTES // step_bytes, 32))
    return 1 if size == 1 else max(2 ** (size - 1).bit_length(), 8)


def choose_program_batch_size(local_devices: tuple[jax.Device, ...], count: int, variable_count: int) -> int:
    """Return the batch size for convex programs. A CPU runs them in sequence, so a batch only amortizes the call."""
    if not devices.is_cpu(local_devices[0]):
        return choose_batch_size(local_devices, Workload(count, 8 * variable_count**2, np.dtype(np.float64)))
    return 1 if count <= 2 else 32 if variable_count <= 64 else 8 if variable_count <= 512 else 1


def fit_to_time_limit(plan: Plan, updates_per_restart: float, time_limit: float | None) -> Plan:
    """Shrink an accelerator's batch so that several fit in `time_limit`, since rates exclude unfinished batches."""
    if time_limit is None or plan.is_on_cpu:
        return plan
    max_batch_size = max(int(time_limit / 4 * _ACCELERATOR_UPDATE_RATE / updates_per_restart), 128)
    return plan._replace(batch_size=min(plan.batch_size, 2 ** (max_batch_size.bit_length() - 1)))


def get_max_problem_count(data_bytes: int) -> int:
    """Return how many problems with `data_bytes` of prepared data each may be stacked. It is a power of two."""
    return 2 ** (max(_STACKED_DATA_BYTES // max(data_bytes, 1), 1).bit_length() - 1)


def combine_problems(
    plan: Plan, workload: Workload, problem_count: int, data_bytes: int, broadcasts: bool, is_reproducible: bool = False
) -> Plan:
    """Return a plan that stacks several problems in a batch, or `plan` if one problem's `workload` leaves no room.

    `data_bytes` is the size of one problem's data. A CPU gains only if that data `broadcasts`, so that each restart can
    have its own on the batch axis, and if one problem cannot fill a batch.
    """
    count, problem_count = workload.trajectory_count, min(problem_count, get_max_problem_count(data_bytes))
    if problem_count == 1 or (plan.is_on_cpu and not (broadcasts and count < CPU_MIN_BATCH_SIZE)):
        return plan
    size = choose_batch_size(plan.devices, workload._replace(trajectory_count=count * problem_count), is_reproducible)
    group_size = count if plan.is_on_cpu else round_up_size(count)
    if size < 2 * group_size or (plan.is_on_cpu and size <= CPU_MIN_BATCH_SIZE):
        return plan
    stacked_count = size // group_size if plan.is_on_cpu else min(-(-size // group_size), round_up_size(problem_count))
    return Plan(plan.devices, size if plan.is_on_cpu else stacked_count * group_size, stacked_count)


def check_batch_memory(plan: Plan, workload: Workload, subject: str, hint: str) -> float:
    """Return the bytes that the concurrent batches need. Raise an `InputError` if they exceed the free memory."""
    batch_count = min(devices.get_core_count(plan.device), workload.trajectory_count)
    has_byte_elements = workload.sweeps and not workload.has_float_sweeps
    trajectory_bytes = workload.element_count if has_byte_elements else workload.trajectory_bytes
    byte_count = batch_count * plan.batch_size * trajectory_bytes * WORKING_COPIES
    devices.check_memory(subject, byte_count, hint, plan.device)
    return byte_count
