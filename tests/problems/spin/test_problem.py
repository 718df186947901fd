import itertools
import json

import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet import cli
from jaxnet.core.arrays import cast_floats
from tests.helpers import assert_close, enumerate_spins


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("storage", [np.array, sparse.coo_matrix])
@pytest.mark.parametrize("maximize", [False, True])
def test_values_and_conversions_are_exact(storage, maximize):
    rng, s = np.random.default_rng(0), enumerate_spins(4)
    x, (M, h) = (s + 1) // 2, (rng.normal(size=shape) for shape in ((4, 4), 4))
    cases = [
        (jn.Ising(storage(M), h, maximize=maximize, offset=2), np.einsum("ri,ij,rj->r", s, M, s) + s @ h + 2),
        (jn.QUBO(storage(M), maximize), np.einsum("ri,ij,rj->r", x, M, x)),
        (jn.MaxCut(storage(np.tril(M))), ((s[:, :, None] != s[:, None]) * np.tril(M)).sum((1, 2))),
    ]
    for problem, expected in cases:
        solutions, maxcut = x if isinstance(problem, jn.QUBO) else s, problem.to_maxcut()
        assert_close([problem.evaluate(solutions), problem.to_ising().evaluate(s)], [expected, expected], 1e-12)
        assert_close(problem.to_qubo().evaluate(x), expected, 1e-12)
        assert_close(
            maxcut.evaluate(np.pad(s, ((0, 0), (0, maxcut.n - 4)), constant_values=1)), -problem.sign * expected, 1e-12
        )
        for prefer_sparse in (False, True):
            assert_close(
                cast_floats(problem.encode(prefer_sparse), np.float64).compute_cost(solutions.T),
                problem.sign * expected,
                1e-12,
            )


def test_conversions_map_the_qubo_diagonal_to_ising_fields():
    ising = jn.QUBO([[-3, 2], [0, -3]]).to_ising()
    assert (ising.offset, ising.h.tolist(), ising.J.tolist()) == (-2.5, [-1, -1], [[0, 0.5], [0, 0]])
    qubo = jn.Ising([[0, 1], [0, 0]]).to_qubo()
    assert (qubo.offset, qubo.Q.tolist()) == (1, [[-2, 4], [0, -2]])


@pytest.mark.parametrize(
    ("problem", "value"),
    [
        (jn.Ising(None, np.resize([0.001, -0.001], 100)), -0.1),
        (jn.QUBO([[1e-40, 1e-40, -1], [0, 0, 0], [0, 0, 0]]), -1),
        (jn.Ising([[0]], [1]), -1),
        (jn.Ising([[0, 1], [0, 0]]), -1),
        (jn.Ising(np.zeros((2, 2))), 0),
        (jn.QUBO([[-3, 2], [0, -3]]), -4),
        (jn.QUBO([[-3, 0], [2, -3]]), -4),
        (jn.QUBO([[-3, 1], [1, -3]]), -4),
        (jn.QUBO([[-3, 1], [1, 5]], maximize=True), 5),
    ],
)
def test_solve_finds_the_optimum_of_degenerate_problems(problem, value):
    result = jn.solve(problem)
    assert result.value == pytest.approx(value) and result.value == problem.evaluate(result.solution)
    np.testing.assert_array_equal(result.values, problem.evaluate(result.solutions))


def test_assignment_penalties_add_the_same_constant_to_every_permutation():
    flow, distance = np.array([[0, 5, 2], [5, 0, 3], [2, 3, 0]]), np.array([[0, 8, 15], [8, 0, 13], [15, 13, 0]])
    ones, diagonal_penalty = np.ones((3, 3)), 1000 * np.eye(9)
    qubo = jn.QUBO(
        np.kron(flow, distance) + 1000 * (np.kron(ones, np.eye(3)) + np.kron(np.eye(3), ones)) - 4 * diagonal_penalty
    )
    assignments = np.array([np.eye(3)[list(order)].ravel() for order in itertools.permutations(range(3))])
    assert sorted(qubo.evaluate(assignments) + 6000) == [218, 222, 238, 250, 252, 260]
    assert jn.solve(qubo).value == 218 - 6000


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jn.QUBO(np.ones((3, 2))), r"square matrix, but has shape \(3, 2\).*coefficient"),
        (lambda: jn.Ising(sparse.csr_array([[0, np.nan], [0, 0]])), r"nan at \[0, 1\]"),
        (lambda: jn.Ising(np.eye(2), [1, 2, 3]), "each of the 2 spins"),
        (lambda: jn.MaxCut([[0, 1], [2, 0]]), r"W \+ W\.T"),
        (lambda: jn.QUBO(np.eye(2)).evaluate([1]), "2 numbers"),
    ],
)
def test_invalid_input_raises(create, message):
    with pytest.raises(jn.InputError, match=message):
        create()


def test_evaluate_returns_nan_for_values_outside_the_variable_domain():
    assert np.isnan([jn.QUBO(np.eye(2)).evaluate([-1, 1]), jn.MaxCut(np.ones((2, 2))).evaluate([0, 1])]).all()


def test_load_parses_and_validates_edge_lists(tmp_path):
    def load_text(text, **options):
        (path := tmp_path / "a.txt").write_bytes(text.encode())
        return jn.load(path, **options)

    graph = load_text("\ufeff# a comment\r\n4 2 \r\n1 2 1\r\n\r\n 3\t2 -1 \r\n")
    assert (type(graph), graph.n, graph.evaluate([1, -1, -1, 1])) == (jn.MaxCut, 4, 1)
    assert load_text("2 2\n1 1 3\n1 2 5").evaluate([1, 1]) == 13
    assert load_text("2 1\n1 2 5", kind="qubo", maximize=True).sign == -1
    invalid_files = {
        "2 1\n1 2 5": "kind='maxcut' or kind='qubo'",
        "3 2\n1 2 1": "declares 2 entries, but 1 follow",
        "3 2\n1 2 1\n\n0 2 1": "Line 4 must be",
        "3 2\n1 2 1\n2 3": "Line 3 must be",
        "3 2\n1 2 1\n2 1 1": "1 2 is listed twice",
        "9999999999 0\n": "between 1 and",
    }
    for text, message in invalid_files.items():
        with pytest.raises(jn.InputError, match=message):
            load_text(text)


def test_solve_command_maximizes_a_qubo_and_writes_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxnet.backend.persistent_cache.enable_cache", lambda: None)
    (path := tmp_path / "q.txt").write_text("2 2\n1 1 3\n1 2 5")
    assert cli.main(["solve", str(path), "--maximize", "--json", "--plot", str(tmp_path / "q.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["value"], report["solution"], report["network"]) == (13, [1, 1], "annealed_hopfield")
    assert (tmp_path / "q.png").stat().st_size


@pytest.mark.parametrize(
    ("name", "maximize", "best_known"),
    [("gset/G11.txt", False, 564), ("bqp/bqp50-1.sparse", False, -2098), ("bqp/bqp1000-2.sparse", True, 354932)],
)
def test_solve_reaches_best_known_values_of_public_instances(tsplib_directory, name, maximize, best_known):
    result = jn.solve(jn.load(tsplib_directory.parent / name, maximize=maximize), target=best_known, time_limit=20)
    assert (result.value, result.stopped_by, result.settings["target"]) == (best_known, "target", best_known)
