"""Global minimization of test functions, compared with SciPy's `dual_annealing` and `differential_evolution`."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import optimize

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.problems import objectives
from benchmarks.problems.objectives import ShiftedObjective, TransformedObjective

# A function (objective, seed) that returns the lowest value found and the number of evaluations.
type Minimizer = Callable[[TransformedObjective, int], tuple[float, int]]

_MAX_SOLVED_GAP = 1e-4  # in the units of the untransformed function, whose range always exceeds 1
_SCALABLE_FUNCTIONS = {
    "rastrigin": objectives.evaluate_rastrigin,
    "ackley": objectives.evaluate_ackley,
    "rosenbrock": objectives.evaluate_rosenbrock,
    "griewank": objectives.evaluate_griewank,
}
# (name, function, dimension)
_CASES = [
    ("published", objectives.evaluate_published_example, 2),
    ("camel", objectives.evaluate_camel, 2),
    *((name, function, dimension) for dimension in (2, 10) for name, function in _SCALABLE_FUNCTIONS.items()),
]
# {column: (the bounds of every variable, the range of its shift)}
_WIDE_BOXES = {
    "±1e12": ((-1e12, 1e12), (-3, 3)),
    "±1e12, shift 1e6": ((-1e12, 1e12), (-1e6, 1e6)),
    "0 to 1e15": ((0, 1e15), (1, 7)),
    "±∞": ((-np.inf, np.inf), (-3, 3)),
    "±∞, shift 1e6": ((-np.inf, np.inf), (-1e6, 1e6)),
}


def measure_minimization(config: Config) -> Iterator[Row]:
    """Minimize five shifted and scaled copies of each function with default settings.

    A cell has the number solved, the median time, and the median number of evaluations. SciPy's tolerances are not
    scale-invariant, so it also minimizes the untransformed ("plain") function on the corresponding off-center box.
    """
    minimizers: dict[str, Minimizer] = {"jaxnet": _minimize_with_jaxnet}
    for name, method in {"annealing": optimize.dual_annealing, "evolution": optimize.differential_evolution}.items():
        minimizers[name] = functools.partial(_minimize_with_scipy, method)
        minimizers[f"{name}, plain"] = functools.partial(_minimize_untransformed_with_scipy, method)
    for function_name, function, dimension in _CASES[: 1 if config.is_quick else None]:
        copies = [
            objectives.generate_transformed_objective(function, dimension, seed)
            for seed in range(1 if config.is_quick else 5)
        ]
        _minimize_with_jaxnet(copies[0], 0)  # the first call compiles
        summaries = {name: _summarize_runs(minimizer, copies) for name, minimizer in minimizers.items()}
        yield {"function": function_name, "n": dimension, **summaries}


def measure_wide_bounds(config: Config) -> Iterator[Row]:
    """Minimize five shifted copies of each function within very wide bounds, with default settings.

    A cell has the number solved and the median time. It excludes compilation.
    """
    for name, function in list(_SCALABLE_FUNCTIONS.items())[: 1 if config.is_quick else None]:
        for dimension in (2,) if config.is_quick else (2, 10):
            row: Row = {"function": name, "n": dimension}
            for label, (bounds, shift_range) in list(_WIDE_BOXES.items())[: 1 if config.is_quick else None]:
                shifts = np.random.default_rng(17).uniform(*shift_range, (1 if config.is_quick else 5, dimension))
                problems = [jn.Function(ShiftedObjective(function, shift), [bounds] * dimension) for shift in shifts]
                results = [jn.solve(problem, seed=seed) for seed, problem in enumerate(problems)]
                solved_count = sum(result.value <= _MAX_SOLVED_GAP for result in results)
                row[label] = f"{solved_count} in {statistics.median(result.seconds for result in results):.2f} s"
            yield row


def _summarize_runs(minimizer: Minimizer, copies: Sequence[TransformedObjective]) -> str:
    """Minimize each of `copies`, and format the number solved, the median time and the median evaluation count."""
    solved_count, seconds, evaluation_counts = 0, [], []
    for seed, objective in enumerate(copies):
        start_time = time.perf_counter()
        value, evaluation_count = minimizer(objective, seed)
        seconds.append(time.perf_counter() - start_time)
        evaluation_counts.append(evaluation_count)
        solved_count += objective.compute_optimality_gap(value) <= _MAX_SOLVED_GAP
    return f"{solved_count} in {statistics.median(seconds):.2f} s, {statistics.median(evaluation_counts) / 1000:.3g}k"


def _minimize_with_jaxnet(objective: TransformedObjective, seed: int) -> tuple[float, int]:
    """Return the lowest value from `jn.solve`, and its number of gradient evaluations."""
    result = jn.solve(jn.Function(objective, objective.bounds), seed=seed)
    return result.value, int(result.steps.sum())


def _minimize_with_scipy(
    method: Callable[..., optimize.OptimizeResult], objective: TransformedObjective, seed: int
) -> tuple[float, int]:
    """Return the lowest value of `objective` from SciPy's `method`, and its number of evaluations."""
    # SciPy gets a NumPy closure, because a call through an Equinox module would slow it down.
    f, input_shift, input_scale = objective.f, objective.input_shift, objective.input_scale
    output_scale, output_shift = float(objective.output_scale), float(objective.output_shift)
    result = method(
        lambda x: output_scale * f(np, (x - input_shift) / input_scale) + output_shift, objective.bounds, seed=seed
    )
    return result.fun, result.nfev


def _minimize_untransformed_with_scipy(
    method: Callable[..., optimize.OptimizeResult], objective: TransformedObjective, seed: int
) -> tuple[float, int]:
    """Minimize `objective.f` with SciPy's `method`. Return the transformed value, and the number of evaluations."""
    f = objective.f
    bounds = (objective.bounds - objective.input_shift[:, None]) / objective.input_scale[:, None]
    result = method(lambda x: f(np, x), bounds, seed=seed)
    return float(objective.output_scale) * result.fun + float(objective.output_shift), result.nfev
