"""The detection of penalty terms and the recovery of constraints, which run on the host."""

import itertools
import math

import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from benchmarks.peers.highs import run_highs
from benchmarks.problems import binary_programs as programs
from benchmarks.problems import penalty_qubos as qubos
from jaxnet.solving.penalties import clique_rows, cliques, model
from jaxnet.solving.penalties.detection import has_penalties
from jaxnet.solving.penalties.low_rank_factors import fit_low_rank
from jaxnet.solving.penalties.model import PenaltyModel, PenaltyRow
from jaxnet.solving.penalties.reformulation import reformulate

RNG = np.random.default_rng(0)
COSTS, SIZES = RNG.integers(1, 50, 9), RNG.integers(2, 30, 9)
COUPLINGS, GROUPS = RNG.normal(size=(9, 9)), np.kron(np.eye(3), np.ones(3))
DIGITS = np.kron(np.eye(3), [1, 2, 4])


def add_penalties(weight=1000, slack="binary", c=COSTS, **arguments):
    return qubos.add_penalties(jn.BinaryProgram(c, **arguments), weight, slack)


INSTANCES = {
    "cardinality": qubos.generate_selection(10, 3, 0),
    "portfolio": qubos.generate_portfolio(10, 4, 0),
    "at most k": add_penalties(A_ub=np.ones(9), b_ub=4, maximize=True),
    "at least k": add_penalties(A_ub=-np.ones(9), b_ub=-3),
    "one-hot": add_penalties(Q=COUPLINGS, A_eq=GROUPS, b_eq=1),
    "binary slack": qubos.generate_knapsack(9, 1, 1000, 0, weight=100.1),
    "two knapsacks": qubos.generate_knapsack(9, 2, 100, 0),
    "unary slack": qubos.generate_knapsack(9, 2, 5, 0, "unary"),
    "one-hot slack": qubos.generate_knapsack(9, 1, 20, 0, "one-hot"),
    "quadratic knapsack": add_penalties(Q=COUPLINGS, A_ub=SIZES, b_ub=60, maximize=True),
    "multiple-choice knapsack": add_penalties(A_ub=SIZES, b_ub=65, A_eq=GROUPS, b_eq=1, maximize=True),
    "budget": add_penalties(Q=COUPLINGS, A_eq=SIZES, b_eq=SIZES[:4].sum()),
    "budget and cardinality": add_penalties(Q=COUPLINGS, A_eq=[SIZES, np.ones(9)], b_eq=[SIZES[:4].sum(), 4]),
    "integer portfolio": add_penalties(Q=DIGITS.T @ (np.eye(3) + 0.3) @ DIGITS, A_eq=DIGITS.sum(0), b_eq=9),
}
FORMS = {
    "symmetric": lambda qubo: qubo,
    "sparse triangular": lambda q: jn.QUBO(sparse.csr_array(np.triu(q.Q) + np.tril(q.Q, -1).T), offset=q.offset),
    "maximized Ising": lambda qubo: jn.QUBO(-qubo.Q, maximize=True, offset=-qubo.offset).to_ising(),
}


def enumerate_bits(n):
    return np.arange(2**n)[:, None] >> np.arange(n) & 1


def compute_costs(problem, bits):
    return problem.compute_costs(np.where(bits > 0, 1, problem.off_value))


def find_local_minima(problem):
    """Return the best states of a short tabu search from 8 random states, with the best first."""
    qubo, rows = problem.to_qubo(), np.arange(8)
    Q = problem.sign * sparse.csr_array(qubo.Q).toarray()
    bits = np.random.default_rng(0).integers(2, size=(8, qubo.n))
    states, expiry = [], np.zeros(bits.shape)
    for step in range(4 * qubo.n):
        changes = (1 - 2 * bits) * (bits @ (Q + Q.T)) + np.diag(Q)
        flipped = np.where(expiry <= step, changes, np.inf).argmin(1)
        bits[rows, flipped] ^= 1
        expiry[rows, flipped] = step + 3 + step % 3
        states.append(bits.copy())
    costs = compute_costs(problem, np.array(states))
    return np.array(states)[costs.argmin(0), rows][np.argsort(costs.min(0))]


def recover(problem, max_product_count=math.inf):
    assert has_penalties(problem)
    return reformulate(problem, find_local_minima(problem), lambda: math.inf, max_product_count)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", INSTANCES)
def test_recovered_program_has_the_feasible_points_and_costs_of_its_source(name, form):
    qubo, source = qubos.shuffle_variables(INSTANCES[name], 1)
    reformulation = recover(problem := FORMS[form](qubo))
    assert reformulation.problem.n == source.n
    points = enumerate_bits(source.n)
    expected, recovered = source.compute_costs(points), reformulation.problem.compute_costs(points)
    is_feasible = ~np.isnan(recovered)
    actual = compute_costs(problem, reformulation.restore_bits(points[is_feasible]))
    assert np.sort(actual) == pytest.approx(np.sort(expected[~np.isnan(expected)]), abs=1e-4)
    assert np.ptp(actual - recovered[is_feasible]) < 1e-4


@pytest.mark.parametrize("name", ["two knapsacks", "budget and cardinality", "portfolio", "one-hot slack"])
def test_sparse_couplings_give_the_same_program_as_dense_ones(name, monkeypatch):
    qubo = INSTANCES[name].qubo
    expected = recover(qubo).problem.model
    monkeypatch.setattr(model, "MAX_SPARSE_DENSITY", 1)
    assert sparse.issparse(PenaltyModel.from_problem(qubo).W)
    actual = recover(qubo).problem.model
    assert np.array_equal(actual.A.toarray(), expected.A.toarray()) and np.array_equal(actual.b, expected.b)
    assert actual.c == pytest.approx(expected.c, abs=1e-6)
    assert actual.W.toarray() == pytest.approx(expected.W.toarray(), abs=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_products", [False, True])
@pytest.mark.parametrize("scale", [1, 1 / 7], ids=["integer", "fractional"])
def test_overlapping_equalities_keep_their_feasible_points_and_costs(scale, has_products, form):
    rng, points = np.random.default_rng(0), enumerate_bits(15)
    A, Q = scale * rng.integers(1, 6, (2, 15)), rng.normal(size=(15, 15)) if has_products else None
    qubo, source = add_penalties(1e5, c=rng.normal(size=15), Q=Q, A_eq=A, b_eq=A[:, :6].sum(1))
    expected, recovered = source.evaluate(points), recover(FORMS[form](qubo)).problem.evaluate(points)
    assert np.array_equal(np.isnan(recovered), np.isnan(expected))
    errors = (recovered - expected)[~np.isnan(expected)]
    assert len(errors) > 50 and np.ptp(errors) < 1e-3


def build_exact_loads(seed):
    """Return an assignment of 30 jobs in which each of 4 agents has a given load."""
    arguments = programs.generate_weighted_choice(30, 4, 1, seed)
    weights, groups = arguments["A_eq"][0], arguments["A_eq"][1:]
    A = np.vstack([np.tile(np.eye(4), 30) * weights, groups])
    return add_penalties(500, c=arguments["c"], A_eq=A, b_eq=A @ np.tile(np.eye(4).ravel(), 8)[:120])


def build_weighted_choice(group_scale):
    arguments = programs.generate_weighted_choice(30, 4, 2, 0)
    scales = np.append([1, 1], np.full(30, group_scale))
    return add_penalties(
        500, c=arguments["c"], A_eq=scales[:, None] * arguments["A_eq"], b_eq=scales * arguments["b_eq"]
    )


@pytest.mark.parametrize(
    "instance",
    [
        pytest.param(qubos.generate_overlapping_counts(100, 4, 0), id="overlapping counts"),
        *(pytest.param(build_weighted_choice(scale), id=f"groups of weight {scale}") for scale in (1, 10, 30)),
        pytest.param(build_exact_loads(0), id="exact loads"),
        pytest.param(qubos.generate_facility_location(4, 8, 0), id="single slack bits"),
        pytest.param(qubos.generate_shortest_path(5, 0), id="flow"),
    ],
)
def test_recovered_linear_program_has_the_optimum_of_its_source(instance):
    qubo, source = qubos.shuffle_variables(instance, 0)
    reformulation = recover(qubo)
    assert not reformulation.problem.Q.nnz
    assert reformulation.constraint_count == len(source.b_ub) + len(source.b_eq)
    actual = qubo.evaluate(reformulation.restore_bits(run_highs(reformulation.problem)[0][None]))
    assert actual == pytest.approx(source.evaluate(run_highs(source)[0]))


def test_recovery_accepts_random_penalties():
    """Warnings are errors, so this also detects a division by zero."""
    recovered_count = 0
    for rng in map(np.random.default_rng, range(150)):
        n, m = rng.choice([6, 10, 20]), rng.integers(1, 6)
        coefficients = [1, rng.choice([-1, 1], (m, n)), rng.integers(1, 9, (m, n)), rng.normal(size=(m, n))]
        A = (rng.random((m, n)) < rng.choice([3 / n, 0.4, 1])) * coefficients[rng.integers(4)]
        rows = {"A_eq": A, "b_eq": A @ (rng.random(n) < 0.4)}
        qubo = add_penalties(rng.choice([0.5, 1000]), c=rng.integers(9, size=n), **rows).qubo
        recovered_count += reformulate(qubo, find_local_minima(qubo), lambda: math.inf) is not None
    assert recovered_count > 75


def test_single_slack_bits_are_recovered_from_sparse_couplings():
    qubo, source = qubos.generate_facility_location(6, 12, 0)
    assert sparse.issparse(PenaltyModel.from_problem(qubo).W)
    assert recover(qubo).problem.n == source.n


def test_flow_bounds_are_recovered_from_infeasible_samples():
    qubo, source = qubos.generate_shortest_path(4, 0)
    program = reformulate(qubo, np.zeros((4, qubo.n), int), lambda: math.inf).problem
    assert qubo.evaluate(run_highs(program)[0]) == source.evaluate(run_highs(source)[0])


def test_factorization_gives_up_at_once_on_couplings_of_high_rank():
    W, polls = PenaltyModel.from_problem(qubos.generate_assignment(40, 0).qubo).W, []
    assert fit_low_rank(W, lambda: bool(polls.append(None))) is None
    assert len(polls) < 10


@pytest.mark.parametrize("seed", range(8))
def test_factorization_finds_the_exact_rank(seed):
    qubo = qubos.shuffle_variables(qubos.generate_overlapping_counts(300, 10, seed), seed).qubo
    assert fit_low_rank(PenaltyModel.from_problem(qubo).W, lambda: False).V.shape[1] == 10


def test_items_with_equal_costs_do_not_replace_fewer_slack_bits():
    sizes = np.array([1, 1, 1, 2, 2, 3, 3, 9, 11])
    qubo, source = add_penalties(c=np.append(5 * sizes[:7], [31, 67]), A_ub=sizes, b_ub=14, maximize=True)
    program = recover(qubo).problem
    assert program.A_ub.toarray().tolist() == [sizes.tolist()] and program.c == pytest.approx(-source.c)


def test_objective_of_low_rank_is_not_a_constraint():
    qubo, source = qubos.generate_portfolio(60, 10, 0)
    program = recover(qubo).problem
    assert np.array_equal(program.A_eq.toarray(), source.A_eq.toarray()) and not len(program.b_ub)


def test_objective_with_too_many_products_is_linearized_at_the_best_sample():
    qubo, source = INSTANCES["quadratic knapsack"]
    program, best = recover(qubo, source.model.W.nnz / 2 - 1).problem, find_local_minima(qubo)[0, : source.n]
    assert not program.Q.nnz and program.c == pytest.approx(source.model.c + source.model.W @ best, abs=1e-6)
    assert recover(qubo, source.model.W.nnz / 2).problem.Q.nnz


def test_count_is_recovered_without_time_to_search_for_cliques():
    qubo, source = qubos.generate_bisection(60, 0)
    program = reformulate(qubo, find_local_minima(qubo), lambda: 1e-9).problem
    assert program.b_eq.tolist() == [30] and (program.model.W != source.model.W).nnz == 0


def test_program_has_the_infeasible_optimum_of_a_weak_penalty():
    qubo, source = qubos.generate_knapsack(7, 1, 20, 3, weight=0.5)
    reformulation, optimum = recover(qubo), qubo.evaluate(enumerate_bits(qubo.n)).min()
    assert optimum < np.nanmin(source.compute_costs(enumerate_bits(source.n)))
    points = enumerate_bits(reformulation.problem.n)
    best = points[[np.nanargmin(reformulation.problem.evaluate(points))]]
    assert qubo.evaluate(reformulation.restore_bits(best)) == pytest.approx(optimum)


def build_fixed_start_tsp(distances):
    size, costs = len(distances) - 1, np.zeros_like(distances[1:, 1:])
    costs[0], costs[-1] = distances[0, 1:], distances[1:, 0]
    instance = qubos.build_permutation(costs, sparse.kron(sparse.eye_array(size, k=1), distances[1:, 1:]), 2)
    return instance._replace(source=jn.TSP(distances))


@pytest.mark.parametrize(
    "instance",
    [qubos.generate_tsp(5, 0), build_fixed_start_tsp(RNG.random((6, 6))), qubos.generate_qap(5, 0)],
    ids=["TSP", "asymmetric TSP with a fixed start", "asymmetric QAP"],
)
def test_permutation_problems_are_recognized(instance):
    qubo, source = qubos.shuffle_variables(instance, 2)
    reformulation, orders = recover(qubo), np.array(list(itertools.permutations(range(source.n))))
    assert type(reformulation.problem) is type(source)
    actual = qubo.evaluate(reformulation.restore_bits(orders))
    assert np.sort(actual) == pytest.approx(np.sort(source.evaluate(orders)))
    assert np.ptp(actual - reformulation.problem.evaluate(orders)) < 1e-9


def test_linear_assignment_is_solved_exactly():
    qubo, source = qubos.shuffle_variables(qubos.generate_assignment(6, 0), 0)
    reformulation, orders = recover(qubo), np.array(list(itertools.permutations(range(6))))
    expected = source.c.reshape(6, 6)[np.arange(6), orders].sum(1).min()
    assert qubo.evaluate(reformulation.restore_bits(reformulation.optimum)) == expected


def test_rows_of_a_set_partitioning_are_recovered_from_their_overlaps():
    qubo, source = qubos.generate_set_partitioning(30, 150, 0)
    program = recover(qubo).problem
    assert sorted(program.A_eq.toarray().tolist()) == sorted(source.A_eq.toarray().tolist()) and not program.Q.nnz


def test_conflict_edges_of_a_coloring_become_inequalities():
    program = recover(qubos.generate_coloring(12, 4, 3, 0).qubo).problem
    assert len(program.b_eq) == 12 and len(program.b_ub) > 0 and (program.A_eq.sum(1) == 3).all()


@pytest.mark.parametrize("n", [50, 200, 201, 1000])
def test_detection_does_not_depend_on_the_size(n):
    rng = np.random.default_rng(n)
    graph, glass = programs.generate_graph(min(n, 200), 10, n), rng.normal(size=(n, n))
    assert has_penalties(jn.QUBO(glass + 100 * (1 - 20 * np.eye(n))))
    assert has_penalties(jn.Ising(5 - graph.toarray()))
    pairs = np.kron(np.eye(n // 2), [[-1, 2], [0, -1]])
    assert has_penalties(jn.QUBO(glass[: len(pairs), : len(pairs)] + 1000 * pairs))
    others = [
        jn.QUBO(glass),
        jn.Ising(np.sign(glass)),
        jn.MaxCut(graph),
        jn.MaxCut(graph).to_qubo(),
        jn.QUBO(np.eye(n)),
    ]
    assert not any(map(has_penalties, [*others, jn.MaxCut(np.triu(abs(glass))), jn.Ising(sparse.csr_array((n, n)))]))


def test_detection_ignores_a_small_mean_of_dense_couplings_under_weak_fields():
    rng = np.random.default_rng(0)
    couplings, fields = np.triu(rng.normal(size=(300, 300)), 1), rng.normal(size=300)
    assert not has_penalties(jn.Ising(couplings + 0.5, fields))
    assert has_penalties(jn.Ising(couplings + 50, fields))
    assert has_penalties(jn.Ising(couplings + 0.5, fields + 280))


def test_program_is_marked_if_no_sample_is_feasible():
    qubo = INSTANCES["one-hot"].qubo
    samples = find_local_minima(qubo)
    assert not reformulate(qubo, samples, lambda: math.inf).may_be_infeasible
    samples[np.arange(9) // 3 == np.arange(len(samples))[:, None] % 3] = 0
    reformulation = reformulate(qubo, samples, lambda: math.inf)
    assert len(reformulation.problem.b_eq) == 3 and reformulation.may_be_infeasible


def test_recovery_accepts_a_penalty_on_slack_bits_alone():
    sizes = np.array([1, 2, 4, 8, 16])
    qubo = jn.QUBO(np.outer(sizes, sizes) + 2 * np.diag(sizes))  # (sizes·x + 1)² − 1
    assert not recover(qubo).restore_bits(np.ones((1, 1), np.int8)).any()


def test_search_for_cliques_reads_a_limited_number_of_couplings(monkeypatch):
    monkeypatch.setattr(cliques, "_BASE_READ_COUNT", 0)
    upper = np.triu(np.random.default_rng(0).random((200, 200)) < 0.5, 1)
    found = list(cliques.find_cliques(sparse.csr_array(1.0 * (upper | upper.T)), 0.5, lambda: False))
    assert 0 < sum(math.comb(len(indices), 2) for indices, _ in found) < upper.sum() / 2


def test_uniform_coupling_is_zero_after_its_penalty_was_subtracted():
    original = PenaltyModel.from_problem(jn.QUBO(np.ones((4, 4))))
    reduced = original.subtract_penalties([PenaltyRow(np.arange(4), np.ones(4), 2, 2, 1)])
    assert clique_rows._get_uniform_coupling(reduced, np.arange(4)) == 0


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_recovery_does_not_depend_on_the_scale(scale):
    program = recover(jn.QUBO(scale * INSTANCES["budget"].qubo.Q)).problem
    assert program.A_eq.toarray().tolist() == [SIZES.tolist()]


def test_recovery_returns_none_once_it_is_stopped():
    qubo = INSTANCES["binary slack"].qubo
    assert reformulate(qubo, find_local_minima(qubo), lambda: 0) is None
