"""The optimization loop: cycles of Optax updates, each followed by a convergence test.

The first cycle may begin at several points, of which successive halving keeps one. See Jamieson and Talwalkar,
"Non-stochastic best arm identification and hyperparameter optimization" (2016).
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import optax  # type: ignore[import-untyped]

from jaxnet.backend import devices
from jaxnet.core.parameters import get_setting
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.run_control import RunControl
from jaxnet.tuning.backpropagation import Backpropagation
from jaxnet.tuning.budget import Budget
from jaxnet.tuning.convergence import ConvergenceTest
from jaxnet.tuning.evaluation import FIRST_HELD_OUT_INDEX, Minibatch, TrialRunner, TuningCase
from jaxnet.tuning.evolution_strategies import Cycle, EvolutionStrategy
from jaxnet.tuning.objectives import replace_nonfinite
from jaxnet.tuning.optimizers import NormalizedOptimizer, create_default_optimizer
from jaxnet.tuning.parameter_transform import ParameterTransform, Point, Points
from jaxnet.tuning.result import as_parameter_array
from jaxnet.tuning.warm_up import WarmUp, choose_warm_up

type Estimator = EvolutionStrategy | Backpropagation  # of the gradient

_MAX_CYCLES = 5  # after the warm-up
_MAX_DIRECT_STEPS = 16  # moves to the convergence test's best point, after one cycle
_MIN_DIRECT_DISTANCE = 1.0  # in coordinates; a closer optimum is left to the next cycle
_SHORT_RUN_COORDINATE = -3.3  # of `steps`, which is about 4% of its initial value
_HALVING_FRACTION = 0.5  # of the first cycle's updates, after which one start remains


@dataclasses.dataclass(eq=False)
class SearchPath:
    """One start of the search, at its current `point`."""

    estimator: Estimator
    point: Point


class OptimizationLoop:
    """The state of one tuning run. `paths` has the remaining starts, with the best first, which `history` follows."""

    def __init__(
        self,
        transform: ParameterTransform,
        cases: Sequence[TuningCase],
        budget: Budget,
        gradient: str,
        spread: float,
        options: RunOptions,
        control: RunControl,
    ) -> None:
        self._transform, self._cases, self._budget, self._control = transform, cases, budget, control
        self._gradient, self._spread, self._rng = gradient, spread, np.random.default_rng(options.seed)
        self._minibatches = _sample_minibatches(cases, budget.trial_count, budget.trial_restarts, self._rng)
        self.runner = TrialRunner(options, control.create_child())
        self.paths = [self._create_path(np.zeros(transform.size))]
        self.history: dict[str, list[float | np.ndarray]] = {name: [] for name in ("loss", *transform.initial_values)}

    def run(self, rule: optax.GradientTransformation | None) -> dict[str, str]:
        """Search with the optimizer `rule`, or else the default one. Return a reason for each unconverged parameter."""
        budget, transform, cycle = self._budget, self._transform, Cycle()
        if rule is None:
            rule = create_default_optimizer(self.paths[0].estimator.learning_rate, budget.update_count)
        optimizer = NormalizedOptimizer(rule, transform.size, devices.get_host_device(), self.runner.options.dtype)
        optimizer.check_steps(budget.update_count)
        if budget.start_count > 1:
            warm_up = choose_warm_up(list(transform.slices), self._cases) if budget.is_open_ended else None
            self._add_starts(budget.start_count - 1, warm_up.cycles[0] if warm_up else cycle)
            cycle = self._warm_up(warm_up, optimizer) if warm_up else cycle
        return self._run_until_converged(optimizer, cycle)

    def _create_path(self, point: Point) -> SearchPath:
        if self._gradient == "exact":
            return SearchPath(Backpropagation(self._transform, self.runner, self._cases), point)
        return SearchPath(EvolutionStrategy(self._transform, self._spread, self._rng), point)

    def _add_starts(self, count: int, cycle: Cycle) -> None:
        """Add `count` paths at the best of many random points, which run as long as in `cycle`.

        Each point gets one group of restarts, and few get more.
        """
        size, minibatch = self._transform.size, next(self._minibatches)
        restart_count, (case, indices) = sum(len(indices) for _, indices in minibatch), minibatch[0]
        point_count = max(2 * restart_count // case.group_size, count)
        points = self._spread * max(2, 8 / math.sqrt(size)) * self._rng.standard_normal((point_count, size))
        points += self._transform.get_center()
        # Equal run lengths let the points share batches. The basin that is best for long runs need not be the fastest.
        steps_coordinate = _SHORT_RUN_COORDINATE if case.scorer.objective.counts_steps else 0
        points[:, self._transform.slices.get("steps", slice(0))] = steps_coordinate
        # A term often vanishes at a bound, which leaves another kind of network, so each bound has its own points.
        bounds = self._transform.get_bound_coordinates()[: count // 2]
        strata = np.arange(point_count) % (len(bounds) + 1)
        for stratum, (index, coordinate) in enumerate(bounds, 1):
            points[strata == stratum, index] = coordinate
        order = _interleave(self._rank_points(points, [(case, indices[: case.group_size])], cycle, False), strata)
        points, strata = (array[order[: max(point_count // 16, count)]] for array in (points, strata))
        share = -(-2 * len(indices) // len(points))
        minibatch = [(case, indices[-max(share, case.group_size) :]) for case, indices in minibatch]
        order = self._rank_points(points, minibatch, cycle, False)
        starts = map(self._transform.clip_point, points[_interleave(order, strata)[:count]])
        self.paths += [self._create_path(point) for point in starts]

    def _warm_up(self, plan: WarmUp, optimizer: NormalizedOptimizer) -> Cycle:
        """Run the cycles of `plan`, and return the settings of the next one.

        The initial point replaces their result if it is better at its full run length.
        """
        initial = self._create_path(self.paths[0].point.copy())
        self.paths[0].point[self._transform.slices.get("steps", slice(0))] = _SHORT_RUN_COORDINATE
        for cycle in plan.cycles:
            self._run_cycle(optimizer, cycle)
            self.paths[0].point = self._transform.move_off_bounds(self.paths[0].point)
        self.paths.append(initial)
        self._halve_paths(plan.next_cycle)
        return Cycle() if self.paths[0] is initial else plan.next_cycle

    def _run_until_converged(self, optimizer: NormalizedOptimizer, cycle: Cycle) -> dict[str, str]:
        """Repeat `cycle` until the convergence test finds no better point, and return that test's reasons.

        With a fixed number of updates, only the optimizer moves a path. Otherwise it also moves to the test's points.
        """
        budget = self._budget
        update_restarts = math.inf if budget.is_open_ended else budget.restarts * budget.update_count
        test = ConvergenceTest(self._transform, self.runner, self._cases, update_restarts)
        for cycle_number in range(1, _MAX_CYCLES + 1):
            displacement, path = self._run_cycle(optimizer, cycle), self.paths[0]
            unconverged, improvement = test.evaluate_point(path.point, displacement)
            if improvement is None or not budget.is_open_ended:
                break
            # A test costs far less than a cycle, so tests are repeated while the optimum is distant.
            for _ in range(_MAX_DIRECT_STEPS):
                # Near the optimum, unscaled steps and noise would only repeat the last cycle.
                path.point = improvement.point
                cycle = cycle._replace(scale=min(4 * improvement.distance, 1))
                if improvement.distance < _MIN_DIRECT_DISTANCE and cycle_number < _MAX_CYCLES:
                    break
                unconverged, improvement = test.evaluate_point(path.point, displacement)
                if improvement is None:
                    break
        return unconverged

    def _run_cycle(self, optimizer: NormalizedOptimizer, cycle: Cycle) -> Point:
        """Run the updates of `cycle`. Return the displacement over the second half."""
        updates = self._budget.update_count
        self._control.work_planned += updates
        optimizers = {path: optimizer.copy() for path in self.paths}
        round_count = math.ceil(math.log2(len(self.paths)))
        halvings = [math.floor(_HALVING_FRACTION * updates * (i + 1) / round_count) for i in range(round_count)]
        for i in range(updates):
            for _ in range(halvings.count(i)):
                self._halve_paths(cycle)
            if i == updates // 2:
                midpoint = self.paths[0].point
            estimates = self._estimate_gradients(i / updates, cycle)
            network = self._transform.build_network(self.paths[0].point)
            for name, entries in self.history.items():
                entries.append(estimates[0][0] if name == "loss" else as_parameter_array(get_setting(network, name)))
            for path, (loss, gradient) in zip(self.paths, estimates, strict=True):
                step = path.estimator.precondition_step(optimizers[path].compute_step(loss, gradient))
                path.point = self._transform.clip_point(path.point + cycle.scale * step)
            self._control.work_done += 1
        return self.paths[0].point - midpoint

    def _estimate_gradients(self, progress: float, cycle: Cycle) -> list[tuple[float, Point]]:
        """Return the loss and the gradient of each path. Several paths divide the restarts of one update."""
        minibatch = next(self._minibatches)
        minibatch = minibatch[: -(-len(minibatch) // len(self.paths))]
        samples = {
            path.estimator: path.estimator.sample_perturbations(path.point, minibatch, progress, cycle)
            for path in self.paths
            if isinstance(path.estimator, EvolutionStrategy)
        }
        if not samples:
            return [
                cast(Backpropagation, path.estimator).estimate_gradient(path.point, minibatch) for path in self.paths
            ]
        results = self.runner.run([trial for sample in samples.values() for trial in sample.trials], cycle.run_fraction)
        by_path = zip(samples.items(), itertools.batched(results, len(minibatch), strict=True), strict=True)
        return [estimator.evaluate_perturbations(sample, part) for (estimator, sample), part in by_path]

    def _halve_paths(self, cycle: Cycle) -> None:
        """Keep the half of the paths whose points have the lowest losses from the same initial states."""
        minibatch = next(self._minibatches)
        minibatch = minibatch[: -(-2 * len(minibatch) // len(self.paths))]
        order = self._rank_points(np.array([path.point for path in self.paths]), minibatch, cycle, True)
        self.paths = [self.paths[i] for i in order[: -(-len(self.paths) // 2)]]

    def _rank_points(
        self, points: Points, minibatch: Minibatch, cycle: Cycle, can_estimate_objective: bool
    ) -> np.ndarray:
        """Sort the indices of `points` by their loss on `minibatch`. With few restarts, that is their mean loss."""
        values, losses = self._transform.compute_values(points), []
        for case, results in self.runner.compare_points(values, minibatch, cycle.run_fraction):
            if can_estimate_objective:
                losses.append(case.scorer.compute_losses(*results))
            else:
                losses.append(np.array([restarts.losses for restarts in case.scorer.score_restarts(*results)]))
        means = np.mean([replace_nonfinite(rows).mean(1) for rows in losses], 0)
        return np.argsort(means, kind="stable")


def _interleave(order: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Reorder the indices `order` so that the first of each stratum come first, then the second of each, and so on."""
    ranks = np.empty(len(order))
    for stratum in np.unique(strata):
        is_member = strata[order] == stratum
        ranks[is_member] = np.arange(is_member.sum())
    return order[np.argsort(ranks, kind="stable")]


def _sample_minibatches(
    cases: Sequence[TuningCase], size: int, restart_count: int, rng: np.random.Generator
) -> Iterator[Minibatch]:
    """Yield minibatches of `size` cases in shuffled epochs, each case with `restart_count` new restart indices."""
    order = itertools.chain.from_iterable(rng.permutation(len(cases)) for _ in itertools.count())
    for first_index in itertools.count(0, size * restart_count):
        indices = (first_index + np.arange(size * restart_count)) % FIRST_HELD_OUT_INDEX
        yield [(cases[int(next(order))], row) for row in indices.reshape(size, restart_count)]
