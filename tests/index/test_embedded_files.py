"""What can happen to an embedded index's folder: read-only use, restores, damage, old releases."""

import os
import random
import re
import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support import P, ids, word_vectors

from hybrid_rrf import HybridIndex, StoreError
from hybrid_rrf.index.stores.folder import tables

RELEASED = Path(__file__).with_name("released_embedded")
DATABASE = "index.sqlite3"

READER = """
import sys
from hybrid_rrf import HybridIndex, StoreError
with HybridIndex(sys.argv[1], None) as index:
    for line in sys.stdin:
        try: print(eval(line), flush=True)
        except StoreError as error: print(error, flush=True)
"""


def set_writable(folder, writable):
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555 | 0o200 * writable)


@contextmanager
def read_only(folder):
    """A function that evaluates code in a process that cannot write to the folder."""
    # Root writes whatever the permissions say, unless it gives that power up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*unprivileged, sys.executable, "-c", READER, folder]
    set_writable(folder, False)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ask(code):
            print(code, file=run.stdin, flush=True)
            return run.stdout.readline().strip()

        yield ask
    set_writable(folder, True)
    assert run.returncode == 0


PUMPS = "sorted(hit.id for hit in index.search('pump'))"


@pytest.mark.parametrize("left", ["closed", "with its log", "with its log but no log index"])
def test_a_read_only_folder_answers_and_refuses_writes(tmp_path, left):
    folder, copy = tmp_path / "built", tmp_path / "an image #1?"
    with HybridIndex(folder, None) as index:
        index.upsert(P[:1])
    with closing(sqlite3.connect(folder / DATABASE, isolation_level=None)) as other:
        if left != "closed":
            other.executescript("BEGIN; SELECT * FROM state")  # keeps the next write in the log
        with HybridIndex(folder, None) as index:
            index.upsert(P[1:])
        shutil.copytree(
            folder, copy, ignore=shutil.ignore_patterns("*-shm") if "but" in left else None
        )
    assert left == "closed" or (copy / f"{DATABASE}-wal").stat().st_size
    with read_only(copy) as ask:
        assert ask(PUMPS) == "['a', 'b']"
        assert "is read-only" in ask("index.upsert(['oil'])")
        assert "is read-only" in ask("index.delete(['a'])")
        assert ask("len(index)") == "3"


def test_a_read_only_reader_follows_a_writer(tmp_path):
    with HybridIndex(tmp_path, None) as index:
        index.upsert(P)
    with read_only(tmp_path) as ask:
        assert ask(PUMPS) == "['a', 'b']"
        for gone, stays_open, left in (("a", False, "['b']"), ("b", True, "[]")):
            set_writable(tmp_path, True)
            index.delete([gone])
            if not stays_open:
                index.close()
            set_writable(tmp_path, False)
            assert ask(PUMPS) == left


def sqlite_backup(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@pytest.mark.parametrize("restore", [sqlite_backup, shutil.copyfile])
@pytest.mark.parametrize("then_write", [None, "the reader", "the writer"])
def test_a_reader_follows_a_restored_backup(tmp_path, restore, then_write):
    folder = tmp_path / "index"
    writer, reader = HybridIndex(folder, word_vectors), HybridIndex(folder, word_vectors)
    writer.upsert(P)
    sqlite_backup(folder / DATABASE, tmp_path / "backup")
    writer.upsert([{"id": "a", "text": "oil"}, {"id": "late", "text": "pump"}])
    writer.delete(["b"])
    assert sorted(ids(reader)) == ["a", "c", "late"]

    restore(tmp_path / "backup", folder / DATABASE)
    expected = {document.id: document.page_content for document in P}
    if then_write:
        (reader if then_write == "the reader" else writer).upsert([{"id": "d", "text": "belt"}])
        expected["d"] = "belt"
    for index in (reader, writer, HybridIndex(folder, word_vectors)):
        assert {chunk.id: chunk.text for chunk in index} == expected
        assert sorted(index.search("pump").legs["lexical"]) == ["a", "b"]


@pytest.mark.parametrize("size", [0, 50, 16384, 40_000])
def test_a_database_that_was_cut_short_is_an_error(tmp_path, size):
    with HybridIndex(tmp_path, None) as index:
        index.upsert(P)
    os.truncate(tmp_path / DATABASE, size)
    for use in (lambda: len(HybridIndex(tmp_path, None)), lambda: index.upsert(["oil"])):
        with pytest.raises(StoreError, match="damaged"):
            use()
    assert (tmp_path / DATABASE).stat().st_size == size


def test_a_crash_while_the_index_is_made_is_not_damage(tmp_path):
    for name in (DATABASE, f"{DATABASE}-new"):
        (tmp_path / name).touch()
    assert len(HybridIndex(tmp_path, None)) == 0


def everything_in(folder):
    index = HybridIndex(folder, None)
    chunks = index._store.find(vectors=True)
    return index.settings, [(c.id, c.text, c.metadata, c.vector.tobytes()) for c in chunks]


def test_a_zeroed_block_is_an_error_or_harmless(tmp_path):
    with HybridIndex(tmp_path, word_vectors) as index:
        index.upsert({"text": "pump " * n**2, "metadata": {"n": n}} for n in range(1, 80, 5))
    whole, expected, errors = (tmp_path / DATABASE).read_bytes(), everything_in(tmp_path), 0
    for start in range(0, len(whole), 512):
        if any(whole[start : start + 512]):
            folder = tmp_path / str(start)
            folder.mkdir()
            (folder / DATABASE).write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
            try:
                assert everything_in(folder) == expected
            except StoreError:
                errors += 1
            shutil.rmtree(folder)
    assert errors > 300


def secrets_in(folder):
    held = b" ".join(path.read_bytes() for path in folder.iterdir())
    return {int(number) for number in re.findall(rb"secret(\d+)x", held)}


@pytest.mark.parametrize("closed_by", ["the writer", "a later process"])
def test_closing_leaves_no_trace_of_deleted_text(tmp_path, closed_by):
    pick, index, onlooker = random.Random(0), HybridIndex(tmp_path, None), HybridIndex(tmp_path)
    index.upsert(
        {
            "id": f"secret{n}x",
            "text": f"secret{n}x " * pick.randrange(5, 200),
            "metadata": {"note": f"secret{n}x"},
        }
        for n in range(1500)
    )
    assert len(onlooker) == 1500 and (tmp_path / "search-cache.npz").exists()
    gone = pick.sample(range(1500), 1000)
    for start in range(0, 1000, 100):
        index.delete([f"secret{n}x" for n in gone[start : start + 100]])
    index.upsert([{"id": "edited", "text": "secret9999x"}])
    index.upsert([{"id": "edited", "text": "public"}])
    shutil.copy(tmp_path / "search-cache.npz", tmp_path / "draft-search-cache.npz")
    (index if closed_by == "the writer" else HybridIndex(tmp_path)).close()

    living = set(range(1500)).difference(gone)
    assert secrets_in(tmp_path) == living
    for reader in (index, onlooker, HybridIndex(tmp_path)):
        assert len(reader) == 501
        assert ids(reader.search(f"secret{min(living)}x"))[0] == f"secret{min(living)}x"


def test_a_reader_catches_up_when_the_list_of_removals_was_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_KEPT_REMOVALS", 0)
    writer, reader = HybridIndex(tmp_path, None), HybridIndex(tmp_path, None)
    writer.upsert(P)
    assert len(reader) == 3
    writer.delete(["a"])
    writer.delete(["b"])
    assert ids(reader) == ["c"]


@pytest.fixture(params=["95ec2b6", "242b568"])
def released(request, tmp_path):
    return shutil.copytree(RELEASED / request.param, tmp_path / "released")


def test_a_released_index_opens_whole_and_ranks_as_a_new_one(released):
    recipe = runpy.run_path(RELEASED / "make.py")
    old, new = HybridIndex(released, recipe["hashed"]), HybridIndex(None, recipe["hashed"], k1=1.5)
    recipe["fill"](new)
    queries = ["RT450B", "RT-450-B", "Kuehler", "12500", "pump 8", "oil", "belt", "zanzibar"]
    for _ in ("as it was written", "after a write and a close"):
        assert list(old) == list(new)
        for where in (None, {"tags": 1}, {"ref_doc_id": "manual"}):
            for query in queries:
                assert old.search(query, filter=where) == new.search(query, filter=where)
        for index in (old, new):
            index.upsert([{"id": "9", "text": "oil pump"}])
            index.close()
        old = HybridIndex(released, recipe["hashed"])
    assert not any(b"zanzibar" in path.read_bytes() for path in released.iterdir())


def test_a_released_index_opens_read_only(released):
    with read_only(released) as ask:
        assert ask("len(index), index.search('oil')[0].id") == "(1013, '7')"


def test_a_zeroed_block_in_a_released_index_is_an_error(released):
    whole = (released / DATABASE).read_bytes()
    start = whole.index(b"pumps 500") // 512 * 512
    (released / DATABASE).write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
    with pytest.raises(StoreError, match="damaged"):
        len(HybridIndex(released, None))


@pytest.mark.parametrize("commit", ["95ec2b6", "242b568"])
def test_writing_a_released_indexs_chunks_again_adds_no_duplicates(commit, tmp_path):
    recipe = runpy.run_path(RELEASED / "make.py")
    folder = shutil.copytree(RELEASED / f"{commit}-derived", tmp_path / "released")
    index, chunks = HybridIndex(folder, recipe["hashed"]), recipe["without_ids"]()
    before = {chunk.id: chunk.metadata for chunk in index}
    assert len(before) == len(chunks)
    written = index.upsert(chunks)
    assert sorted(chunk.id for chunk in index) == sorted(written)
    if commit == "242b568":
        renamed = [metadata for id_, metadata in before.items() if id_ not in written]
        assert renamed == [chunk["metadata"] for chunk in chunks[4:8]]
