"""Test the snippets, notebooks, reference and links of the docs."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxnet as jn

ROOT = Path(__file__).parents[2]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def isolate_page(tmp_path, monkeypatch, request):
    if any(name in request.node.name for name in ("convex.md", "spins.md", "functions.md", "complex_network")):
        request.getfixturevalue("disable_optimization")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page):
    exec("\n".join(SNIPPET.findall(page.read_text("utf-8"))), {"__name__": __name__})


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda notebook: notebook.name)
def test_notebooks_run(notebook):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {"__name__": __name__})


def test_reference_lists_every_public_name():
    expected = [*jn.__all__, *(f"presets.{name}" for name in jn.presets.PRESETS), "interop.ocean.HopfieldSampler"]
    actual = re.findall(r"^::: jaxnet\.(.+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE)
    assert sorted([*actual, "presets"]) == sorted(expected)


def test_site_navigation_lists_every_page():
    actual = re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert sorted(actual) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def get_anchors(page):
    """Return the heading anchors, as GitHub makes them for a page and Jupyter for a notebook."""
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        titles = [re.sub(r"[^\w -]", "", title).lower() for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
    else:
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        titles = [line.strip("# \n") for cell in cells for line in cell["source"] if line.startswith("#")]
    return {title.replace(" ", "-") for title in titles}


def test_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        for file, anchor in re.findall(r"\]\(([\w./]+\.(?:md|png|ipynb))(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / file
            assert target.exists(), (page, file)
            assert not anchor or anchor in get_anchors(target), (page, file, anchor)
