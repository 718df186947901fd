"""The exact gradient of the loss, by backpropagation through the run."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ScalarLike

from jaxnet.backend.compilation import CompiledFunction
from jaxnet.core.arrays import AnyArray, cast_floats, get_float_dtype, move_batch_axis_last
from jaxnet.core.custom_data import unwrap_data
from jaxnet.core.network import StateWithOutputs
from jaxnet.core.network_flags import declares_capability, declares_noise
from jaxnet.core.noise import derive_noise_keys
from jaxnet.core.parameters import replace_leaves
from jaxnet.core.rollout import advance_steps
from jaxnet.core.starts import sample_initial_states, seed_to_key_data
from jaxnet.core.steppers import RunContext
from jaxnet.engine.batch import SweptValues, take_trajectories
from jaxnet.problems.box_encoding import BoxEncoding
from jaxnet.problems.tsp.encoding import TourGrid
from jaxnet.tuning.evaluation import Loss, Minibatch, TrialRunner, TuningCase
from jaxnet.tuning.losses import compute_soft_tour_loss
from jaxnet.tuning.parameter_transform import ParameterTransform, Point
from jaxnet.validation import InputError

CPU_BATCH_SIZE = 16  # restarts in one backward pass


class Backpropagation:
    """The estimator for `gradient="exact"`, which averages the gradients of batches of restarts.

    A batch with a non-finite gradient is discarded, and the other gradients are clipped to their median norm.
    """

    learning_rate = 0.1  # of the default optimizer; small, because an exact gradient is valid only locally

    def __init__(self, transform: ParameterTransform, runner: TrialRunner, cases: Sequence[TuningCase]) -> None:
        self._transform, self._runner = transform, runner
        hint = "Omit `gradient`: the default estimator needs no derivative."
        for case in cases:
            if case.problems.data_varies:
                raise InputError(f"Backpropagation cannot tune a parameter that `prepare` reads, like `scale`. {hint}")
            if case.loss is None and not isinstance(case.instance.data, TourGrid | BoxEncoding):
                name = type(case.instance.problem).__name__
                raise InputError(f"`loss` is required to differentiate a {name}, whose cost is discontinuous. {hint}")

    def estimate_gradient(self, point: Point, cases: Minibatch) -> tuple[float, Point]:
        """Return the mean loss on `cases` at `point`, and its gradient."""
        options, values = self._runner.options, take_trajectories(self._transform.compute_values(point[None]), 0)
        batches: list[tuple[TuningCase, np.ndarray]] = []
        for case, indices in cases:
            size = CPU_BATCH_SIZE if case.runner.plan.is_on_cpu else len(indices)
            batches += [(case, row) for row in np.resize(indices, (-(-len(indices) // size), size))]

        def differentiate_batch(batch: tuple[TuningCase, np.ndarray], device: jax.Device) -> list[float]:
            case, indices = batch
            is_vmapped = not declares_capability(case.problems.network, "broadcasts")
            run = RunContext(case.problems.network, case.instance.data, case.problems.steps, options.update, is_vmapped)
            seeds = seed_to_key_data(options.seed), indices.astype(np.uint32)
            arguments = *cast_floats((values, run), options.dtype), case.loss, *seeds
            loss, gradients = CompiledFunction(_differentiate_loss, device, *arguments)(*arguments)
            with np.errstate(all="ignore"):
                return [float(loss), *self._transform.compute_vjp(point, gradients).tolist()]

        rows = np.array(self._runner.map_tasks(differentiate_batch, batches, [case for case, _ in batches]))
        self._runner.step_count += sum(case.problems.steps * len(indices) for case, indices in batches)
        is_finite: np.ndarray = np.isfinite(rows)
        losses, gradients = rows[is_finite[:, 0], 0], rows[is_finite.all(1), 1:]
        loss, norms = float(losses.mean()) if len(losses) else np.nan, np.linalg.norm(gradients, axis=1)
        if not norms.any():
            return loss, np.zeros_like(point)
        max_norm = np.median(norms[norms > 0])
        factors: np.ndarray = max_norm / np.maximum(norms, max_norm)
        return loss, (gradients * factors[:, None]).mean(0)

    def precondition_step(self, step: Point) -> Point:
        return step


def _differentiate_loss(
    values: SweptValues, context: RunContext, loss: Loss | None, key_data: AnyArray, indices: AnyArray
) -> tuple[Array, SweptValues]:
    """Return the mean final loss of the restarts `indices`, and its gradient with respect to the parameter `values`."""

    def compute_mean_loss(values: SweptValues) -> Array:
        run, data = context._replace(network=replace_leaves(context.network, values)), context.data
        states = cast_floats(sample_initial_states(run.network, data, key_data, indices), get_float_dtype(values))
        states = move_batch_axis_last(states)
        keys = derive_noise_keys(key_data, indices) if declares_noise(run.network) else None
        step, final = advance_steps(run, (jnp.int32(0), run.attach_outputs(0, states)), cast(int, run.steps), keys)
        final_network, t = run.get_network_and_time(step, final.state)

        def compute_restart_loss(final: StateWithOutputs) -> ScalarLike:
            if loss is None and isinstance(data, BoxEncoding):
                return data.compute_cost(final_network.decode(*final, data))
            return (loss or compute_soft_tour_loss)(t, *final, unwrap_data(data))

        return jnp.mean(jax.vmap(compute_restart_loss, -1)(final))

    return jax.value_and_grad(compute_mean_loss)(values)
