import multiprocessing
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from support import KEYS, SCALARS, Counting, P, filters, ids, word_vectors

from hybrid_rrf import HybridIndex, StoreError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.index.stores.folder import cache
from hybrid_rrf.lexical.bm25 import Lexicon

WORDS = st.lists(st.sampled_from(["pump", "seal", "fan", "K-7", "水泵"]), max_size=4).map(" ".join)
IDS = st.sampled_from("abcdefgh")


class AgainstADictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.model = tempfile.mkdtemp(), {}
        self.index = HybridIndex(self.folder, word_vectors)
        self.onlooker = HybridIndex(self.folder, word_vectors)

    def passing(self, where):
        parsed = parse_filter(where)
        return {i for i, row in self.model.items() if not parsed or parsed.matches(row["metadata"])}

    @rule(
        rows=st.dictionaries(
            IDS, st.tuples(WORDS, st.dictionaries(st.sampled_from(KEYS), st.sampled_from(SCALARS)))
        )
    )
    def upsert(self, rows):
        records = {
            i: {"id": i, "text": text, "metadata": metadata} for i, (text, metadata) in rows.items()
        }
        self.index.upsert(records.values())
        self.model |= records

    @rule(named=st.lists(IDS), where=st.none() | filters)
    def delete(self, named, where):
        gone = self.passing(where).intersection(named)
        assert self.index.delete(named, where) == len(gone)
        self.model = {i: row for i, row in self.model.items() if i not in gone}

    @rule()
    def reopen(self):
        self.index.close()
        self.index = HybridIndex(self.folder, word_vectors)

    @rule(query=WORDS.filter(bool), where=st.none() | filters)
    def search(self, query, where):
        fresh = HybridIndex(embedding=word_vectors)
        fresh.upsert(self.model.values())
        eligible, words = self.passing(where), set(query.split())
        for index in (self.index, self.onlooker):
            result = index.search(query, filter=where)
            assert set(result.legs["semantic"]) == eligible
            assert set(result.legs["lexical"]) == {
                i for i in eligible if words & set(self.model[i]["text"].split())
            }
            assert all(hit.text == self.model[hit.id]["text"] for hit in result)
            assert (
                result.fusion.lists["lexical"].scores
                == fresh.search(query, filter=where).fusion.lists["lexical"].scores
            )

    def teardown(self):
        self.index.close()
        self.onlooker.close()
        shutil.rmtree(self.folder)


TestAgainstADictionary = AgainstADictionary.TestCase
TestAgainstADictionary.settings = settings(max_examples=40, stateful_step_count=25)

WRITER = """
import sys
from hybrid_rrf import HybridIndex
def constant(texts): return [[1.0, len(text)] for text in texts]
index, name = HybridIndex(sys.argv[1], constant), sys.argv[2]
for batch in range(int(sys.argv[3]), int(sys.argv[4])):
    place = {"source": name, "batch": batch}
    row = {"text": f"pump {batch}", "metadata": place}
    rows = [row | {"id": f"{name}/{batch % 2}/{n}"} for n in range(150)]
    index.upsert([*rows, {"id": f"{name}/log/{batch}", "text": "pump log"}], replace_sources=True)
    print(batch, flush=True)
"""


def constant(texts):
    return [[1.0, len(text)] for text in texts]


def start_writer(folder, name, first, last):
    command = [sys.executable, "-c", WRITER, folder, name, str(first), str(last)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def batch_in(index):
    """The one whole batch that both legs hold."""
    result = index.search("pump", k=10_000)
    assert set(result.legs["lexical"]) == set(result.legs["semantic"])
    batches = [hit.metadata["batch"] for hit in result if "batch" in hit.metadata]
    assert batches == batches[:1] * 150
    assert {hit.id for hit in result if "log" in hit.id} == {
        f"w/log/{n}" for n in range(batches[0] + 1)
    }
    return batches[0]


def test_a_writer_that_is_killed_loses_nothing(tmp_path):
    reader, pick, batch = HybridIndex(tmp_path, constant), random.Random(0), -1
    for _ in range(24):
        with start_writer(tmp_path, "w", batch + 1, 10**9) as writer:
            try:
                acknowledged = [writer.stdout.readline()]
                batch_in(reader)
                time.sleep(pick.uniform(0, 0.05))
            finally:
                writer.kill()
            acknowledged += writer.stdout.readlines()
        batch = batch_in(reader)
        assert batch - int(acknowledged[-1]) in (0, 1)
        with HybridIndex(tmp_path, constant) as reopened:
            assert batch_in(reopened) == batch


def test_writers_queue_even_to_create_the_index(tmp_path):
    for writer in [start_writer(tmp_path / "new", name, 0, 15) for name in "uvw"]:
        writer.communicate()
        assert writer.returncode == 0
    assert len(HybridIndex(tmp_path / "new", constant)) == 3 * (150 + 15)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_workers(tmp_path, on_disk):
    index = HybridIndex(tmp_path if on_disk else None, word_vectors)

    def work(name):
        for n in range(20):
            index.upsert(
                [
                    {"id": f"{name}{n}{half}", "text": "pump", "metadata": {"by": name}}
                    for half in "ab"
                ]
            )
            legs = (
                index.as_retriever(depth=1000, timeout=60).search("pump", filter={"by": name}).legs
            )
            assert len(legs["lexical"]) == len(legs["semantic"]) == 2 * (n + 1)

    index.as_retriever()  # a child must not be forked halfway through an import
    with ThreadPoolExecutor() as pool:
        threads = pool.map(work, "tuv")
        children = [
            multiprocessing.get_context("fork").Process(target=work, args=name) for name in "xy"
        ]
        for child in children:
            child.start()
        list(threads)
    for child in children:
        child.join(120)
        assert child.exitcode == 0
    assert len(index) == 40 * (5 if on_disk else 3)


def test_a_full_disk_leaves_the_index_as_it_was(tmp_path):
    program = """
import resource, sys
from hybrid_rrf import HybridIndex, StoreError
index = HybridIndex(sys.argv[1], None)
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
try: index.upsert((f"pump {n} " * 100 for n in range(3000)), replace={"team": "red"})
except StoreError as error: print(len(index), error)
"""
    HybridIndex(tmp_path, None).upsert(P)
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.startswith("3 ") and "free space" in output
    assert ids(HybridIndex(tmp_path, None).search("pump")) == ["a", "b"]


def test_an_interrupted_write_in_memory_leaves_no_trace(monkeypatch):
    index = HybridIndex(embedding=word_vectors)
    index.upsert(P)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Lexicon, "plus", lambda *_: 1 / 0)
        index.upsert([{"id": "a", "text": "lost"}, {"id": "x", "text": "lost"}])
    index.upsert([{"id": "y", "text": "oil"}, {"id": "z", "text": "oil"}])
    assert [chunk.text for chunk in index.get(["a", "x", "y"])] == ["pump seal", "oil"]


def test_an_interrupted_write_to_a_file_leaves_no_trace(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    index = HybridIndex(tmp_path, None)
    index.upsert(P)
    assert ids(index.get(filter={"team": "red"})) == ["a"]
    for step in ((Lexicon, "plus"), (Future, "result"), (cache, "save")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*step, interrupt)
            fill(index, "lost", 5000)
        assert len(index) == len(HybridIndex(tmp_path)) == 3
    index.upsert([{"id": "d", "text": "oil", "metadata": {"team": "red"}}])
    assert ids(index.get(filter={"team": "red"})) == ["a", "d"]


def test_nested_metadata_comes_back_as_it_went_in(tmp_path):
    metadata = {
        "a": {"b": [1, 1.0, True, None, {"c": "é\0"}], "e": {}},
        "big": 10**30,
        "none": None,
    }
    HybridIndex(tmp_path, None).upsert([{"id": "a", "text": "pump\0", "metadata": metadata}])
    [chunk] = HybridIndex(tmp_path)
    assert (chunk.text, repr(chunk.metadata)) == ("pump\0", repr(metadata))


def test_settings_survive_reopening(tmp_path):
    earlier = HybridIndex(tmp_path, None)
    earlier.upsert(["die Häuser", "ein Hund im Haus"])
    assert len(earlier.search("Haus")) == 1
    changed = HybridIndex(tmp_path, language="german", k1=2, b=0.3).search("Haus")
    assert len(changed) == 2
    assert HybridIndex(tmp_path).search("Haus") == earlier.search("Haus") == changed


def test_another_model_is_an_error_until_the_index_is_reembedded(tmp_path):
    earlier = HybridIndex(tmp_path, word_vectors)
    earlier.upsert(P)
    with pytest.raises(ValueError, match=r"'word_vectors'.*'constant'.*reembed=True"):
        HybridIndex(tmp_path, constant)
    with pytest.raises(ValueError, match=r"'word_vectors'.*MiniLM"):
        HybridIndex(tmp_path)
    with pytest.raises(StoreError, match="embedding=None"):
        HybridIndex(tmp_path, None).upsert(["oil"])
    with pytest.raises(ZeroDivisionError):
        HybridIndex(tmp_path, lambda texts: 1 / 0, reembed=True)
    assert len(earlier.search("seal")) == 3

    assert len(HybridIndex(tmp_path, constant, reembed=True).search("seal")) == 3
    HybridIndex(tmp_path, unused := Counting(), reembed=True)
    HybridIndex(tmp_path, unused, reembed=True)
    assert len(unused.calls) == 2
    with pytest.raises(StoreError, match="Open it again"):
        earlier.upsert(["oil"])


def test_what_is_not_an_index_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(StoreError, match="not a hybrid-rrf index"):
            HybridIndex(path, None)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    (tmp_path / "index.sqlite3").write_text("not a database " * 20)
    with pytest.raises(StoreError, match="not a database"):
        HybridIndex(tmp_path, None)


def test_a_newer_format_is_refused(tmp_path):
    HybridIndex(tmp_path, None).close()
    with closing(sqlite3.connect(tmp_path / "index.sqlite3")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match=r"version 2.*Upgrade"):
        HybridIndex(tmp_path, None)


def fill(index, word, count=1200):
    index.upsert({"id": str(n), "text": f"{word} part{n}"} for n in range(count))


@pytest.mark.parametrize("harm", ["none", "deleted", "truncated", "flipped", "foreign"])
def test_the_cache_is_checked_against_the_record(tmp_path, harm):
    index, file = HybridIndex(tmp_path / "a", word_vectors), tmp_path / "a" / "search-cache.npz"
    fill(index, "pump")
    index.delete(["0", "7", "1199"])
    index.upsert([{"id": "8", "text": "pump oil"}])
    data = file.read_bytes()
    if harm == "foreign":
        fill(HybridIndex(tmp_path / "b", word_vectors), "fan")
        data = (tmp_path / "b" / file.name).read_bytes()
    third = len(data) // 3
    harmed = {"truncated": data[:third], "flipped": data[:third] + bytes(200) + data[third + 200 :]}
    file.unlink() if harm == "deleted" else file.write_bytes(harmed.get(harm, data))
    reopened = HybridIndex(tmp_path / "a", word_vectors)
    for query in ("pump oil", "part7", "part900"):
        assert reopened.search(query) == index.search(query)


def test_a_reader_that_slept_through_many_edits_catches_up(tmp_path):
    writer, reader = HybridIndex(tmp_path, None), HybridIndex(tmp_path, None)
    fill(writer, "pump", 11_000)
    assert len(reader) == 11_000
    writer.delete(map(str, range(3, 11_000)))
    assert ids(reader.search("pump")) == ids(writer.search("pump")) == ["0", "1", "2"]


def test_an_index_that_was_replaced_takes_no_write(tmp_path):
    old = HybridIndex(tmp_path / "index", None)
    old.upsert(P)
    shutil.rmtree(tmp_path / "index")
    HybridIndex(tmp_path / "index", None)
    with pytest.raises(StoreError, match="has been replaced"):
        old.upsert(["lost"])


def test_a_writer_that_is_killed_just_after_its_commit_hides_nothing(tmp_path):
    program = """
import os, sys, time
from hybrid_rrf import HybridIndex
from hybrid_rrf.index.stores.folder import database, tables
write = tables.write
tables.write = lambda *arguments: (write(*arguments), time.sleep(0.3))
database.empty_log = lambda connection: os._exit(9)
HybridIndex(sys.argv[1], None).delete(["a"])
"""
    reader = HybridIndex(tmp_path, None)
    reader.upsert(P)
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == 9
    assert ids(reader.search("pump")) == ["b"]


def test_chromas_swap_of_sqlite3_for_pysqlite3(tmp_path):
    pytest.importorskip("pysqlite3")
    swap = "import sys, pysqlite3; sys.modules['sqlite3'] = sys.modules.pop('pysqlite3')"
    command = [sys.executable, "-c", swap + WRITER, tmp_path / "new"]
    writers = [subprocess.Popen([*command, name, "0", "15"]) for name in "uvw"]  # which must queue
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(HybridIndex(tmp_path / "new", constant)) == 3 * (150 + 15)
