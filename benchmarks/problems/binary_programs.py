"""Generated binary programs, as the keyword arguments of `jn.BinaryProgram`, and generated formulas and graphs."""

import itertools

import numpy as np
from scipy import sparse

from jaxnet.problems.binary.model import build_incidence_matrix

type Program = dict[str, np.ndarray | sparse.csr_array | bool]


def generate_knapsack(item_count: int, constraint_count: int, seed: int, correlated: bool = True) -> Program:
    """Return a multidimensional knapsack. If `correlated`, a profit is the item's mean weight plus up to 500."""
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 1001, (constraint_count, item_count))
    profits = rng.integers(1, 501, item_count) + correlated * weights.mean(0).round()
    capacities = np.floor(rng.choice([0.25, 0.5, 0.75]) * weights.sum(1))
    return {"c": profits, "A_ub": weights, "b_ub": capacities, "maximize": True}


def generate_quadratic_knapsack(item_count: int, seed: int) -> Program:
    """Return a knapsack in which a quarter of the pairs of items have an additional profit."""
    rng = np.random.default_rng(seed)
    profits = np.triu(rng.integers(1, 101, (item_count,) * 2) * (rng.random((item_count,) * 2) < 0.25), 1)
    weights = rng.integers(1, 51, (1, item_count))
    linear = rng.integers(1, 101, item_count)
    return {"c": linear, "Q": profits, "A_ub": weights, "b_ub": weights.sum(1) // 3, "maximize": True}


def generate_assignment(size: int, seed: int) -> Program:
    """Return a linear assignment problem with costs from 1 to 1000."""
    grid = np.arange(size**2).reshape(size, size)
    costs = np.random.default_rng(seed).integers(1, 1001, size**2)
    return {"c": costs, "A_eq": build_incidence_matrix(np.vstack([grid, grid.T]), size**2), "b_eq": np.ones(2 * size)}


def generate_weighted_choice(group_count: int, size: int, row_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return the arguments of a program that chooses one bit of each group, with given totals of several weights."""
    rng, n = np.random.default_rng(seed), group_count * size
    A = np.vstack([rng.integers(1, 10, (row_count, n)), np.kron(np.eye(group_count), np.ones(size))])
    feasible = np.eye(size)[rng.integers(size, size=group_count)].ravel()
    return {"c": rng.integers(1, 100, n), "A_eq": A, "b_eq": A @ feasible}


def generate_generalized_assignment(agent_count: int, job_count: int, seed: int) -> Program:
    """Return an assignment of jobs to agents whose capacities are 80% of the mean load."""
    rng, grid = np.random.default_rng(seed), np.arange(agent_count * job_count).reshape(agent_count, job_count)
    loads = rng.integers(5, 26, grid.shape)
    return {
        "c": rng.integers(10, 51, grid.size),
        "A_ub": build_incidence_matrix(grid, grid.size) * loads.ravel(),
        "b_ub": np.floor(0.8 * loads.sum(1) / agent_count),
        "A_eq": build_incidence_matrix(grid.T, grid.size),
        "b_eq": np.ones(job_count),
    }


def generate_set_cover(element_count: int, set_count: int, seed: int) -> Program:
    """Return a weighted set cover problem in which each element is in 2% of the sets."""
    rng = np.random.default_rng(seed)
    rows = [rng.choice(set_count, set_count // 50, replace=False) for _ in range(element_count)]
    cover = build_incidence_matrix(np.array(rows), set_count)
    return {"c": rng.integers(1, 101, set_count), "A_ub": -cover, "b_ub": -np.ones(element_count)}


def generate_facility_location(facility_count: int, client_count: int, seed: int) -> Program:
    """Return an uncapacitated facility location problem with one big-M constraint for each facility."""
    rng, grid = np.random.default_rng(seed), np.arange(facility_count * client_count).reshape(facility_count, -1)
    blocks = [build_incidence_matrix(grid, grid.size), -client_count * sparse.eye_array(facility_count)]
    return {
        "c": np.append(rng.integers(1, 101, grid.size), rng.integers(100, 301, facility_count)),
        "A_ub": sparse.hstack(blocks, format="csr"),
        "b_ub": np.zeros(facility_count),
        "A_eq": build_incidence_matrix(grid.T, grid.size + facility_count),
        "b_eq": np.ones(client_count),
    }


def generate_bisection(vertex_count: int, seed: int) -> Program:
    """Return the minimum bisection of a random graph of mean degree 8."""
    adjacency = generate_graph(vertex_count, 8, seed)
    balance = {"A_eq": np.ones((1, vertex_count)), "b_eq": np.array([vertex_count // 2])}
    return {"c": adjacency.sum(1), "Q": -adjacency, **balance}


def build_queens(size: int) -> Program:
    """Return the problem of placing `size` queens that do not attack each other."""
    grid = np.arange(size**2).reshape(size, size)
    diagonals = [board.diagonal(k) for board in (grid, grid[::-1]) for k in range(2 - size, size - 1)]
    return {
        "c": np.zeros(grid.size),
        "A_ub": sparse.vstack([build_incidence_matrix(diagonal[None], grid.size) for diagonal in diagonals]),
        "b_ub": np.ones(len(diagonals)),
        "A_eq": build_incidence_matrix(np.vstack([grid, grid.T]), grid.size),
        "b_eq": np.ones(2 * size),
    }


def build_sudoku(clues: np.ndarray) -> Program:
    """Return the Sudoku with the 81 `clues`, in which 0 is an empty cell. Each clue is an equality."""
    cube = np.arange(729).reshape(9, 9, 9)
    boxes = cube.reshape(3, 3, 3, 3, 9).transpose(0, 2, 4, 1, 3)
    groups = [np.moveaxis(cube, axis, -1) for axis in range(3)] + [boxes]
    cells = np.flatnonzero(clues)
    blocks = [group.reshape(81, 9) for group in groups] + [(9 * cells + clues[cells] - 1)[:, None]]
    A = sparse.vstack([build_incidence_matrix(block, 729) for block in blocks])
    return {"c": np.zeros(729), "A_eq": A, "b_eq": np.ones(A.shape[0])}


def generate_clauses(variable_count: int, ratio: float, seed: int) -> list[list[int]]:
    """Return a uniform random 3-SAT formula with `ratio` clauses for each variable. It may be unsatisfiable."""
    rng, clause_count = np.random.default_rng(seed), round(ratio * variable_count)
    variables = np.array([rng.choice(variable_count, 3, replace=False) for _ in range(clause_count)]) + 1
    return (variables * rng.choice([-1, 1], variables.shape)).tolist()


def generate_graph(vertex_count: int, mean_degree: float, seed: int, color_count: int = 0) -> sparse.csr_array:
    """Return the adjacency matrix of a random graph. With a `color_count`, the graph has a planted coloring."""
    rng = np.random.default_rng(seed)
    colors = rng.permutation(vertex_count) % (color_count or vertex_count)
    pairs = np.array([(u, v) for u, v in itertools.combinations(range(vertex_count), 2) if colors[u] != colors[v]])
    edges = rng.choice(pairs, round(mean_degree * vertex_count / 2), replace=False)
    upper = sparse.csr_array((np.ones(len(edges)), edges.T), (vertex_count, vertex_count))
    return upper + upper.T
