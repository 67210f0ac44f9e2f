"""The notebooks, and the Python examples in the README and the docs."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import explorer as ex

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=300, store_widget_state=False).execute(cwd=tmp_path)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    shown = [kind for output in last.outputs for kind in output.get("data", {})]
    assert {"application/vnd.jupyter.widget-view+json", "application/vnd.plotly.v1+json"} & set(
        shown
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem
)
def test_a_pages_examples_print_what_it_says(page, tmp_path, monkeypatch, capsys):
    """A comment after `print` is its output, with … for anything."""
    monkeypatch.chdir(tmp_path)
    names, code = {"__name__": __name__}, examples(page)
    for example in code:
        exec(example, names)
    promised = re.findall(r"^ *print\(.*\)  # (.*)", "".join(code), re.MULTILINE)
    assert promised
    lines = iter(capsys.readouterr().out.splitlines())
    for line in promised:
        pattern = ".*".join(map(re.escape, line.split("…")))
        assert any(re.fullmatch(pattern, each) for each in lines), line


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [
        name for name in ex.__all__ if not (getattr(ex, name) and f"`{name}" in reference)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_name_headings_that_exist(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8")
    ):
        text = (page.parent / file if file else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}, (
            file
        )
