"""The manual's examples and the notebooks run, and say what the pages claim."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from backends.postgres_server import needs_postgres
from nbclient import NotebookClient

from hybrid_rrf.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text("utf-8"))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """An empty working folder, but for the example data."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_print_what_the_page_shows(page, clone, request):
    program = "\n".join(block for block in blocks(page, "python") if "DATABASE_URL" not in block)
    if "HYBRID_RRF_OPENSEARCH_URL" in program:
        request.getfixturevalue("opensearch")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "".join(blocks(page, "text"))


@needs_postgres
def test_the_postgres_examples_run(database, monkeypatch):
    examples = [b for b in blocks(ROOT / "docs/add-bm25.md", "python") if "DATABASE_URL" in b]
    assert len(examples) == 2
    monkeypatch.setenv("DATABASE_URL", database.with_driver("psycopg"))
    subprocess.run([sys.executable, "-c", "\n".join(examples)], check=True)


def test_the_commands_examples_succeed(clone):
    lines = "".join(blocks(ROOT / "docs/command.md", "sh")).splitlines()
    assert {main(shlex.split(line)[1:]) for line in lines} == {0}


def test_ci_runs_the_readmes_test_command():
    assert blocks(ROOT / "README.md", "sh")[1] in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_was_saved_with_its_output_and_runs(path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    NotebookClient(notebook, timeout=300).execute(cwd=str(path.parent))
