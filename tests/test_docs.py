"""The manual's examples run and print what it shows, and its links lead somewhere."""

import inspect
import json
import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

import onnx2jax
from tests.libraries import skip_if_behind_jax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# A block of Python, and the block of text right after it, if any, which is what it prints.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each([page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))])
def test_examples_run_in_order(path, tmp_path, monkeypatch, subtests):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = path.read_text("utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        code, shown = example.groups()
        above = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback has the page's lines
        with subtests.test(line=len(above) + 1), skip_if_behind_jax():
            with redirect_stdout(StringIO()) as printed:
                exec(compile(above + code, path, "exec"), names)
            assert shown is None or printed.getvalue() == shown


@each(PAGES)
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(path)):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_readme_lists_every_page_and_notebook():
    readme = prose(PAGES[0])
    assert [x.name for x in (*PAGES[1:], *NOTEBOOKS) if f"({x.parent.name}/{x.name})" not in readme] == []


def test_api_page_has_every_public_name():
    members = [name for name in vars(onnx2jax.Model) if not name.startswith(("_", "tree_"))]
    names = {*onnx2jax.__all__, *members, *inspect.signature(onnx2jax.load).parameters}
    assert names <= set(re.findall(r"`(?:onnx2jax\.)?(\w+)", prose(ROOT / "docs/api.md")))


@each(NOTEBOOKS)
def test_notebook_is_saved_after_one_clean_run(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)
    assert any("image/png" in output.get("data", ()) for output in outputs)
