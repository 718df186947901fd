import json

import pytest

from benchmarks.__main__ import BENCHMARKS, main
from tests.benchmarks.sample_benchmarks import SAMPLE_BENCHMARKS


@pytest.fixture
def run_main(tmp_path, monkeypatch):
    """Return a function from command-line arguments to the exit status and the JSON report.

    The sample benchmarks are registered, and `--data` is the report's path, so that one of them can read it.
    """
    for name, benchmark in SAMPLE_BENCHMARKS.items():
        monkeypatch.setitem(BENCHMARKS, name, benchmark)
    report_path = tmp_path / "report.json"

    def run_command(*arguments):
        status = main([*arguments, "--json", str(report_path), "--data", str(report_path)])
        return status, json.loads(report_path.read_text())

    return run_command
