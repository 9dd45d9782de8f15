import os
import subprocess
import sys
from pathlib import Path

import pytest

import hybrid_rrf


def run(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, text=True, env=os.environ | environment).strip()


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        (
            "import hybrid_rrf, hybrid_rrf.cli.main",
            ("numpy", "langchain", "llama_index", "pydantic"),
        ),
        ("from hybrid_rrf import HybridIndex, evaluate, fuse", ("langchain", "llama_index")),
        (
            "from hybrid_rrf import HybridRRFRetriever as R;"
            "R.from_documents(['a b'], None).invoke('b')",
            ("llama_index", "chromadb", "langchain_community"),
        ),
        (
            "from hybrid_rrf.llama_index import HybridRRFRetriever as R;"
            "R.from_nodes(['a b'], None).retrieve('b')",
            ("langchain", "chromadb"),
        ),
    ],
)
def test_nothing_is_imported_that_is_not_used(program, unwanted):
    assert (
        run(f"{program}; import sys; print([m for m in sys.modules if m.startswith({unwanted})])")
        == "[]"
    )


def test_every_public_name_loads():
    assert all(getattr(hybrid_rrf, name) for name in hybrid_rrf.__all__)


def test_a_missing_extra_gives_the_install_command():
    program = """
import sys
sys.modules["llama_index"] = None
try: import hybrid_rrf.llama_index
except ImportError as error: print(error)
"""
    assert 'pip install ".[llama-index]"' in run(program)


def test_a_separately_installed_adapter_is_found(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", tmp_path, Path(__file__).with_name("plugin")], check=True)
    program = """
from hybrid_rrf import HybridRRFRetriever
from shelf_adapter import Shelf
retriever = HybridRRFRetriever(retrievers=[Shelf(["pump", "pump seal", "fan"])])
print(retriever.search("pump", filter={"length": {"$gt": 4}}).legs)
"""
    assert run(program, PYTHONPATH=str(tmp_path)) == "{'Shelf': ['pump seal']}"


@pytest.mark.parametrize(
    "search",
    [
        "index.search",
        "index.as_retriever().invoke",
        "index.as_llama_index_retriever().retrieve",
    ],
)
def test_a_search_on_an_index_passes_through_at_most_25_files(search, tmp_path):
    program = f"""
import sys, threading, numpy, hybrid_rrf
files = set()
def note(frame, event, _):
    if event == "call" and frame.f_code.co_filename.startswith(hybrid_rrf.__path__[0]):
        files.add(frame.f_code.co_filename)
threading.setprofile(note)
index = hybrid_rrf.HybridIndex({str(tmp_path)!r}, check_model=False)
vectors = enumerate(numpy.random.default_rng(0).normal(size=(10_500, 384)))
index.upsert({{"text": f"seal K-{{n}}", "vector": vector}} for n, vector in vectors)
search = {search}
search("pump")
files.clear()
sys.setprofile(note)
search("why does seal K-7 drip")
print(len(files))
"""
    assert 10 < int(run(program)) <= 25
