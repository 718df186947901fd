"""The comparison with another checkout in `python -m benchmarks.regression`."""

import json
import shutil

from benchmarks import regression
from benchmarks.harness.config import CHECKOUT_DIRECTORY


def test_regression_times_each_checkout_in_its_own_process(tmp_path):
    shutil.copytree(CHECKOUT_DIRECTORY / "jaxnet", tmp_path / "jaxnet")
    with (tmp_path / "jaxnet" / "__init__.py").open("a") as file:
        file.write("\ndef simulate(*arguments, **options):\n    import time\n    time.sleep(0.5)\n")
    report_path = tmp_path / "report.json"
    assert regression.main([str(tmp_path), "simulate", "--quick", "--json", str(report_path)]) == 0
    (row,) = json.loads(report_path.read_text())["regression"]
    assert row["baseline ms"] >= 500
    assert (row["row"], row["ratio"] < 0.5, row["met"]) == ("simulate", True, True)
