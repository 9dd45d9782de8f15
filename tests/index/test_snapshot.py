"""The structures in memory: masks, reuse of analysed text, and what readers wait for."""

import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KEYS, LISTS, NESTED, SCALARS, P, filters, ids, word_vectors

from hybrid_rrf import HybridIndex
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import WHOLE_VALUE_TESTS, Condition, typed
from hybrid_rrf.index.stores.memory import masks, snapshot
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.lexical import bm25

ODD = [None, [], [None], [[1]], [""], {}, float("nan"), float("inf"), "2024-13-01T00:00Z", "a\0"]
VALUES = st.sampled_from(SCALARS + LISTS + NESTED + ODD) | st.lists(st.sampled_from(SCALARS))
WHOLE_VALUE_FILTERS = st.builds(
    Condition,
    st.sampled_from(KEYS),
    st.sampled_from(sorted(WHOLE_VALUE_TESTS)),
    st.sampled_from(["", "e", "RE", "01-31T"]).map(typed),
)


@settings(max_examples=200)
@given(
    st.lists(st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES), max_size=8), max_size=4),
    st.lists(filters.map(parse_filter) | WHOLE_VALUE_FILTERS, min_size=2, max_size=6),
)
def test_a_mask_is_what_the_filter_means(batches, wheres):
    store, states = MemoryStore(), []
    for batch in batches:
        store.write([Chunk(str(n), "", metadata) for n, metadata in enumerate(batch)], None)
        states.append(store.view())
        states[-1].select(None, wheres[0])  # one filter's keys grow with the writes
    for state in states:
        chunks = list(state.chunks(state.select(None, None), vectors=False))
        for where in filter(None, wheres):
            passing = [chunk.id for chunk in chunks if where.matches(chunk.fields)]
            assert state.table.ids_of(state.select(None, where)) == passing


@pytest.mark.parametrize("op", ["$eq", "$contains", "$gt", "$gte", "$lt", "$lte"])
def test_every_operand_against_every_value(op):
    index, values = HybridIndex(embedding=None), SCALARS + [[value] for value in SCALARS] + ODD
    for n, value in enumerate(values):
        index.upsert([{"id": str(n), "text": "", "metadata": {"x": value}}])
        index.get(filter={"$or": [{"x": {"$gt": 0}}, {"x": {"$gt": ""}}]})  # sorts bit by bit
    for operand in (value for value in SCALARS if op == "$eq" or not isinstance(value, bool)):
        where = parse_filter({"x": {op: operand}})
        assert ids(index.get(filter=where)) == [c.id for c in index if where.matches(c.fields)]


@contextmanager
def held_up(monkeypatch, owner, name, work):
    """Run `work` on another thread, which stops at its first call of a function meanwhile."""
    reached, go_on, function = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*arguments):
        if not reached.is_set():
            reached.set()
            assert go_on.wait(30), "a reader waited for this thread"
        return function(*arguments)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(owner, name, waiting)
        future = pool.submit(work)
        assert reached.wait(30)
        try:
            yield
        finally:
            go_on.set()
        future.result()


def test_the_first_filter_on_a_key_holds_up_nothing_else(monkeypatch):
    index = HybridIndex(embedding=None)
    index.upsert(P)
    assert ids(index.get(filter={"team": "red"})) == ["a"]
    with held_up(monkeypatch, masks, "_indexed", lambda: index.get(filter={"groups": "hr"})):
        index.upsert([{"id": "d", "text": "", "metadata": {"team": "blue", "groups": ["hr"]}}])
        assert ids(index.get(filter={"team": "blue"})) == ["b", "c", "d"]
    assert ids(index.get(filter={"groups": "hr"})) == ["d"]


def many(word, count=1200):
    return [{"id": str(n), "text": f"{word} part{n}", "metadata": {"n": n}} for n in range(count)]


REBUILDS = {
    "a large write": lambda index, folder: index.upsert(many("fans", 2500)),
    "another language": lambda index, folder: HybridIndex(folder, word_vectors, language="none"),
}


@pytest.mark.parametrize("rebuild", REBUILDS)
def test_readers_neither_wait_for_a_writers_analysis_nor_repeat_it(tmp_path, monkeypatch, rebuild):
    writer, reader = HybridIndex(tmp_path, word_vectors), HybridIndex(tmp_path, word_vectors)
    writer.upsert(many("pumps"))
    assert len(reader) == 1200
    with held_up(monkeypatch, bm25._Words, "analysed", lambda: REBUILDS[rebuild](writer, tmp_path)):
        for index in (writer, reader):
            assert index.search("pump").legs["lexical"]
    monkeypatch.delattr(bm25._Words, "analysed")
    for index in (writer, reader):
        assert not index.search("pump").legs["lexical"]
        assert index.search("part1100").legs["lexical"][0] == "1100"


def test_text_that_is_carried_over_scores_as_if_analysed_afresh(tmp_path, monkeypatch):
    """Rows come from the cache into a reader that has its own, and are then compacted."""
    monkeypatch.setattr(snapshot, "_TOLERATED_DEAD_BYTES", 0)
    writer, reader = HybridIndex(tmp_path, None), HybridIndex(tmp_path, None)
    writer.upsert([*P, *many("pump seal")])
    assert len(reader) == 1203
    writer.upsert(many("seal seal fan", 2000)[600:])
    writer.delete(["700"])
    assert len(reader) == 2002
    writer.delete(filter={"n": {"$gt": 900}})
    fresh = HybridIndex(embedding=None)
    fresh.upsert(writer)
    for index in (writer, reader, HybridIndex(tmp_path)):
        for query in ("pump", "seal fan", "part700", "part800 belt"):
            assert index.search(query) == fresh.search(query)
    assert len(reader._store.view().alive) == len(reader)


def test_a_write_brings_the_keys_in_use_up_to_date(monkeypatch):
    index = HybridIndex(embedding=None)
    index.upsert(many("pump", 10))
    index.get(filter={"n": 1})
    index.upsert(many("fan", 20))
    monkeypatch.delattr(masks, "_indexed")
    assert ids(index.get(filter={"n": 15})) == ["15"]


@pytest.mark.parametrize("large", ["text", "metadata"])
def test_rewriting_a_large_chunk_does_not_grow_memory(large):
    index = HybridIndex(embedding=None)
    index.upsert(P)
    tracemalloc.start()
    try:
        for n in range(120):
            filler = f"{n:03}{' ' * 197}" * 1000
            part = filler if large == "text" else {"note": filler}
            index.upsert([{"id": "large", "text": "pump", large: part}])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6_000_000  # the 120 editions take 24 MB


def test_a_write_leaves_its_callers_list_alone():
    chunks = [Chunk("a", "pump")]
    MemoryStore().write(chunks, None)
    assert chunks == [Chunk("a", "pump")]


def test_an_emptied_index_takes_vectors_of_another_size(tmp_path):
    size = [2]

    def ones(texts):
        return [[1.0] * size[0] for _ in texts]

    writer, reader = HybridIndex(tmp_path, ones), HybridIndex(tmp_path, ones)
    writer.upsert(P)
    assert len(reader) == 3
    writer.delete(ids(P))
    size[0] = 3
    HybridIndex(tmp_path, ones).upsert(P[:1])
    assert ids(reader) == ["a"]


ON_MACOS = """
import sys
import numpy as np
import hybrid_rrf.lexical.bm25, hybrid_rrf.core.concurrency
sys.platform, real = "darwin", sys.platform
import hybrid_rrf.index.stores.memory.vectors
sys.platform = real
from hybrid_rrf import HybridIndex
vectors = np.load(sys.argv[2])
index = HybridIndex(sys.argv[1], lambda texts: vectors[list(map(int, texts))])
index.upsert([{"id": "0", "text": "0", "metadata": {"written": "on macOS"}}])
print(*index.search("5").legs["semantic"], "faiss" in sys.modules)
"""


def test_macos_searches_the_same_folder_exactly_and_without_faiss(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(11_000, 16))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.save(tmp_path / "vectors.npy", vectors)
    index = HybridIndex(tmp_path / "index", lambda texts: vectors[list(map(int, texts))])
    index.upsert(({"id": str(n), "text": str(n)} for n in range(11_000)), progress=False)
    command = [sys.executable, "-c", ON_MACOS, tmp_path / "index", tmp_path / "vectors.npy"]
    *found, loaded_faiss = subprocess.check_output(command, text=True).split()
    assert found == [str(n) for n in np.argsort(-vectors @ vectors[5])[:100]]
    assert loaded_faiss == "False"
    assert index.search("0")[0].metadata["written"] == "on macOS"
