"""The Pallas implementations of `run_segment` and `build_stepper`, and the choice of a batch's thread layout."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, ScalarLike

from jaxnet.core.network import State
from jaxnet.core.network_flags import is_builtin
from jaxnet.engine.batch import Batch, BatchedArrays, get_batch_size
from jaxnet.engine.gpu import dense_spins, sparse_spins, tours
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.kernel import PersistentKernel
from jaxnet.engine.gpu.layout import Layout, SmallSystemLayout
from jaxnet.engine.loop import LoopOptions
from jaxnet.engine.observers import Carry, Observer, Stepper
from jaxnet.networks.discrete_hopfield import GroupedSpinEncoding
from jaxnet.networks.metropolis import MetropolisNetwork
from jaxnet.problems.spin.couplings import DenseCouplings
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.problems.tsp.encoding import TourGrid


def choose_layout(carry: Carry, batch: Batch, observer: Observer) -> Layout:
    """Select a layout from shapes and types alone. Staging may still find the equations unsupported."""
    (_, neurons), observer_state = carry
    data, batch_size = batch.data, get_batch_size(neurons)
    if batch.data_axis == "problems":
        batch_size //= get_batch_size(eqx.filter(data, eqx.is_array))
        data = eqx.filter_eval_shape(jax.tree.map, lambda leaf: leaf[..., 0] if eqx.is_array(leaf) else leaf, data)
    if batch.update != "synchronous":
        raise UnsupportedError(f"update is {batch.update!r}, and the kernels update all neurons at once")
    if batch.network.serial:
        raise UnsupportedError(f"the neurons of {type(batch.network).__name__} update sequentially")
    if isinstance(batch.network, MetropolisNetwork):
        raise UnsupportedError("a step of MetropolisNetwork has a loop that would take too long to compile unrolled")
    if not observer.can_run_in_kernel:
        is_float32 = jnp.result_type(float) == np.float32
        if isinstance(data, GroupedSpinEncoding):
            if data.color_classes is None:
                raise UnsupportedError("the spins are not updated by color classes of similar degree")
            return sparse_spins.SparseSpinLayout(data.color_classes, batch_size)
        if is_float32 and isinstance(data, TourGrid) and data.costs.shape[0] in tours.CITY_COUNTS:
            return tours.TourLayout(data.costs.shape[0])
        is_dense = isinstance(data, SpinEncoding) and isinstance(data.weights, DenseCouplings)
        if is_float32 and is_dense and data.neurons[0] in dense_spins.SPIN_COUNTS:
            # A user's equations may multiply by a matrix that they derive from the weights.
            has_exact_weights = data.weights.has_small_integers and is_builtin(batch.network)
            return dense_spins.DenseSpinLayout(data.neurons[0], has_exact_weights)
    carried = (neurons, observer.drop_diagnostics(observer_state)) if observer.can_run_in_kernel else neurons.state
    return SmallSystemLayout(sum(math.prod(leaf.shape[:-1]) for leaf in jax.tree.leaves(carried)))


def run_segment(
    carry: Carry, batch: Batch, observer: Observer, block_count: ScalarLike, length: ScalarLike, options: LoopOptions
) -> tuple[Carry, PyTree]:
    """Run `loop.run_segment` in one launch, with the observer's state in registers."""

    def take_step(arrays: BatchedArrays, step: Array, state: PyTree) -> tuple[PyTree, None]:
        (_, neurons), observer_state = observer.take_step(batch.with_batched_arrays(arrays), (step, state[0]), state[1])
        return (neurons, observer_state), None

    def end_block(arrays: BatchedArrays, step: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        observer_state, record = observer.end_block(batch.with_batched_arrays(arrays), (step, state[0]), state[1])
        return (state[0], observer_state), record

    (first_step, neurons), observer_state = carry
    layout, state = choose_layout(carry, batch, observer), (neurons, observer_state)
    kernel = PersistentKernel(layout, take_step, end_block, batch.get_batched_arrays(), state, options.is_interpreted)
    (neurons, observer_state), records = kernel(first_step, state, length, block_count, options.slot_count)
    return ((first_step + block_count * length, neurons), observer_state), records


def build_stepper(carry: Carry, batch: Batch, observer: Observer, options: LoopOptions) -> Stepper:
    """Return the stepper of `loop.build_stepper` with one launch for each call. The kernel carries only the state."""
    layout = choose_layout(carry, batch, observer)

    def build_kernel(batch: Batch, state: State) -> PersistentKernel:
        adapted = batch._replace(data=layout.adapt_data(batch.data))

        def take_step(arrays: BatchedArrays, step: Array, state: State) -> tuple[State, None]:
            single = adapted.with_batched_arrays(arrays)
            return single.take_step((step, single.attach_outputs(step, state)))[1].state, None

        return PersistentKernel(layout, take_step, None, batch.get_batched_arrays(), state, options.is_interpreted)

    shared_kernel = None if batch.data_axis == "problems" else build_kernel(batch, carry[0][1].state)

    def run_steps(carry: Carry, count: ScalarLike) -> Carry:
        (first_step, (state, _)), observer_state = carry
        count, active = jnp.minimum(count, batch.steps - first_step), observer.get_active_mask(observer_state)

        def run_kernel(batch: Batch, state: State, active: Array | None) -> State:
            return (shared_kernel or build_kernel(batch, state))(first_step, state, count, active=active)[0]

        end = run_kernel(batch, state, active) if shared_kernel else batch.map_problems(run_kernel, state, active)
        if active is not None:
            end = jax.tree.map(lambda new, old: lax.select(jnp.broadcast_to(active, old.shape), new, old), end, state)
        return (first_step + count, batch.attach_outputs(first_step + count, end)), observer_state

    return run_steps
