"""Tables of coordinates, distances and edges, in the formats that spreadsheets and scripts write."""

import csv
import io
import random
import re

import numpy as np
import pytest

import jaxnet as jn

XY = [[1.5, 20.25], [3.0, 4.5], [-7.25, 8.0], [10.5, 2.0], [6.0, 30.75]]
NAMES = ("Rome", "San Luis", "Xi'an", "e", "Nan")
MATRIX = np.array([[0, 5, 7, 9], [5, 0, 3, 8], [7, 3, 0, 6], [9, 8, 6, 0]])
INF = np.inf


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, encoding="utf-8", **options):
        (tmp_path / "file.csv").write_bytes(text.encode(encoding))
        return jn.load(tmp_path / "file.csv", **options)

    return load_text


def format_cities(template, preamble=""):
    """Return `preamble` and one line per city. In `template`, i, j and k are indices, and X, Y use decimal commas."""
    comma_points = [[str(value).replace(".", ",") for value in point] for point in XY]
    cities = enumerate(zip(NAMES, XY, comma_points, strict=True))
    return preamble + "".join(
        template.format(i=i, j=i + 1, k=1017 - 13 * i, name=name, x=x, y=y, X=X, Y=Y) + "\n"
        for i, (name, (x, y), (X, Y)) in cities
    )


@pytest.mark.usefixtures("disable_optimization")
def test_user_files_solve_to_known_optima(tsplib_directory):
    directory = tsplib_directory.parent / "userfiles"
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        optimum, tolerance = float(row["optimum"]), 5e-3 if int(row["n"]) > 100 else 3e-7
        result = jn.solve(jn.load(directory / row["file"]), target=optimum * (1 + tolerance))
        assert result.value == pytest.approx(optimum, rel=tolerance), row["file"]


def test_user_files_load_with_expected_distances_and_names(tsplib_directory):
    directory = tsplib_directory.parent / "userfiles"
    first_distances = {  # computed from the numbers in each file
        "china31.txt": np.hypot(1304 - 3639, 2312 - 1315),
        "china144_tabs.txt": np.hypot(3639 - 4177, 1315 - 2244),
        "unit10_spaces.txt": np.hypot(0.4 - 0.2439, 0.4439 - 0.1463),
        "burma14_bare.txt": 96.10 - 94.44,
        "five_count_line_crlf.txt": np.hypot(1000, 1000),
        "mexico16_count_names_last.txt": np.hypot(19.4284706 - 20.6668205, 99.1276627 - 103.3918228),
        "letters9_names.txt": np.hypot(2, 2),
        "index0_28_crlf.csv": np.hypot(6, 14),
        "matrix30_scientific.txt": 25.38208930850496,
        "matrix8_labelled_typo.csv": 172,
        "matrix27_lower_triangle.csv": 7.2,
        "poland14_edge_list.csv": 177,
    }
    first_distances |= {
        f"china34_{variant}": np.hypot(0.74, 0.79)
        for variant in ("gbk_cr_semicolon.csv", "pinyin_cr.csv", "utf8_tabs.txt")
    }
    first_coordinates = {
        "china34_bom_header_crlf.csv": [45.756966, 126.642464],
        "brazil27_two_text_columns.csv": [-3.71664, -38.5423],
        "us50_closed_loop.csv": [32.377716, -86.300568],
    }
    problems = {}
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        problem = problems[row["file"]] = jn.load(directory / row["file"])
        metric = {"euclidean": "euclidean", "great_circle_km": "great_circle"}.get(row["kind"])
        assert (problem.n, problem.metric, problem.symmetric) == (int(row["n"]), metric, "asym" not in row["kind"])
        if metric == "great_circle":
            assert problem.coordinates[0].tolist() == first_coordinates[row["file"]]
        else:
            assert problem.distance(0, 1) == pytest.approx(first_distances[row["file"]])
    gbk_problem = problems["china34_gbk_cr_semicolon.csv"]
    assert (
        gbk_problem.reading
        == "34 cities; GB18030; separated by semicolons; names in column 1; x, y in columns 2, 3; Euclidean"
    )
    assert gbk_problem.names[:3] == problems["china34_utf8_tabs.txt"].names[:3] == ("北京", "天津", "上海")
    assert problems["mexico16_count_names_last.txt"].names[0] == "Ciudad de México"
    assert problems["brazil27_two_text_columns.csv"].names[2] == "Belém"
    assert problems["poland14_edge_list.csv"].names[:2] == ("Białystok", "Warszawa")
    assert problems["matrix8_labelled_typo.csv"].distance([2, 3], [3, 2]).tolist() == [490, 494]


@pytest.mark.parametrize(
    "text",
    [
        format_cities("{x} {y}"),
        format_cities("{X} {Y}"),
        format_cities("{x}, {y},"),
        format_cities("{x} {y};"),
        format_cities("({x}, {y}),", "cities = [\n") + "]\n",
        format_cities('"{X}","{Y}"'),
        format_cities("{X};{Y};;", "sep=;\n"),
        format_cities("{x}:{y}", "sep=:\n"),
        format_cities("{x},{y}", "5,\n"),
        format_cities("{x} {y}", "Berlin 52\nMade on 5 May 2020\n\n5\n"),
        format_cities("{x} {y}", "n = 5\n") + "EOF\n",
        format_cities("{j} {x} {y}", "5\n"),
        format_cities("{j} {x} {y}", "5 2\n"),
        format_cities("{x}\t{y}\t{i}"),
        format_cities("{x},{j},{y}"),
        format_cities("{k},{x},{y}"),
        format_cities("{i},{x},{y}", ",0,1\n"),
        format_cities(",,{x},{y}", ",,,\nMy cities,,,\n,,,\n"),
        format_cities("{y},{k},{x}", "Y,Demand,X\n"),
        format_cities("{y} {k} {x}", "# y demand x\n"),
        format_cities("{k},{y},{x}", "#,y,x\n"),
        format_cities("{k};{X};{Y};{k}", "Nr.;X-Koordinate;Y-Koordinate;Bedarf\n"),
        format_cities("{j} {x} {y}", "CUST NO. XCOORD. YCOORD.\n"),
        format_cities('"{j}" {y} {x}', '"y" "x"\n'),
    ],
)
def test_coordinate_formats_load_same_points(load_text, text):
    problem = load_text(text)
    assert (problem.coordinates.tolist(), problem.metric, problem.names) == (XY, "euclidean", None)


@pytest.mark.parametrize(
    "text",
    [
        format_cities("{name} {x} {y}"),
        format_cities("{name}，{x}，{y}", "城市名称，横坐标，纵坐标\n"),
        format_cities("{x} {y} {name}", "5\n"),
        format_cities("{j} {name} {X} {Y}", "The 5 towns\nNo. Name of town East North\n"),
        format_cities('"{name}" {x} {y}'),
        format_cities("{name}\t{x}\t{y}").replace("e\t", "e\t\t"),
        format_cities("| {name} | {x} | {y} |", "| town | x | y |\n|---|--:|--:|\n"),
        format_cities('Italy,"{name}",{x},{y},"1,234,567"', "country,ville,posX,posY,population\n"),
        format_cities("{name},{x},{y}", "Towns,2020\nTown,East,North\n") + "\n\nSource: an atlas,,\n",
    ],
)
def test_name_column_becomes_city_names(load_text, text):
    problem = load_text(text)
    assert (problem.coordinates.tolist(), problem.names) == (XY, NAMES)


@pytest.mark.parametrize(
    ("text", "point"),
    [
        ('"1,234.5","2,000"', [1234.5, 2000]),
        ("1.234,5;2.000", [1234.5, 2000]),
        ("1.234.567;2.000", [1234567, 2000]),
        ("1 234,5;2'000", [1234.5, 2000]),
        ("48,857;2,352", [48.857, 2.352]),
        ("48.857;2.352", [48.857, 2.352]),
        ("48,85;2.352e0", [48.85, 2.352]),
        ("\ufeff−4.5°\t1,5E3", [-4.5, 1500]),
    ],
)
def test_localized_number_formats_are_parsed(load_text, text, point):
    assert load_text(text).coordinates.tolist() == [point]


@pytest.mark.parametrize(
    "header",
    [
        "lon,lat",
        "LONGITUDE,Latitude",
        "x (lng),y (lat)",
        "Längengrad,Breitengrad",
        "经度,纬度",
        "Долгота,Широта",
        "Lang,gpsLat",
        "INTPTLONG,INTPTLAT",
        "Longitute,Lattitude",
        "Longitudeº,Latitudeº",
    ],
)
def test_geographic_headings_select_great_circle_metric(load_text, header):
    problem = load_text(f"{header}\n0,0\n0,60\n90,0\n")
    np.testing.assert_allclose(problem.distances[0], [0, 6371 * np.pi / 3, 6371 * np.pi / 2])
    assert problem.coordinates[1].tolist() == [60, 0]
    assert "latitude, longitude in columns 2, 1; great-circle km" in problem.reading
    assert load_text(f"{header}\n0,0\n0,60\n90,0\n", metric="euclidean").coordinates[1].tolist() == [0, 60]


@pytest.mark.parametrize(
    ("header", "actual_encoding", "wrong_encoding"),
    [
        ("Długość,Szerokość", "cp1250", "cp1252"),
        ("долгота,широта", "cp1251", "cp1250"),
        ("経度,緯度", "cp932", "cp1252"),
    ],
)
def test_geographic_headings_are_recognized_in_wrong_encoding(load_text, header, actual_encoding, wrong_encoding):
    mojibake = header.encode(actual_encoding).decode(wrong_encoding)
    assert load_text(f"{mojibake}\n0,0\n0,60\n90,0\n").coordinates[1].tolist() == [60, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_degree_signs_do_not_break_encoding_detection(load_text, encoding):
    for seed in range(20):
        points = np.random.default_rng(seed).uniform(0, 80, (3 + seed, 2)).round(seed % 4)
        text = "".join(f"{x}°\t{y}°\n" for x, y in points)
        assert load_text(text, encoding).coordinates.tolist() == points.tolist()


def test_ambiguous_latitude_column_requires_layout(load_text):
    assert load_text("100 1\n2 3\n4 5", metric="great_circle").coordinates[0].tolist() == [1, 100]
    assert load_text("1 100\n2 3\n4 5", metric="great_circle").coordinates[0].tolist() == [1, 100]
    with pytest.raises(jn.InputError, match=r"layout='lat-lon'.*--layout lon-lat"):
        load_text("x y\n10 1\n2 3\n4 5", metric="great_circle")
    for layout, expected in {"lat-lon": [10, 1], "lon-lat": [1, 10]}.items():
        problem = load_text("10 1\n2 3\n4 5", layout=layout)
        assert (problem.metric, problem.coordinates[0].tolist()) == ("great_circle", expected)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("4/0 5 7 9/5 0 3 8/7 3 0 6/9 8 6 0", None),
        ("4 4/9999 5 7 9/5 9999 3 8/7 3 9999 6/9 8 6 9999", None),
        ("- 5 7 9/5 - 3 8/7 3 - 6/9 8 6 -", None),
        (",5,7,9/5,,3,8/7,3,,6/9,8,6,", None),
        ("\t5\t7\t9/5\t\t3\t8/7\t3\t\t6/9\t8\t6", None),
        ("[[0, 5, 7, 9],/ [5, 0, 3, 8],/ [7, 3, 0, 6],/ [9, 8, 6, 0]]", None),
        ("0/5 0/7 3 0/9 8 6 0", None),
        ("5/7 3/9 8 6", None),
        ("4/5/7 3/9 8 6", None),
        ("0 5 7 9/0 3 8/0 6/0", None),
        ("5 7 9/3 8/6", None),
        (",5,7,9/,,3,8/,,,6/,,,", None),
        ("0,5,7,9/0,0,3,8/0,0,0,6/0,0,0,0", None),
        ("x,-,-,-/5,x,-,-/7,3,x,-/9,8,6,x", None),
        (",0,1,2,3/0,0,5,7,9/1,5,0,3,8/2,7,3,0,6/3,9,8,6,0", "0123"),
        ("0,1,2,3/0,5,7,9/5,0,3,8/7,3,0,6/9,8,6,0", "0123"),
        ("1 2 3 4/1 0 5 7 9/2 5 0 3 8/3 7 3 0 6/4 9 8 6 0", "1234"),
        ("km,7,3,9,5/7,0,5,7,9/3,5,0,3,8/9,7,3,0,6/5,9,8,6,0", "7395"),
        ("Distances/from\\to,W,X,Y,Z/W,0,5,7,9/X,5,0,3,8/Y,7,3,0,6/Z,9,8,6,0", "WXYZ"),
        (",B,A,C,D/A,5,0,7,9/B,0,5,3,8/C,3,7,0,6/D,8,9,6,0", "ABCD"),
        ("A B C D/0 5 7 9/5 0 3 8/7 3 0 6/9 8 6 0", "ABCD"),
        ("A 0/B 5 0/C 7 3 0/D 9 8 6 0", "ABCD"),
        (",A,B,C,D/A,,,,/B,5,,,/C,7,3,,/D,9,8,6,", "ABCD"),
        (",A,B,C,D/A,-,,,/B,5,-,,/C,7,3,-,/D,9,8,6,-", "ABCD"),
        (",A,B,C,D/A,,5,7,9/B,,,3,8/C,,,,6/D,,,,", "ABCD"),
        (",A,B,C/B,5/C,7,3/D,9,8,6", "ABCD"),
        (",B,C,D/A,5,7,9/B,,3,8/C,,,6", "ABCD"),
        ("A,B,5/A,C,7/A,D,9/B,C,3/B,D,8/C,D,6", "ABCD"),
        ("A B 5/A C 7/A D 9/B C 3/B D 8/C D 6", "ABCD"),
        ("6/1 2 5/1 3 7/1 4 9/2 3 3/2 4 8/3 4 6", "1234"),
        ("km,minutes,To,From/5,1,1,0/7,1,2,0/9,1,3,0/3,1,2,1/8,1,3,1/6,1,3,2", "0123"),
    ],
)
def test_matrix_and_edge_formats_load_same_distances(load_text, text, names):
    problem = load_text(text.replace("/", "\n"))
    np.testing.assert_array_equal(problem.distances, MATRIX)
    assert problem.names == (names and tuple(names))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0 1/1 0", {"layout": "matrix"}, [[0, 1], [1, 0]]),
        ("0 0/3 4", {"layout": "coordinates"}, [[0, 5], [5, 0]]),
        ("0 0 0/2 3 6", {"layout": "coordinates"}, [[0, 7], [7, 0]]),
        (",A,B/A,0,1/B,2,0", {}, [[0, 1], [2, 0]]),
        ("0,1,inf/-,0,2/3,∞,0", {}, [[0, 1, INF], [INF, 0, 2], [3, INF, 0]]),
        ("0 -1 2/-1 0 3/2 3 0", {"layout": "matrix"}, [[0, -1, 2], [-1, 0, 3], [2, 3, 0]]),
        ("0 0 2/0 0 2/2 2 0", {}, [[0, 0, 2], [0, 0, 2], [2, 2, 0]]),
        ("A,B,1/B,A,2/B,C,3", {"layout": "edges"}, [[0, 1, INF], [2, 0, 3], [INF, 3, 0]]),
        ("A,B,1/B,A,2/B,C,3", {"layout": "one-way"}, [[0, 1, INF], [2, 0, 3], [INF, INF, 0]]),
        ("3 3/1 2 5/1 3 7/2 3 4", {"layout": "edges"}, [[0, 5, 7], [5, 0, 4], [7, 4, 0]]),
    ],
)
def test_layout_and_missing_edges_determine_distances(load_text, text, options, expected):
    np.testing.assert_array_equal(load_text(text.replace("/", "\n"), **options).distances, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no data"),
        ("52", "1 × 1"),
        ("x,y", "no row of numbers"),
        ("0 1/1 0", r"2 × 2.*layout='matrix' or layout='coordinates' \(--layout matrix or --layout coordinates\)"),
        ("5 1 8/2 9 4/7 3 6", "3 × 3"),
        ("5.5 1 8/2 9 4/7 3 6/8 8 1", "3 numeric columns.*layout='coordinates'.*layout='edges'"),
        ("1 2 5/2 3 4/3 4 1/4 1 7", "layout='edges'"),
        ("48,85,2,35/51,5,0,12/41,9,12,5", "4 numeric columns"),
        ("1.5 2/3 4/5 6/7 8O", "finite number instead of '8O' on line 4"),
        ("1.5 2O/3 4/5 6/7 8", "finite number instead of '2O' on line 1"),
        ("Washington, DC,1,2/B,3,4/C,5,6/D,7,8", "finite number instead of 'DC' on line 1"),
        ("Route 66 Diner 1 2/B 3 4/C 5 6/D 7 8/E 9 1", "finite number instead of 'Diner' on line 1"),
        ("depot,1,2/1,3,4/2,5,6/3,7,8", "4 rows starting at line 1 have 3 numeric columns"),
        ("A,1.5/B,3,4/C,5,6/D,7,8", "finite number instead of the empty cell on line 1"),
        ("city,x,y/A,,/B,3,4/C,5,6/D,7,8", "finite number instead of the empty cell on line 2"),
        ("city,x,y/A,1,2/B,3,4/C,5,6/D,,", "finite number instead of the empty cell on line 5"),
        ("city,x,y/A,1,2/B,1,234,5/C,5,6", "Expected an empty cell.*'5' on line 3"),
        ('A,1,2/"B,3,4/C,5,6', "Line 2 has an unclosed quote"),
        ('"1,234","5,678"', "'1,234' on line 1 could be a decimal fraction or 1234"),
        ("0;1.234;567/1.234;0;890/567;890;0", "'1.234' on line 1 could be a decimal fraction"),
        ("1000000000/1 2/3 4/5 6", "Line 1 appears to declare 1,000,000,000 cities, but 3 follow"),
        ("3 2/1.5 2/3 4/5 6", "Line 1 could be a city or the shape"),
        ("0,1/1.5,2.5/3.5,4.5/5.5,6.5", "header that pandas writes"),
        ("lat,lon/1,2/95,3/4,5", "degrees of latitude.*'95' on line 3"),
        ("lat,lon,lat2,lon2/1,2,3,4", "Both 'lat' and 'lat2'"),
        ("1.5,N,2,W/3,S,4,E/5,N,6,E", "negative degrees"),
        ("1,A,50/2,B,70/3,C,20/4,D,10/5,E,90", "appears to be a row index"),
        ("0 -1 2/-1 0 3/2 3 0", "-1 on line 1 could be a distance or a missing edge"),
        ("0 5 7 0/5 0 3 8/7 3 0 6/0 8 6 0", "0 on line 1 could be a distance or a missing edge"),
        ("0,5,7/5,0,/7,3,0", "reverse edge of the empty cell on line 2"),
        ("0,5,7,9/5,0,3,8/7,3,0,six/9,8,6,0", "Expected a distance.*'six' on line 3"),
        (",A,B,C,D/A,0,5,7,9/B,5,0,3,8/C,7,3,0,6", "must be square"),
        (",A,B,C,D/A,0/B,5,0/C,7,3,0", "names more cities"),
        ("A,B,1/B,A,2/B,C,3", "line 3 is not.*layout='edges'.*layout='one-way'"),
        ("A,B,1/B,C,2/A,B,3", "Lines 1 and 3 give one edge two distances"),
        ("A,B,1,9/B,C,2,8/A,C,3,7", "from, to and distance"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_table_error_names_file_and_cause(load_text, text, message):
    with pytest.raises(jn.InputError, match=f"file.csv: .*{message}"):
        load_text(text.replace("/", "\n"))


def test_edge_list_is_subject_to_matrix_size_limit(load_text):
    with pytest.raises(jn.InputError, match="at most 20,000 cities, but has 20,002"):
        load_text("".join(f"a{i},b{i},1\n" for i in range(10_001)))


def generate_random_table(rng):
    """Return the text of a random TSP in a random table format, a random encoding, and the expected distances."""
    n = rng.randint(5, 12)
    points = np.array([[rng.randint(-9000, 9000) / 100 + 0.005 for _ in "xy"] for _ in range(n)]).round(3)
    distances = np.hypot(*(points[:, None] - points).T)
    names = [rng.choice(["Köln", "Le Mans", "São Paulo", "Bath"]) + "abcdefghijkl"[i] for i in range(n)]
    separator, layout = rng.choice(",;\t |"), rng.choice(["cities", "cities", "matrix", "edges"])
    decimal_mark = rng.choice(".,")

    def format_number(value):
        return f"{value:.12f}".replace(".", decimal_mark)

    if layout == "cities":
        columns = [[axis, *map(format_number, values)] for axis, values in zip("xy", points.T, strict=True)]
        for extra_column in (["town", *names], ["id", *range(base := rng.randint(0, 1), n + base)]):
            if rng.random() < 0.5:
                columns.insert(rng.randint(0, len(columns)), extra_column)
        table = list(zip(*columns, strict=True))[rng.randint(0, 1) :]
    elif layout == "matrix":
        is_listed = rng.choice([np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal, lambda i, j: True])
        placeholder = "-" if separator == " " else ""
        table = [
            [format_number(distances[i, j]) if is_listed(i, j) else placeholder for j in range(n)] for i in range(n)
        ]
        if rng.random() < 0.5:
            table = [["km", *names], *([name, *row] for name, row in zip(names, table, strict=True))]
    else:
        is_both_directions = rng.random() < 0.5
        table = [
            [names[i], names[j], format_number(distances[i, j])]
            for i in range(n)
            for j in range(n)
            if j > i or is_both_directions
        ]
    file, newline = io.StringIO(), rng.choice(["\n", "\r\n", "\r"])
    file.write(rng.choice(["", "", f"Our depots{newline}{newline}", f"# made by hand{newline}", f"{n}{newline}"]))
    trailing_cells = rng.choice([[], [""]])
    csv.writer(file, delimiter=separator, lineterminator=newline).writerows([*row, *trailing_cells] for row in table)
    return file.getvalue(), rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]), distances


def test_random_table_formats_preserve_distances(load_text):
    for seed in range(60):
        text, encoding, distances = generate_random_table(random.Random(seed))
        np.testing.assert_allclose(load_text(text, encoding).distances, distances, atol=1e-9, err_msg=text)


def test_corrupt_table_keeps_other_distances_or_raises_with_line_number(load_text):
    error_count = 0
    for seed in range(100):
        text, _, distances = generate_random_table(rng := random.Random(seed))
        index = rng.randrange(len(text) // 4, len(text))
        text = text[:index] + rng.choice(['"', "?", "\n", ";", ",", " ", "1e999", "nan", "é"]) + text[index + 1 :]
        try:
            problem = load_text(text)
        except jn.InputError as error:
            assert re.search(r"[Ll]ines? \d", str(error)), text
            error_count += 1
        else:
            n = len(distances)
            assert problem.n in (n, n + 1), text  # a misspelled name in an edge list adds a city
            assert np.isin(distances.round(5), problem.distances.round(5)).mean() >= (1 - 1 / n) ** 2 - 1e-9, text
    assert error_count > 20
