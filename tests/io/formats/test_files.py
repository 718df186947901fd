"""QAPLIB, Gset, NumPy and gzip files, size limits, and city names."""

import csv
import gzip
import io
import random
import re
import zipfile

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.solving.arguments import as_start_solution

FLOW, DISTANCE = [[0, 5, 2], [4, 0, 3], [2, 3, 1]], [[0, 8, 15], [8, 0, 13], [16, 13, 0]]
QAPLIB_FILE = "3\n\n0 5 2\n4 0 3\n2 3 1\n\n0 8 15\n8 0 13\n16 13 0\n"
GSET_FILE = "4 3\n1 2 1\n2 3 -1\n1 4 1\n"
POINTS = np.array([[0.5, 0], [3, 0], [3, 4], [0, 4.5]])
TSPLIB_TEMPLATE = "DIMENSION: 2\nEDGE_WEIGHT_TYPE: {}\nNODE_COORD_SECTION\n1 0 0\n2 0.30 0"


@pytest.fixture
def load_content(tmp_path):
    def load_content(content, name="file.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return jn.load(tmp_path / name, **options)

    return load_content


def save_to_bytes(save, *arrays, **named_arrays):
    """Return the bytes that the NumPy function `save` writes."""
    save(file := io.BytesIO(), *arrays, **named_arrays)
    return file.getvalue()


def test_every_qaplib_solution_has_its_listed_cost(tsplib_directory):
    directory = tsplib_directory.parent / "qaplib"
    rows = list(csv.DictReader((directory / "optima.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        problem, locations = (jn.load(directory / f"{row['name']}.{suffix}") for suffix in ("dat", "sln"))
        assert (problem.flow * problem.distance[np.ix_(locations, locations)]).sum() == int(row["optimum"])


def test_qaplib_variants_load_same_problem_and_solution(load_content):
    one_line = " ".join(QAPLIB_FILE.split())
    for problem in [
        load_content(QAPLIB_FILE),
        load_content(one_line, "a.dat"),
        load_content(one_line.replace(" ", ","), kind="qap"),
        load_content(("# a comment\n" + QAPLIB_FILE).replace("\n", "\r\n").encode("utf-16")),
        load_content(save_to_bytes(np.savez, flow=FLOW, distance=DISTANCE)),
    ]:
        assert (problem.flow.tolist(), problem.distance.tolist()) == (FLOW, DISTANCE)
    assert (
        load_content("3 242\n2 3\n1", "a.sln").tolist() == load_content("3 218 1 2 0", kind="qap").tolist() == [1, 2, 0]
    )


def test_inverse_qaplib_solution_is_oriented_by_its_cost(load_content):
    problem, inverse = jn.QAP(FLOW, DISTANCE), "3 242\n3 1 2"
    unchecked = load_content(inverse, "a.sln")
    with pytest.raises(jn.InputError, match="lists the inverse"):
        problem.evaluate(unchecked)
    assert problem.evaluate(np.argsort(unchecked)) == 242
    assert as_start_solution(unchecked, problem, jn.presets.swaps(), None).tolist() == [1, 2, 0]
    load_content(QAPLIB_FILE, "a.dat")
    assert (
        load_content(inverse, "a.sln").tolist()
        == load_content(gzip.compress(inverse.encode()), "a.sln.gz").tolist()
        == [1, 2, 0]
    )
    with pytest.raises(jn.InputError, match=r"states the cost 218.*242 and the inverse 240"):
        load_content("3 218\n2 3 1", "a.sln")


def test_published_inverse_solution_has_its_stated_cost(tsplib_directory):
    path = tsplib_directory.parent / "qaplib-inverse" / "kra30a.sln"
    assert jn.load(path.with_suffix(".dat")).evaluate(jn.load(path)) == 88900


@pytest.mark.parametrize("separator", [" ", "\t", ",", "; "])
def test_gset_encoding_and_separator_preserve_weights(load_content, separator):
    expected = [[0, 1, 0, 1], [1, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0]]
    variants = [
        ("", "\n", "utf-8"),
        ("Graph 7 of 20\n\n", "\r\n", "utf-16"),
        ("% by Jörg\n", f"{separator}\r", "cp1252"),
    ]
    for title, newline, encoding in variants:
        graph = load_content((title + GSET_FILE.replace(" ", separator).replace("\n", newline)).encode(encoding))
        assert graph.weights.toarray().tolist() == expected
        assert re.fullmatch("4 variables; .*; Gset graph of 3 edges; maximised", graph.reading)


def test_corrupt_gset_and_qaplib_files_load_or_raise_with_line_number(load_content):
    rng, outcomes = random.Random(0), set()
    for text, kind in [(GSET_FILE, "maxcut"), (QAPLIB_FILE, "qap")] * 100:
        index = rng.randrange(4, len(text))
        corrupt_text = (
            text[:index] + rng.choice(["", "\n", ",", "-", "1e999", "nan", "x", "#", " 7 "]) + text[index + 1 :]
        )
        try:
            problem = load_content(corrupt_text, kind=kind)
        except jn.InputError as error:
            assert re.search(r"[Ll]ine \d", str(error)), corrupt_text
            outcomes.add((kind, "rejected"))
            continue
        outcomes.add((kind, "loaded"))
        numbers = [float(number) for number in re.findall(r"-?\d+", corrupt_text)]
        if kind == "qap":
            assert [3, *problem.flow.ravel(), *problem.distance.ravel()] == numbers
        else:
            assert [
                problem.weights[int(i) - 1, int(j) - 1] for i, j in zip(numbers[2::3], numbers[3::3], strict=True)
            ] == numbers[4::3]
    assert len(outcomes) == 4


def test_numpy_and_gzip_files_round_trip(load_content):
    for content in [
        save_to_bytes(np.save, POINTS),
        save_to_bytes(np.savez_compressed, xy=POINTS.T),
        gzip.compress(save_to_bytes(np.savetxt, POINTS)),
    ]:
        np.testing.assert_array_equal(load_content(content).coordinates, POINTS)
    np.testing.assert_array_equal(load_content(save_to_bytes(np.save, DISTANCE)).distances, DISTANCE)
    np.testing.assert_array_equal(load_content(save_to_bytes(np.save, FLOW), kind="qubo").Q, FLOW)
    assert load_content(gzip.compress(TSPLIB_TEMPLATE.format("EUC_2D").encode()), "two.tsp.gz").name == "two"


def test_metric_overrides_tsplib_and_built_in_metrics(load_content):
    assert load_content(TSPLIB_TEMPLATE.format("EUC_2D"), metric="euclidean").distance(0, 1) == 0.3
    assert load_content(TSPLIB_TEMPLATE.format("GEO"), metric="great_circle").distance(0, 1) == pytest.approx(
        6371 * np.pi / 360
    )
    assert jn.load("cities8", metric="manhattan").distance(0, 2) == 4


def create_workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (QAPLIB_FILE[:-3], {"kind": "qap"}, "17 numbers up to line 9, not 18"),
        ("1000000000\n1 2", {"kind": "qap"}, "Check that the file is complete"),
        ("3 218\n1 1 2", {"kind": "qap"}, "omits location 3"),
        ("1000000000 1\n1 2 1", {}, "between 1 and 50,000,000"),
        ("3 2\n1 10 20\n2 30 40\n3 50 60", {}, r"Line 2 .*kind='tsp' \(--kind tsp\)"),
        (save_to_bytes(np.save, np.array([{}, {}])), {}, "Python objects"),
        (save_to_bytes(np.save, POINTS)[:-9], {}, "corrupt"),
        (save_to_bytes(np.save, POINTS).replace(b"(4, 2), }" + 10 * b" ", b"(10000000000, 2), }"), {}, "corrupt"),
        (save_to_bytes(np.save, POINTS * 1j), {}, "real numbers"),
        (save_to_bytes(np.savez, a=POINTS, b=POINTS), {}, "one array"),
        (save_to_bytes(np.save, DISTANCE), {"metric": "manhattan"}, "no coordinates"),
        (gzip.compress(b"1 2")[:-5], {}, "truncated"),
        (create_workbook(), {}, "Save the sheet as CSV"),
        (bytes(range(256)), {}, "neither text nor a NumPy file|no row of numbers"),
        (GSET_FILE, {"kind": "maxcut", "layout": "edges"}, "apply only to a TSP"),
        (GSET_FILE, {"layout": "edge"}, "Did you mean 'edges'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_file_or_option_raises_input_error(load_content, content, options, message):
    with pytest.raises(jn.InputError, match=message):
        load_content(content, **options)


def test_city_set_with_other_kind_raises_unless_file_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jn.InputError, match="'cities8' is a TSP, but `kind` is 'qubo'"):
        jn.load("cities8", kind="qubo")
    (tmp_path / "cities8").write_text(GSET_FILE)
    assert isinstance(jn.load("cities8", kind="qubo"), jn.QUBO)


def test_size_limit_applies_to_decompressed_content(load_content, monkeypatch):
    monkeypatch.setattr("jaxnet.io.limits.MAX_FILE_BYTES", 1000)
    for content in [
        "1 2\n" * 300,
        gzip.compress(b"1 2\n" * 300),
        save_to_bytes(np.savez_compressed, np.zeros((300, 2))),
    ]:
        with pytest.raises(jn.InputError, match="GB uncompressed"):
            load_content(content)


def test_names_and_reading_do_not_affect_pytree_structure(load_content):
    named, plain = load_content("A,0,0\nB,3,0\nC,3,4\nD,0,4"), jn.TSP.from_coordinates(POINTS)
    assert jax.tree.structure(named) == jax.tree.structure(plain)
    assert (jax.tree.map(np.copy, named).names, plain.names, plain.reading) == (tuple("ABCD"), None, None)
    with pytest.raises(jn.InputError, match="each of the 4 cities"):
        jn.TSP.from_coordinates(POINTS, names=["A"])


def test_great_circle_distances_are_accurate_and_latitude_is_checked():
    problem = jn.TSP.from_coordinates([[0, 179], [0, -179], [0, -1], [1e-7, 179]], "great_circle")
    np.testing.assert_allclose(problem.distances[0], 6371 * np.radians([0, 2, 180, 1e-7]))
    with pytest.raises(jn.InputError, match="latitude"):
        jn.TSP.from_coordinates([[116, 40]], "great_circle")


@pytest.mark.parametrize(
    ("names", "may_be_numbers"),
    [(["$\\a{$", "Łódź", "Омск", "d"], False), (["北京", "b", "c", "d"], True), (["ᶁ", "b", "c", "d"], False)],
)
def test_tour_plot_draws_literal_names_or_falls_back_to_indices(names, may_be_numbers):
    problem = jn.TSP.from_coordinates(POINTS, "great_circle", names[0], names=names)
    ax = jn.plot.tour(problem, np.arange(4))
    ax.figure.savefig(io.BytesIO(), dpi=20)  # a missing glyph warns, which fails the test
    plt.close(ax.figure)
    assert [text.get_text() for text in ax.texts] in (names, list("0123") * may_be_numbers)
    np.testing.assert_array_equal(ax.lines[0].get_xydata()[:4], POINTS[:, ::-1])
