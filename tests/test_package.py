"""Conventions that hold across the package's source."""

import ast
import collections
import re
import tomllib
from pathlib import Path

import jaxnet as jn


def test_class_names_are_unique():
    paths = Path(jn.__file__).parent.rglob("*.py")
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    duplicates = {name: count for name, count in counts.items() if count > 1}
    assert duplicates == {"Linear": 2}  # `jn.Linear` and `jn.convex.Linear` are both public


def test_every_module_belongs_to_a_layer():
    """import-linter ignores a module that its contract does not list."""
    root = Path(__file__).parents[1]
    (contract,) = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    prefixes = tuple(f"{name}." for name in re.findall(r"[\w.]+", " ".join(contract["layers"])))
    modules = [
        ".".join(path.relative_to(root).parts) for path in root.glob("jaxnet/**/*.py") if path.stem != "__init__"
    ]
    assert [module for module in modules if not module.startswith(prefixes)] == []
