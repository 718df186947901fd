"""List the instances of TSPLIB, QAPLIB, Gset and OR-Library under the `--data` directory."""

import csv
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.config import Config, SkipBenchmark

_SOLUTION_SUFFIXES = (".tour", ".sln")


class PublicInstance(NamedTuple):
    """An instance's file, and its row of the library's CSV index by column name."""

    path: Path
    metadata: dict[str, str]


def list_instances(config: Config, index_name: str) -> list[PublicInstance]:
    """Return the instances in the index `index_name`, such as "gset/best_known.csv".

    Skip the benchmark if the index does not exist. With `config.is_quick`, return only the first instance.
    """
    index_path = config.data_directory / index_name
    if not index_path.exists():
        raise SkipBenchmark(f"{index_path} does not exist; see --data")
    with index_path.open(newline="") as file:
        records = list(csv.DictReader(file))[: 1 if config.is_quick else None]
    paths = {path.stem: path for path in index_path.parent.glob("*.*") if path.suffix not in _SOLUTION_SUFFIXES}
    return [PublicInstance(paths[record["name"]], record) for record in records]
