"""Row selection, failure handling and timeouts in `python -m benchmarks`."""

import time

import pytest

from benchmarks.__main__ import GPU_BENCHMARK_NAMES, main


def test_failing_row_is_reported_and_later_rows_run(run_main, capsys):
    status, report = run_main("failing_generator", "failing_rows")
    assert status == 1
    assert report["failing_generator"] == [{"value": 1}, {"error": "ValueError: no second value"}]
    assert report["failing_rows"] == [
        {"row": "first", "value": 1},
        {"row": "exception", "error": "ValueError: no value"},
        {"row": "unavailable", "skipped": "requires a package"},
        {"row": "last", "rows on disk": 3},
    ]
    assert "row: exception, error: ValueError: no value\n" in capsys.readouterr().out


def test_worker_is_replaced_after_a_crash_and_after_a_timeout(run_main):
    status, report = run_main("fatal_rows", "--row-timeout", "12")
    crash, hang, last = report["fatal_rows"]
    assert "exit code 7" in crash["error"]
    assert "timeout of 12 s" in hang["error"]
    assert (status, last) == (1, {"row": "last", "value": 1})


def test_deadline_stops_the_running_row_and_skips_the_remaining_rows(run_main):
    start_time = time.monotonic()
    status, report = run_main("fatal_rows:hang", "fatal_rows:last", "--deadline", "3")
    assert time.monotonic() - start_time < 30
    assert [(row["row"], "deadline" in row["skipped"]) for row in report["fatal_rows"]] == [
        ("hang", True),
        ("last", True),
    ]
    assert status == 0


def test_rows_are_listed_and_selected_by_name(capsys):
    assert main(["--gpu", "--list"]) == 0
    selectors = capsys.readouterr().out.splitlines()
    assert list(dict.fromkeys(selector.partition(":")[0] for selector in selectors)) == GPU_BENCHMARK_NAMES
    main(["gpu:30 cities", "--list"])
    expected = [selector for selector in selectors if selector.startswith("gpu:30 cities")]
    assert capsys.readouterr().out.splitlines() == expected != []
    for selector in ("gpus", "gpu:31 cities", "slf:10"):
        with pytest.raises(SystemExit, match="2"):
            main([selector])
