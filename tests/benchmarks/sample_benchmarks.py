"""Benchmarks with each kind of failure, in a module that a worker process can import."""

import json
import os
import time

from benchmarks.harness.config import SkipBenchmark


def raise_error(error):
    raise error


def measure_failing_rows(config):
    """Return rows that succeed, raise and skip. The test passes the JSON report's path as `config.data_directory`."""
    return {
        "first": lambda: {"value": 1},
        "exception": lambda: raise_error(ValueError("no value")),
        "unavailable": lambda: raise_error(SkipBenchmark("requires a package")),
        "last": lambda: {"rows on disk": len(json.loads(config.data_directory.read_text())["failing_rows"])},
    }


def yield_row_then_raise(config):
    yield {"value": 1}
    raise ValueError("no second value")


def measure_fatal_rows(config):
    """Return rows that crash the process, hang it, and succeed."""
    return {"crash": lambda: os._exit(7), "hang": lambda: time.sleep(600), "last": lambda: {"value": 1}}


SAMPLE_BENCHMARKS = {
    "failing_rows": measure_failing_rows,
    "failing_generator": yield_row_then_raise,
    "fatal_rows": measure_fatal_rows,
}
