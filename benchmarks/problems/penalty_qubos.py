"""QUBOs with penalty terms, as users write them. Each comes with the problem that it encodes, for a reference value."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

import jaxnet as jn
from benchmarks.problems import binary_programs as programs
from jaxnet.core.problem import Problem


class PenaltyInstance(NamedTuple):
    """A QUBO, and a `source` whose values it has at the feasible points, negated if `source` is maximized."""

    qubo: jn.QUBO
    source: Problem


def add_penalties(program: jn.BinaryProgram, weight: float, slack: str = "binary") -> PenaltyInstance:
    """Add weight·(aᵀx + y − b)² for each row. An inequality's slack y is in "binary", "unary" or "one-hot" form."""
    blocks = []
    for capacity in (program.b_ub - program.A_ub.minimum(0).sum(1)).astype(int).tolist():
        powers = 2 ** np.arange(capacity.bit_length() - 1)
        forms = {"binary": np.append(powers, capacity - powers.sum()), "unary": np.ones(capacity)}
        blocks.append(np.atleast_2d(forms.get(slack, np.arange(capacity + 1))))
    S = _stack_diagonally(blocks) if blocks else sparse.csr_array((0, 0))
    size = program.n + S.shape[1]
    A = sparse.vstack([sparse.hstack([program.A_ub, S]), _resize(program.A_eq, len(program.b_eq), size)])
    b = np.append(program.b_ub, program.b_eq)
    if slack == "one-hot":
        groups = _stack_diagonally([np.ones_like(block) for block in blocks])
        A = sparse.vstack([A, sparse.hstack([sparse.csr_array((len(blocks), program.n)), groups])])
        b = np.append(b, np.ones(len(blocks)))
    objective = _resize(program.sign * (program.Q + sparse.diags_array(program.c)), size, size)
    Q = objective + weight * (A.T @ A - sparse.diags_array(2 * b @ A))
    return PenaltyInstance(jn.QUBO(Q.toarray() if Q.nnz > size**2 / 10 else Q, offset=weight * b @ b), program)


def _stack_diagonally(blocks: list[np.ndarray]) -> sparse.csr_array:
    return sparse.block_diag([sparse.coo_array(block) for block in blocks], "csr", float)


def _resize(matrix: sparse.csr_array, row_count: int, column_count: int) -> sparse.csr_array:
    resized = sparse.csr_array(matrix, copy=True)
    resized.resize(row_count, column_count)
    return resized


def shuffle_variables(instance: PenaltyInstance, seed: int) -> PenaltyInstance:
    order = np.random.default_rng(seed).permutation(instance.qubo.n)
    return instance._replace(qubo=jn.QUBO(instance.qubo.Q[order][:, order], offset=instance.qubo.offset))


def build_cardinality(c: np.ndarray, Q: np.ndarray | None, count: int, weight: float) -> PenaltyInstance:
    return add_penalties(jn.BinaryProgram(c, Q, A_eq=np.ones(len(c)), b_eq=count), weight)


def generate_selection(n: int, count: int, seed: int) -> PenaltyInstance:
    return build_cardinality(np.random.default_rng(seed).random(n), None, count, 10)


def generate_portfolio(n: int, count: int, seed: int) -> PenaltyInstance:
    rng = np.random.default_rng(seed)
    loadings = rng.normal(0.3, 0.5, (n, 5))
    covariance = 0.1 * (loadings @ loadings.T + np.diag(rng.random(n)))
    return build_cardinality(-rng.random(n), covariance, count, 50)


def generate_densest_subgraph(n: int, count: int, seed: int) -> PenaltyInstance:
    edges = np.triu(np.random.default_rng(seed).random((n, n)) < 0.2, 1)
    return build_cardinality(np.zeros(n), -1.0 * edges, count, count)


def generate_bisection(n: int, seed: int) -> PenaltyInstance:
    edges = np.triu(np.random.default_rng(seed).random((n, n)) < 8 / n, 1)
    return build_cardinality((edges + edges.T).sum(1), -2.0 * edges, n // 2, 8)


def generate_one_hot_groups(group_count: int, size: int, seed: int) -> PenaltyInstance:
    rng, n = np.random.default_rng(seed), group_count * size
    groups = np.kron(np.eye(group_count), np.ones(size))
    return add_penalties(jn.BinaryProgram(rng.normal(size=n), rng.normal(size=(n, n)), A_eq=groups, b_eq=1), 200)


def build_permutation(c: np.ndarray, Q: sparse.sparray | None, weight: float) -> PenaltyInstance:
    identity, ones = sparse.eye_array(len(c)), np.ones((1, len(c)))
    rows = sparse.vstack([sparse.kron(identity, ones), sparse.kron(ones, identity)])
    return add_penalties(jn.BinaryProgram(c.ravel(), Q, A_eq=rows, b_eq=1), weight)


def generate_assignment(size: int, seed: int) -> PenaltyInstance:
    return build_permutation(np.random.default_rng(seed).integers(1, 100, (size, size)), None, 1000)


def generate_tsp(city_count: int, seed: int) -> PenaltyInstance:
    points = np.random.default_rng(seed).random((city_count, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    Q = sparse.kron(sparse.coo_array(np.roll(np.eye(city_count), 1, 1)), distances)
    return build_permutation(0 * distances, Q, 2 * distances.max())._replace(source=jn.TSP(distances))


def generate_qap(size: int, seed: int) -> PenaltyInstance:
    flow, distance = np.random.default_rng(seed).integers(0, 10, (2, size, size)) * (1 - np.eye(size))
    instance = build_permutation(0 * flow, sparse.kron(sparse.coo_array(flow), distance), 100 * size)
    return instance._replace(source=jn.QAP(flow, distance))


def generate_coloring(vertex_count: int, degree: float, color_count: int, seed: int) -> PenaltyInstance:
    """Return the QUBO of a planted coloring. Its value is 1 more than the number of conflicts, so that gaps exist."""
    adjacency = sparse.triu(programs.generate_graph(vertex_count, degree, seed, color_count))
    groups = sparse.kron(sparse.eye_array(vertex_count), np.ones((1, color_count)))
    Q, c = sparse.kron(adjacency, np.eye(color_count)), np.zeros(vertex_count * color_count)
    c[:color_count] = 1
    return add_penalties(jn.BinaryProgram(c, Q, A_eq=groups, b_eq=1), 4)


def generate_set_partitioning(element_count: int, set_count: int, seed: int) -> PenaltyInstance:
    """Return a problem whose sets have 2 to 6 elements. Half of them come from random partitions."""
    rng, sets = np.random.default_rng(seed), []
    while len(sets) < set_count // 2:
        ends = np.cumsum(rng.integers(2, 6, element_count))
        sets += np.split(rng.permutation(element_count), ends[ends < element_count - 1])
    sets += [rng.choice(element_count, rng.integers(2, 7), replace=False) for _ in range(set_count - len(sets))]
    A = np.array([np.isin(np.arange(element_count), members) for members in sets], float).T
    return add_penalties(jn.BinaryProgram(A.sum(0) * rng.integers(5, 20, len(sets)), A_eq=A, b_eq=1), 500)


def generate_knapsack(
    item_count: int, constraint_count: int, max_weight: int, seed: int, slack: str = "binary", weight: float = 100
) -> PenaltyInstance:
    rng = np.random.default_rng(seed)
    weights, profits = rng.integers(1, max_weight, (constraint_count, item_count)), rng.integers(1, 100, item_count)
    return add_penalties(
        jn.BinaryProgram(profits, A_ub=weights, b_ub=weights.sum(1) // 2, maximize=True), weight, slack
    )


def generate_overlapping_counts(n: int, row_count: int, seed: int) -> PenaltyInstance:
    rng = np.random.default_rng(seed)
    A = 1.0 * (rng.random((row_count, n)) < 0.4)
    return add_penalties(jn.BinaryProgram(rng.random(n), A_eq=A, b_eq=A @ (rng.random(n) < 0.15)), 10)


def generate_facility_location(facility_count: int, client_count: int, seed: int) -> PenaltyInstance:
    """Return a problem with one row x ≤ y, and thus one slack bit, for each client and facility."""
    rng, pair_count = np.random.default_rng(seed), facility_count * client_count
    A_ub = np.hstack([np.eye(pair_count), -np.tile(np.eye(facility_count), (client_count, 1))])
    A_eq = np.pad(np.kron(np.eye(client_count), np.ones(facility_count)), ((0, 0), (0, facility_count)))
    costs = np.append(rng.integers(1, 50, pair_count), rng.integers(30, 80, facility_count))
    return add_penalties(jn.BinaryProgram(costs, A_ub=A_ub, b_ub=0, A_eq=A_eq, b_eq=1), 300)


def generate_shortest_path(side: int, seed: int) -> PenaltyInstance:
    """Return the problem of a path between opposite corners of a square grid, with a bit for each directed edge."""
    path, vertices = np.eye(side, k=1) + np.eye(side, k=-1), np.eye(side**2)
    tails, heads = np.nonzero(np.kron(path, np.eye(side)) + np.kron(np.eye(side), path))
    A, costs = (vertices[tails] - vertices[heads]).T, np.random.default_rng(seed).integers(1, 50, len(tails))
    return add_penalties(jn.BinaryProgram(costs, A_eq=A, b_eq=vertices[0] - vertices[-1]), 500)
