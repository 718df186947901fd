"""The default search on public TSP and QAP instances, on generated TSPs, and compared with other solvers."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import is_installed
from benchmarks.harness.timing import profile_script
from benchmarks.peers import permutation_solvers
from benchmarks.problems.public_instances import PublicInstance, list_instances

# (TSPLIB type, minimum city count, maximum city count, time limit in seconds)
_TSPLIB_GROUPS = [
    ("TSP", 1, 200, 3),
    ("TSP", 201, 1200, 20),
    ("TSP", 1201, 2400, 60),
    ("ATSP", 1, 100, 5),
    ("ATSP", 101, 400, 5),
]
_COMPARED_INSTANCES = {
    "tsplib": ("kroA100", "ftv70", "lin318", "rat783"),
    "qaplib": ("nug30", "tai30a", "chr25a", "bur26a", "tai50a"),
}
# The solvers for each library of instances, by the module that they need.
_PEER_SOLVERS: dict[str, dict[str, Callable[..., list[int] | np.ndarray]]] = {
    "tsplib": {
        "ortools": permutation_solvers.solve_with_ortools,
        "python_tsp": permutation_solvers.solve_with_python_tsp,
        "elkai": permutation_solvers.solve_with_elkai,
        "qqa": permutation_solvers.solve_with_qqa,
    },
    "qaplib": {"scipy": permutation_solvers.solve_with_scipy},
}
_COMPARISON_TIME_LIMIT = 5  # seconds
_MAX_QQA_CITIES = 100  # qqa's local search ignores the time limit, and takes minutes on larger instances

# (site count, cities at each site, standard deviation of their positions, form of the input)
_CLUSTER_CASES = [
    (50, 20, 0, "matrix"),
    (200, 5, 0, "matrix"),
    (70, 15, 0, "asymmetric matrix"),
    (50, 20, 1e-3, "coordinates"),
    (50, 20, 1e-3, "asymmetric matrix"),
    (100, 20, 4e-3, "matrix"),
]
_CLUSTER_TIME_LIMIT, _REFERENCE_TIME_LIMIT = 3, 8  # seconds

_LARGE_TSP_SCRIPT = """
import sys, jaxnet as jn
from benchmarks.problems.generators import make_random_tsp
result = jn.solve(make_random_tsp(int(sys.argv[1])), time_limit=float(sys.argv[2]))
print(result.value, result.seconds)
"""


def measure_tsplib_gaps(config: Config) -> Iterator[Row]:
    """Run the default search on TSPLIB, except for linhp318, whose fixed edge is not supported."""
    config.skip_if_quick()
    instances = [
        instance for instance in list_instances(config, "tsplib/optima.csv") if instance.metadata["name"] != "linhp318"
    ]
    for problem_type, min_cities, max_cities, time_limit in _TSPLIB_GROUPS:
        group = [
            instance
            for instance in instances
            if instance.metadata["type"] == problem_type and min_cities <= int(instance.metadata["n"]) <= max_cities
        ]
        yield _summarize_gaps(f"{problem_type}, {min_cities} to {max_cities} cities", group, time_limit)


def measure_cluster_gaps(config: Config) -> Iterator[Row]:
    """Solve generated TSPs with duplicates or tight clusters in 3 s. The gap is relative to an 8 s search.

    That search has another seed, and gets the coordinates of a symmetric matrix. For exact duplicates, the reference
    is the default search on one city from each site.
    """
    rng, time_scale = np.random.default_rng(17), 0.05 if config.is_quick else 1
    for site_count, cluster_size, deviation, form in [(8, 6, 0, "matrix")] if config.is_quick else _CLUSTER_CASES:
        sites = np.arange(site_count * cluster_size) % site_count
        points = rng.random((site_count, 2))[sites] + rng.normal(0, deviation, (len(sites), 2))
        problem = reference_problem = jn.TSP.from_coordinates(points)
        if form == "matrix":
            problem = jn.TSP(problem.distances)
        elif form == "asymmetric matrix":
            factors = rng.uniform(1, 1.2, (site_count, site_count))
            problem = reference_problem = jn.TSP(problem.distances * factors[np.ix_(sites, sites)])
        if deviation:
            reference = jn.solve(reference_problem, time_limit=time_scale * _REFERENCE_TIME_LIMIT, seed=1).value
        else:
            reference = jn.solve(jn.TSP(problem.distances[:site_count, :site_count]), seed=1).value
        value = jn.solve(problem, time_limit=time_scale * _CLUSTER_TIME_LIMIT).value
        row: Row = {"input": form, "sites": site_count, "cities per site": cluster_size, "deviation": deviation}
        yield row | {"gap %": round(100 * (value / reference - 1), 6)}


def measure_qaplib_gaps(config: Config) -> Iterator[Row]:
    """Run the default search on QAPLIB."""
    config.skip_if_quick()
    instances = list_instances(config, "qaplib/optima.csv")
    yield _summarize_gaps("up to 30", [instance for instance in instances if int(instance.metadata["n"]) <= 30], 5)
    yield _summarize_gaps("32 to 50", [instance for instance in instances if int(instance.metadata["n"]) > 30], 5)


def compare_with_other_solvers(config: Config) -> Iterator[Row]:
    """Compare the gaps in % after 5 s. LKH runs once, and qqa exceeds the limit. Only qqa and jaxnet use all cores."""
    config.skip_if_quick()
    for library, instance_names in _COMPARED_INSTANCES.items():
        for path, metadata in list_instances(config, f"{library}/optima.csv"):
            if metadata["name"] not in instance_names:
                continue
            problem, optimum = jn.load(path), int(metadata["optimum"])
            result = jn.solve(problem, time_limit=_COMPARISON_TIME_LIMIT)
            row: Row = {"instance": metadata["name"], "jaxnet": _compute_gap_percent(result.value, optimum)}
            for peer, solve_with_peer in _PEER_SOLVERS[library].items():
                if (peer == "qqa" and problem.n > _MAX_QQA_CITIES) or not is_installed(peer):
                    continue
                start_time = time.perf_counter()
                solution = solve_with_peer(problem, _COMPARISON_TIME_LIMIT)
                row[peer] = _compute_gap_percent(problem.evaluate(solution), optimum)
                if peer in ("elkai", "qqa"):
                    row[f"{peer} seconds"] = time.perf_counter() - start_time
            yield row


def measure_large_tsps(config: Config) -> Iterator[Row]:
    """Solve random cities in the unit square, in a new process. The excess is relative to the estimate 0.7124·√n."""
    config.skip_if_quick()
    for city_count, time_limit in ((20_000, 30), (200_000, 30)):
        length, seconds, peak_megabytes = profile_script(_LARGE_TSP_SCRIPT, city_count, time_limit)
        excess_percent = 100 * (length / 0.7124 / city_count**0.5 - 1)
        yield {"cities": city_count, "seconds": seconds, "excess %": excess_percent, "peak MB": peak_megabytes}


def _compute_gap_percent(value: float, optimum: int) -> float:
    """Return the relative optimality gap of `value` in percent. An `optimum` of 0 counts as 1 in the denominator."""
    return 100 * (value - optimum) / max(optimum, 1)


def _summarize_gaps(title: str, instances: Sequence[PublicInstance], time_limit: float) -> Row:
    """Solve `instances` with the default search, and return statistics of their gaps, with the three largest.

    Each optimum is passed as `target`, which stops a search that has reached it and has no other effect.
    """
    results = [
        jn.solve(jn.load(path), time_limit=time_limit, target=int(metadata["optimum"])) for path, metadata in instances
    ]
    gaps = {result.problem.name: _compute_gap_percent(result.value, result.settings["target"]) for result in results}
    worst_names = sorted(gaps, key=lambda name: gaps[name])[:-4:-1]
    return {
        "instances": title,
        "count": len(gaps),
        "time limit": time_limit,
        "mean gap %": statistics.mean(gaps.values()),
        "optimal": sum(gap <= 0 for gap in gaps.values()),
        "median seconds": statistics.median(result.seconds for result in results),
        "worst %": ", ".join(f"{name} {gaps[name]:.2f}" for name in worst_names if gaps[name] > 0),
    }
