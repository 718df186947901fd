"""Handling of labels and masks in arguments that accept a data frame, a series or a masked array."""

import io

import numpy as np
import pandas as pd
import pytest

import jaxnet as jn
from jaxnet.core.parameter_grid import as_grid_axis

NAMES = list("DBAC")
MATRIX = np.array([[0, 30, 50, 41], [31, 0, 40, 52], [53, 42, 0, 32], [43, 54, 33, 0]], float)
FRAME = pd.DataFrame(MATRIX, NAMES, NAMES)
SHUFFLED = FRAME[sorted(NAMES)]
CITY_FRAME = pd.DataFrame({"town": NAMES, "lon": [7, 10.5, 9, 8.25], "demand": [5, 1, 9, 2], "lat": [50.5, 48, 54, 51]})


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(frame, index=True, **options):
        frame.to_csv(tmp_path / "frame.csv", index=index)
        return jn.load(tmp_path / "frame.csv", **options)

    return load_csv


@pytest.mark.parametrize(
    "frame",
    [
        SHUFFLED,
        SHUFFLED.astype("Int64"),
        pd.read_csv(io.StringIO(SHUFFLED.to_csv())),
        SHUFFLED.assign(city=NAMES).reset_index(drop=True),
        FRAME.reset_index(drop=True),
        pd.DataFrame(MATRIX, NAMES),
    ],
)
def test_tsp_matrix_is_aligned_by_label(frame):
    problem = jn.TSP(frame)
    assert (problem.distances.tolist(), problem.names) == (MATRIX.tolist(), tuple(NAMES))


def test_integer_labels_match_their_text():
    frame = pd.DataFrame(MATRIX, [7, 3, 9, 5], [7, 3, 9, 5])[[3, 5, 7, 9]]
    for variant in (pd.read_csv(io.StringIO(frame.to_csv()), index_col=0), pd.DataFrame(MATRIX)[[2, 0, 3, 1]]):
        np.testing.assert_array_equal(jn.TSP(variant).distances, MATRIX)
    assert jn.TSP(pd.DataFrame(MATRIX)).names is None


def test_missing_values_match_empty_csv_cells(load_csv):
    triangle, ring = FRAME.where(np.tri(4, dtype=bool)), SHUFFLED.where((SHUFFLED < 50) & (SHUFFLED > 0))
    for frame in (triangle, triangle.T, ring, ring.astype("Int64")):
        np.testing.assert_array_equal(jn.TSP(frame).distances, load_csv(frame).distances)


def test_masked_distance_is_missing_edge():
    masked = np.ma.masked_greater(MATRIX.astype(int), 50)
    for distances in (masked, list(masked)):
        np.testing.assert_array_equal(jn.TSP(distances).distances, np.where(MATRIX > 50, np.inf, MATRIX))
    triangle = np.ma.masked_array(MATRIX, np.tri(4))
    np.testing.assert_array_equal(jn.TSP(triangle).distances, np.triu(MATRIX) + np.triu(MATRIX).T)


@pytest.mark.parametrize("metric", [None, "euclidean", "GEO"])
@pytest.mark.parametrize("headings", [{}, {"lon": "Längengrad", "lat": "Breite"}])
def test_coordinate_headings_are_interpreted_as_in_csv(load_csv, metric, headings):
    frame = CITY_FRAME.rename(columns=headings)
    expected = load_csv(frame, index=False, metric=metric)
    for variant in (frame, frame.set_index("town")):
        actual = jn.TSP.from_coordinates(variant, metric)
        assert (actual.metric, actual.names) == (expected.metric, tuple(NAMES))
        np.testing.assert_array_equal(actual.coordinates, expected.coordinates)


def test_coordinate_columns_are_selected_without_geographic_headings():
    points = CITY_FRAME[["lon", "lat"]].to_numpy()
    frames = [
        CITY_FRAME.rename(columns={"lon": "x", "lat": "y"}).iloc[:, ::-1],
        pd.DataFrame({"id": [9, 4, 7, 1], "east": points[:, 0], "north": points[:, 1]}),
        pd.DataFrame(points),
    ]
    for frame in frames:
        np.testing.assert_array_equal(jn.TSP.from_coordinates(frame).coordinates, points)
    eastern = pd.DataFrame(points + np.array([100, 0]), columns=["x", "y"])
    assert jn.TSP.from_coordinates(eastern, "great_circle").coordinates[0].tolist() == [50.5, 107]


def test_coordinates_and_names_are_aligned_with_matrix():
    for cities in (CITY_FRAME[::-1], CITY_FRAME.set_index("town").sort_index()):
        np.testing.assert_array_equal(jn.TSP(SHUFFLED, coordinates=cities).coordinates, CITY_FRAME[["lat", "lon"]])
    assert jn.TSP(SHUFFLED, names=pd.Series(list("abcd"), list("ABCD"))).names == tuple("dbac")
    assert jn.TSP.from_coordinates(CITY_FRAME[["lat", "lon"]][::-1], names=CITY_FRAME.town).names == tuple("CABD")


def test_square_matrices_are_aligned_by_label():
    fields = pd.Series([1.0, 2, 3, 4], NAMES)
    ising, qap = jn.Ising(SHUFFLED, fields.sort_index()), jn.QAP(SHUFFLED, SHUFFLED)
    for actual in (ising.J, qap.flow, qap.distance, jn.QUBO(SHUFFLED).Q, jn.DiscreteHopfield(SHUFFLED).weights):
        np.testing.assert_array_equal(actual, MATRIX)
    np.testing.assert_array_equal(jn.MaxCut((FRAME + FRAME.T)[sorted(NAMES)]).weights, MATRIX + MATRIX.T)
    assert ising.h.tolist() == jn.Ising(MATRIX, pd.Series([1, 2, 3, 4])[::-1]).h.tolist() == [1, 2, 3, 4]


def test_masked_coupling_is_zero():
    masked, expected = np.ma.masked_array(MATRIX, np.tri(4)), np.triu(MATRIX)
    ising = jn.Ising(masked, np.ma.masked_equal([1, 9, 2, 9], 9))
    for actual in (ising.J, jn.QUBO(masked).Q, jn.QAP(masked, MATRIX).flow, np.triu(jn.MaxCut(masked).weights)):
        np.testing.assert_array_equal(actual, expected)
    assert ising.h.tolist() == [1, 0, 2, 0]


MASKED = np.ma.masked_equal([0, 1, 2, 3], 3)
LABELED = pd.Series([1, 0, 1, 0], NAMES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.TSP(FRAME.rename(columns={"A": "E"})), "'A' is only in its rows"),
        (lambda: jn.QUBO(pd.DataFrame(MATRIX, list("AABC"), list("ABAC"))), "repeated"),
        (lambda: jn.Ising(FRAME, pd.Series(1, list("ABCE"))), "labels of `h`"),
        (lambda: jn.TSP(SHUFFLED.reset_index(drop=True)), "another order"),
        (lambda: jn.TSP(SHUFFLED, names=SHUFFLED.columns), "another order"),
        (lambda: jn.TSP(FRAME.where(FRAME != 30)), "from 'D' to 'B'"),
        (lambda: jn.TSP(np.ma.masked_equal([[0, 1, 9], [1, 0, np.nan], [2, 2, 0]], 9)), "NaN"),
        (lambda: jn.TSP(pd.DataFrame({"x": [1, 2], "y": [3, 4]})), "from_coordinates"),
        (lambda: jn.TSP.from_coordinates(CITY_FRAME.rename(columns={"lon": "a", "lat": "b"})), "do not say"),
        (lambda: jn.TSP.from_coordinates(pd.DataFrame({"source": [1, 2], "target": [2, 3]})), "do not say"),
        (lambda: jn.TSP.from_coordinates(pd.DataFrame({"x": [1, 2], "y": [3, 4]}), "great_circle"), "latitude"),
        (lambda: jn.TSP.from_coordinates(MASKED.reshape(2, 2)), "masked"),
        (lambda: jn.QAP(MATRIX, np.ma.masked_equal(MATRIX, 30)), "`distance` has masked"),
        (lambda: jn.TSP(MATRIX).evaluate(MASKED), "masked"),
        (lambda: jn.solve(jn.TSP(MATRIX), start=MASKED), "masked"),
        (lambda: jn.QUBO(FRAME).evaluate(LABELED), "has labels"),
        (lambda: jn.QUBO([LABELED] * 4), "has labels"),
        (lambda: jn.convex.Linear(LABELED), "has labels"),
        (lambda: jn.convex.Linear(MASKED), "masked"),
        (lambda: jn.ConvexProgram(lambda z, data: data @ z.real, 4, data=1.0 * MASKED), "`data` has masked"),
        (lambda: jn.solve([jn.TSP(MATRIX)] * 4, reference=LABELED), "`reference` has labels"),
        (lambda: jn.QuadraticEnergy(SHUFFLED), "has labels"),
        (lambda: jn.simulate(jn.Lorenz(), y0=np.ma.masked_equal([1.0, 2, 3], 3)), "masked"),
        (lambda: jn.Memory(np.ma.masked_equal([1, -1, 1, 1], -1)), "masked"),
    ],
)
def test_unsupported_labels_and_masks_raise(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()


def test_labels_without_effect_are_accepted():
    assert jn.convex.Linear(pd.Series([1, 2])).q.tolist() == [1, 2]
    assert jn.convex.Linear(np.ma.masked_array([1, 2])).q.tolist() == [1, 2]
    assert as_grid_axis("D", LABELED).tolist() == [1, 0, 1, 0]
