"""The default search on generated binary programs, formulas and graphs. The defaults were chosen on other seeds."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import optimize

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row, SkipBenchmark
from benchmarks.harness.environment import is_installed
from benchmarks.peers.binary_solvers import get_penalty_solvers, solve_with_cp_sat
from benchmarks.peers.highs import run_highs
from benchmarks.problems import binary_programs as programs
from benchmarks.problems.sudokus import generate_sudoku
from jaxnet.problems.binary.problem import BinaryProblem

_SEED = 1000
_FORMULA_COUNT = 20
_SUDOKU_COUNT = 6
_REFERENCE_SECONDS = 5
_EQUAL_SECONDS = 1
_PENALTY_FACTORS = (0.3, 1, 3, 10, 30, 100)  # in units of the root mean square of the linear costs
_HARD_SUDOKU = "800000000003600000070090200050007000000045700000100030001000068008500010090000400"  # by Arto Inkala


def measure_gaps(config: Config) -> Iterator[Row]:
    """Solve knapsacks and assignments with default settings. The time excludes compilation.

    A knapsack's reference is the better of this result and that of HiGHS in 5 s, and an assignment's is exact.
    """
    sizes = [(20, 2)] if config.is_quick else itertools.product((50, 100, 250), (1, 5, 10))
    for item_count, constraint_count in sizes:
        results, gaps, proof_count = [], [], 0
        for is_correlated in (True, False):
            program = programs.generate_knapsack(item_count, constraint_count, _SEED + is_correlated, is_correlated)
            results.append(result := jn.solve(problem := jn.BinaryProgram(**program)))
            solution, is_proved = run_highs(problem, _REFERENCE_SECONDS)
            gaps.append(1 - result.value / max(problem.evaluate(solution), result.value))
            proof_count += is_proved
        yield _summarize_gaps(f"knapsack {item_count} × {constraint_count}", results, gaps, proof_count)
    for size in (4,) if config.is_quick else (10, 20):
        problems = [jn.BinaryProgram(**programs.generate_assignment(size, _SEED + index)) for index in range(5)]
        costs = [problem.c.reshape(size, size) for problem in problems]
        optima, results = [C[optimize.linear_sum_assignment(C)].sum() for C in costs], jn.solve(problems)
        gaps = [result.value / optimum - 1 for result, optimum in zip(results, optima, strict=True)]
        yield _summarize_gaps(f"assignment {size} × {size}", results, gaps, len(gaps))


def _summarize_gaps(name: str, results: Sequence[jn.Result], gaps: Sequence[float], proof_count: int) -> Row:
    row: Row = {"problem": name, "instances": len(gaps), "proved references": proof_count}
    return row | {"max gap %": 100 * float(np.max(gaps)), "max seconds": max(result.seconds for result in results)}


def measure_time_to_feasibility(config: Config) -> Measurements:
    """Solve feasibility problems with `time_limit=5`, beside CP-SAT. The time excludes compilation.

    The formulas have 250 variables at the ratio 4.26, and are the first 20 that CaDiCaL proves satisfiable.
    """
    config.skip_if_quick()
    sudoku = programs.build_sudoku(np.array(list(_HARD_SUDOKU), int))

    def generate_colorings() -> Iterator[BinaryProblem]:
        for degree, index in itertools.product((4.4, 4.7, 5.0, 5.5), range(3)):
            yield jn.GraphColoring(programs.generate_graph(300, degree, _SEED + index, color_count=3), 3)

    def generate_formulas() -> Iterator[BinaryProblem]:
        from pysat.solvers import Cadical195

        formulas = (programs.generate_clauses(250, 4.26, seed) for seed in itertools.count(_SEED))
        satisfiable = (clauses for clauses in formulas if Cadical195(bootstrap_with=clauses).solve())
        yield from (jn.MaxSAT(clauses, 250) for clauses in itertools.islice(satisfiable, _FORMULA_COUNT))

    def generate_sudokus() -> Iterator[BinaryProblem]:
        for index in range(_SUDOKU_COUNT):
            yield jn.BinaryProgram(**programs.build_sudoku(generate_sudoku(_SEED + index)))

    families = {
        "3-SAT": generate_formulas(),
        "3-coloring": generate_colorings(),
        "32 queens": [jn.BinaryProgram(**programs.build_queens(32))] * 5,
        "generated Sudokus": generate_sudokus(),
        "Inkala's Sudoku": [jn.BinaryProgram(**sudoku)] * 5,
    }
    return {name: functools.partial(_measure_family, name, problems) for name, problems in families.items()}


def _measure_family(name: str, problems: Iterator[BinaryProblem]) -> Row:
    if name == "3-SAT" and not is_installed("pysat"):
        raise SkipBenchmark("python-sat is not installed")
    times: dict[str, list[float]] = {"jaxnet": [], **({"CP-SAT": []} if is_installed("ortools") else {})}
    for seed, problem in enumerate(problems):
        result = jn.solve(problem, time_limit=5, seed=seed)
        times["jaxnet"].append(result.seconds if result.value == 0 else math.inf)
        if "CP-SAT" in times:
            rows, _, seconds = solve_with_cp_sat(problem, 5)
            times["CP-SAT"].append(seconds if len(rows) else math.inf)
    row: Row = {"problem": name, "runs": len(times["jaxnet"])}
    for solver, seconds in times.items():
        row |= {f"{solver} solved": int(np.isfinite(seconds).sum()), f"{solver} median s": statistics.median(seconds)}
    return row


def compare_at_equal_time(config: Config) -> Measurements:
    """Give each solver 1 s, and report its excess over the best value of any, in percent or in unsatisfied clauses.

    A penalty solver runs with six weights, for 1 s each, and its best result counts. Every solver's independent sets
    are repaired. Inf means no feasible solution.
    """
    config.skip_if_quick()
    families = {
        "knapsack 100 × 5": lambda: jn.BinaryProgram(**programs.generate_knapsack(100, 5, _SEED)),
        "knapsack 250 × 10": lambda: jn.BinaryProgram(**programs.generate_knapsack(250, 10, _SEED)),
        "quadratic knapsack 200": lambda: jn.BinaryProgram(**programs.generate_quadratic_knapsack(200, _SEED)),
        "assignment 20 × 20": lambda: jn.BinaryProgram(**programs.generate_assignment(20, _SEED)),
        "generalized assignment": lambda: jn.BinaryProgram(**programs.generate_generalized_assignment(5, 60, _SEED)),
        "set cover 200 × 1000": lambda: jn.BinaryProgram(**programs.generate_set_cover(200, 1000, _SEED)),
        "facility location": lambda: jn.BinaryProgram(**programs.generate_facility_location(15, 40, _SEED)),
        "independent set 1000": lambda: jn.IndependentSet(programs.generate_graph(1000, 10, _SEED)),
        "dense independent set 500": lambda: jn.IndependentSet(programs.generate_graph(500, 100, _SEED)),
        "3-SAT 250, ratio 6": lambda: jn.MaxSAT(programs.generate_clauses(250, 6, _SEED)),
    }
    return {name: lambda name=name: _compare_solvers(name, families[name]()) for name in families}


def _compare_solvers(name: str, problem: BinaryProblem) -> Row:
    def compute_best_cost(bits: np.ndarray) -> float:
        return float(
            np.nan_to_num(problem.compute_costs(problem.repair(np.atleast_2d(bits))), nan=math.inf).min(
                initial=math.inf
            )
        )

    jn.solve(problem, time_limit=0.1)  # compiles
    costs = {"jaxnet": compute_best_cost(jn.solve(problem, time_limit=_EQUAL_SECONDS).solution)}
    weights = np.multiply(_PENALTY_FACTORS, np.sqrt((problem.model.c**2).mean()) or 1)
    for solver, run in get_penalty_solvers().items():
        costs[solver] = min(compute_best_cost(run(problem.model, weight, _EQUAL_SECONDS)) for weight in weights)
    if is_installed("ortools") and not problem.is_soft:
        costs["CP-SAT"] = compute_best_cost(solve_with_cp_sat(problem, _EQUAL_SECONDS)[0])
    best = min(costs.values())
    unit = 1 if problem.is_soft else abs(best) / 100
    return {"problem": name, "best": problem.sign * best} | {key: (cost - best) / unit for key, cost in costs.items()}
