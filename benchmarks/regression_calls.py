"""The warm CPU calls that `benchmarks.regression` compares. Each takes a fraction of a second on two cores."""

from benchmarks import workloads
from benchmarks.workloads import define_workload

# (network, city count, restarts)
_TOUR_CASES = [
    ("slf_tsp", 10, 1),
    ("slf_tsp", 10, 1024),
    ("slf_tsp", 30, 128),
    ("slf_tsp", 100, 16),
    ("chen_aihara_tsp", 30, 128),
    ("hopfield_tank_tsp", 10, 512),
    ("improved_hopfield_tsp", 10, 64),
    ("potts", 30, 256),
    ("moves", 200, 16),
]

CALLS = {
    f"{network}, {city_count} cities, {restarts} restarts": define_workload(
        workloads.make_tour_call, city_count=city_count, network=network, restarts=restarts
    )
    for network, city_count, restarts in _TOUR_CASES
} | {
    "spins, sparse": define_workload(workloads.make_sparse_cut_call, vertex_count=800, restarts=128, steps=1000),
    "spins, dense": define_workload(
        workloads.make_dense_cut_call, vertex_count=500, network="simulated_bifurcation", restarts=64, steps=300
    ),
    "function": define_workload(workloads.make_function_call, dimension=10, restarts=4096),
    "convex batch": define_workload(workloads.make_mvdr_call, count=64, dimension=16),
    "convex batch, MVDR 64": define_workload(workloads.make_mvdr_call, count=64, dimension=64),
    "convex batch, basis pursuit": define_workload(workloads.make_basis_pursuit_call, count=256, dimension=128),
    "simulate": define_workload(workloads.make_simulate_call, restarts=256, steps=10_000, record_every=10),
    "lyapunov": define_workload(workloads.make_lyapunov_call, restarts=1, steps=100_000),
    "bifurcation": define_workload(workloads.make_bifurcation_call, count=2000),
    "basins": define_workload(workloads.make_basins_call, count=30),
    "recall": define_workload(workloads.make_recall_call, count=1000),
    "study": define_workload(workloads.make_study_call, city_count=10, restarts=500, grid={"D": [1, 2, 3]}),
    "tune": define_workload(workloads.make_tune_call, city_count=10, updates=3),
}
