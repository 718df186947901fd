"""TSPLIB problems and tours: published instances, weight formats, metrics and invalid files."""

import contextlib
import csv

import numpy as np
import pytest

import jaxnet as jn

COORDINATE_FILE = "NAME: box\nTYPE: TSP\nDIMENSION: 4\nEDGE_WEIGHT_TYPE: EUC_2D\n"
COORDINATE_FILE += "NODE_COORD_SECTION\n1 0 0\n2 2.5 0\n3 2.5 6\n4 0 6\nEOF\n"
MATRIX = np.array([[0, 1, 2, 4], [1, 0, 3, 5], [2, 3, 0, 6], [4, 5, 6, 0]])


def format_explicit_file(weight_format, numbers):
    header = f"DIMENSION: 4\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: {weight_format}\n"
    return f"{header}EDGE_WEIGHT_SECTION\n{numbers}\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "file.tsp").write_bytes(text.encode(encoding))
        return jn.load(tmp_path / "file.tsp")

    return load_text


@pytest.fixture
def instances(tsplib_directory):
    """The rows of optima.csv by instance name."""
    with (tsplib_directory / "optima.csv").open(newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_optimal_tours_have_published_lengths(tsplib_directory, instances):
    names = [path.name.removesuffix(".opt.tour") for path in tsplib_directory.glob("*.opt.tour")]
    assert names
    tour_lengths = {
        name: jn.load(tsplib_directory / f"{name}.tsp").evaluate(jn.load(tsplib_directory / f"{name}.opt.tour"))
        for name in names
    }
    assert tour_lengths == {name: int(instances[name]["optimum"]) for name in names}


def test_all_instances_load_except_fixed_edges(tsplib_directory, instances):
    with pytest.raises(jn.InputError, match="FIXED_EDGES_SECTION"):
        jn.load(tsplib_directory / f"{instances.pop('linhp318')['name']}.tsp")
    for name, row in instances.items():
        problem = jn.load(tsplib_directory / f"{name}.{row['type'].lower()}")
        assert (problem.n, problem.symmetric, problem.is_integral) == (int(row["n"]), row["type"] == "TSP", True)
        assert not problem.distances.diagonal().any()


def test_distances_match_reference_values(tsplib_directory):
    for name, expected in {"pcb442": 221440, "gr666": 423710, "att532": 309636}.items():
        problem = jn.load(tsplib_directory / f"{name}.tsp")
        assert problem.evaluate(np.arange(problem.n)) == expected
    edges = {"ulysses16": (0, 1, 509), "att48": (0, 1, 1495), "gr17": (16, 0, 121), "gr120": (119, 0, 121)}
    for name, (origin, destination, expected) in edges.items():
        assert jn.load(tsplib_directory / f"{name}.tsp").distance(origin, destination) == expected


def test_nine_weight_formats_of_gr17_agree(tsplib_directory):
    matrices = [jn.load(path).distances for path in (tsplib_directory / "derived").glob("*.tsp")]
    np.testing.assert_array_equal(matrices, [jn.load(tsplib_directory / "gr17.tsp").distances] * 9)


@pytest.mark.parametrize(
    ("weight_format", "numbers"),
    [
        ("FULL_MATRIX", "9 1 2 4 1 9 3\n5 2 3 9 6 4 5 6 9"),
        ("LOWER_DIAG_ROW", "0 1 0 2 3\n0 4 5 6 0"),
        ("UPPER_DIAG_COL", "0 1 0 2 3 0 4 5 6 0"),
        ("UPPER_DIAG_ROW", "0 1 2 4 0 3 5 0 6 0"),
        ("LOWER_DIAG_COL", "0 1 2 4 0 3 5 0 6 0"),
        ("LOWER_ROW", "1 2 3 4 5 6"),
        ("UPPER_COL", "1 2 3 4 5 6"),
        ("UPPER_ROW", "1 2 4 3 5 6"),
        ("LOWER_COL", "1\n2\n4\n3\n5\n6"),
    ],
)
def test_weight_formats_load_same_matrix(load_text, weight_format, numbers):
    np.testing.assert_array_equal(load_text(format_explicit_file(weight_format, numbers)).distances, MATRIX)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("EUC_2D", [3, 7, 6]), ("CEIL_2D", [3, 7, 6]), ("MAN_2D", [3, 9, 6]), ("MAX_2D", [3, 6, 6]), ("ATT", [1, 3, 2])],
)
def test_metrics_round_as_specified(load_text, metric, expected):
    assert list(load_text(COORDINATE_FILE.replace("EUC_2D", metric)).distances[0, 1:]) == expected


def test_ceil_2d_rounds_up_and_euc_3d_uses_three_axes(load_text):
    text = "DIMENSION: 2\nEDGE_WEIGHT_TYPE: {}\nNODE_COORD_SECTION\n1 {}\n2 {}"
    assert load_text(text.format("CEIL_2D", "0 0", "1 1")).distance(0, 1) == 2
    assert load_text(text.format("EUC_3D", "0 0 0", "2 3 6")).distance(0, 1) == 7


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (COORDINATE_FILE.replace("\n", "\r\n"), "utf-8-sig"),
        (COORDINATE_FILE.replace("\n", "\r"), "utf-8"),
        (COORDINATE_FILE.replace("\n", "\r\n"), "utf-16"),
        (COORDINATE_FILE, "utf-16-be"),
        ("Our 4 depots\nSource: an atlas\n\n" + COORDINATE_FILE.replace("3 2.5", "# moved\n3 2.5"), "utf-8"),
        (COORDINATE_FILE.replace(" ", ",").replace("\n", ",,\n"), "utf-8"),
        (COORDINATE_FILE.replace(":", "").replace(" ", ";"), "utf-8"),
        (COORDINATE_FILE.replace("\n", " \n\n  ").replace(": ", " : "), "utf-8"),
        (COORDINATE_FILE.replace(" ", "\t").lower(), "utf-8"),
        (COORDINATE_FILE.replace("EOF\n", "").replace("SECTION", "SECTION:"), "utf-8"),
        ("COMMENT: Grötschel\nCOMMENT: twice: yes\n" + COORDINATE_FILE, "latin-1"),
        (COORDINATE_FILE.replace("1 0 0\n2 2.5 0", "002 2.5e0 0\n001 0 0"), "utf-8"),
        (
            COORDINATE_FILE.replace("4 0 6", "0 0 0").replace("1 0 0\n2 2.5 0\n3 2.5 6", "1 2.5 0\n2 2.5 6\n3 0 6"),
            "utf-8",
        ),
        (
            COORDINATE_FILE.replace("TYPE: TSP", "TYPE: TSP (someone)").replace("EOF", "FIXED_EDGES_SECTION\n-1"),
            "utf-8",
        ),
    ],
)
def test_encoding_and_formatting_preserve_distances(load_text, text, encoding):
    np.testing.assert_array_equal(load_text(text, encoding).distances, load_text(COORDINATE_FILE).distances)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COORDINATE_FILE.replace("EUC_2D", "GEOM"), "Unknown EDGE_WEIGHT_TYPE 'GEOM'.*EUC_2D"),
        (COORDINATE_FILE.replace("TSP", "CVRP"), "Unknown TYPE 'CVRP'"),
        (COORDINATE_FILE.replace("EOF", "FIXED_EDGES_SECTION\n1 3\n-1"), "FIXED_EDGES_SECTION is not supported"),
        (COORDINATE_FILE.replace("EOF", "EDGE_DATA_SECTION\n1 3\n-1"), "EDGE_DATA_SECTION is not supported"),
        ("CAPACITY: 5\n" + COORDINATE_FILE, "CAPACITY is not supported"),
        (COORDINATE_FILE.replace("DIMENSION: 4", "DIMENSION: 1000000000"), "3,000,000,000 numbers"),
        (format_explicit_file("UPPER_ROW", "1 2 3").replace("4", "1000000000"), "Check DIMENSION"),
        (COORDINATE_FILE.replace("DIMENSION: 4", "DIMENSION: 3"), "Check DIMENSION"),
        (COORDINATE_FILE.replace("DIMENSION: 4\n", ""), "DIMENSION line is missing"),
        (COORDINATE_FILE.replace("4 0 6", "3 0 6"), "omits city 4"),
        (COORDINATE_FILE.replace("2.5", "2,5"), "Line 7 must be numbers .* as the decimal mark"),
        (COORDINATE_FILE.replace("2.5", "nan"), "NaN at row 1"),
        (COORDINATE_FILE.replace("EOF\n", "") + COORDINATE_FILE, "repeats NAME"),
        (COORDINATE_FILE + COORDINATE_FILE, "after EOF"),
        (COORDINATE_FILE.replace("NODE_COORD_SECTION\n", ""), "Line 5 must be a TSPLIB keyword"),
        ("NAME: box", "DIMENSION"),
        (COORDINATE_FILE.replace("3 2.5 6", "3 2.5"), "Line 8 must be a city number and 2 coordinates"),
        (COORDINATE_FILE.replace("4 0 6\n", ""), "from line 5: NODE_COORD_SECTION must have 12 numbers"),
        (COORDINATE_FILE.replace("DIMENSION: 4", "DIMENSION: four"), "Line 3: DIMENSION"),
        (format_explicit_file("SPIRAL", "1 2 3"), "Line 3: Unknown EDGE_WEIGHT_FORMAT"),
        ("TOUR_SECTION\n1 2 -1 2 1 -1", "one tour"),
        ("TOUR_SECTION\n1 2 2 -1", "omits city 3"),
    ],
)
def test_invalid_file_error_names_file_and_cause(load_text, text, message):
    with pytest.raises(jn.InputError, match=f"file.tsp: .*{message}"):
        load_text(text)


def test_corrupt_file_loads_or_raises_input_error(load_text):
    rng, loaded_count = np.random.default_rng(0), 0
    for text in [
        COORDINATE_FILE,
        format_explicit_file("UPPER_ROW", "1 2 4 3 5 6"),
        "TYPE: TOUR\nTOUR_SECTION\n2 1 3\n-1",
    ] * 200:
        index = rng.integers(len(text))
        replacement = rng.choice(["", "\n", ":", "-1", " 1e999 ", "nan", "é", "\0", "_SECTION"])
        with contextlib.suppress(jn.InputError):
            content = load_text(text[:index] + replacement + text[index + rng.integers(4) :])
            assert sorted(content) == [0, 1, 2][: len(content)] if isinstance(content, np.ndarray) else content.n == 4
            loaded_count += 1
    assert 0 < loaded_count < 600


def test_unknown_name_gets_suggestion_and_missing_path_raises():
    with pytest.raises(jn.InputError, match="Did you mean 'hopfield10'"):
        jn.load("hopfeld10")
    with pytest.raises(FileNotFoundError):
        jn.load("absent.tsp")
