import tempfile
from dataclasses import replace

import lancedb
import pytest
from backends.filled import (
    UNEQUAL,
    check_arguments,
    check_metric,
    check_pushdown,
    chunks_with,
    documents_of,
    index_of,
    node_of,
    numbered,
)
from hypothesis import given, settings
from lancedb.index import BTree, IvfFlat
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.vector_stores.lancedb import LanceDBVectorStore
from store_suite import StoreSuite, named, nodes_of, teams
from support import LISTS, NESTED, SCALARS, filters
from words_suite import WordsSuite

from hybrid_rrf import HybridRRFRetriever, StoreError, create_text_index
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, QUERY, BackendContract
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.langchain import RankBM25Retriever

pytestmark = pytest.mark.filterwarnings("ignore:table_names")


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    def filled(chunks=CHUNKS, **options):
        store = LanceDBVectorStore(uri=str(tmp_path_factory.mktemp("lance")), **options)
        return index_of(store, map(node_of, chunks))

    return filled


def of_type(kind):
    return [value for value in SCALARS if type(value) is kind]


@pytest.fixture(scope="module", params=[{}, {"vector_column_name": "embedding", "text_key": "t"}])
def backend(request, filled):
    return backend_for(filled(**request.param))


class TestContract(BackendContract):
    pass


class TestContractWithATextIndex(BackendContract):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, filled):
        index = filled(CHUNKS[:60], text_key="t")
        create_text_index(index)
        index.insert_nodes(list(map(node_of, CHUNKS[60:])))  # which the text index does not cover
        return backend_for(index)


class TestLlamaIndex(StoreSuite):
    values = of_type(str)  # a key holds one type

    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path):
        self.folder = tmp_path

    def fill(self, documents):
        return index_of(LanceDBVectorStore(tempfile.mkdtemp(dir=self.folder)), nodes_of(documents))

    def remove(self, store, id_):
        store.vector_store.table.delete(f"id = '{id_}'")  # delete_nodes writes SQL that is refused


@pytest.fixture(
    scope="module",
    params=[
        of_type(str),
        of_type(int),
        [*of_type(float), 2.0**60],
        [True, False],
        LISTS[:1],
        NESTED[:1],
    ],
)
def varied(request, filled):
    chunks = chunks_with([{}, {"a.b": None}, *({"x": x} for x in request.param)])
    return backend_for(filled(chunks, flat_metadata=False)), chunks


@settings(max_examples=40)
@given(source=filters)
def test_no_filter_drops_an_eligible_chunk(varied, source):
    check_pushdown(*varied, source)


def test_each_plain_test_is_exact_on_each_type(filled):
    columns = [of_type(str), of_type(int), [1.0, 1.5, 2.0**60], [True, False]]
    rows = [{f"k{n}": value} for n, values in enumerate(columns) for value in values]
    chunks = chunks_with(rows)
    backend = backend_for(filled(chunks))
    tests = [
        1,
        1.5,
        True,
        "1",
        2**60 + 1,
        {"$ne": 1},
        {"$lt": 1.5},
        {"$gt": "1"},
        {"$exists": False},
    ]
    assert all(check_pushdown(backend, chunks, {f"k{n}": t}) for n in range(4) for t in tests)


def test_keys_values_and_ids_stay_text(filled):
    texts = ["o'b", "''", "\\'", "a\\", "' OR 1=1 --", '"', "%", "a\nb", "`"]
    chunks = chunks_with([{text: text, "Team": text} for text in texts])
    backend = backend_for(filled([replace(chunk, id=chunk.metadata["Team"]) for chunk in chunks]))
    for text in texts:
        assert backend.nearest(QUERY, 50, parse_filter({"Team": text})).ids == [text]
        assert backend.nearest(QUERY, 50, parse_filter({text: text})).ids == [text]
        assert [chunk.id for chunk in backend.get([text, "\ud800"])] == [text]


@pytest.mark.parametrize("distance", ["l2", "cosine", "dot"])
def test_an_index_sets_the_metric_and_reaches_the_count(filled, distance):
    store = filled(UNEQUAL, nprobes=4, refine_factor=2).vector_store
    backend, query = backend_for(store), VectorStoreQuery(QUERY.tolist(), 120)
    store.table.create_index("vector", config=IvfFlat(distance, num_partitions=4, sample_rate=16))
    check_metric(backend, store.query(query).ids)
    store.nprobes = 1
    assert len(store.query(query).ids) < len(backend.nearest(QUERY, 120, None).ids) == 120
    assert set(backend.nearest(QUERY, 9, parse_filter({"n": {"$lt": 9}})).ids) == numbered(range(9))


def both_legs_find(leg):
    legs = {"lexical": RankBM25Retriever.from_documents(documents_of(CHUNKS)), "semantic": leg}
    found = HybridRRFRetriever(legs).search("text").legs
    assert set(found["lexical"]) == set(found["semantic"])
    return set(found["semantic"])


def test_a_where_clause_binds_bm25(filled):
    index, own = filled(), {"where": "metadata.team = 'x' OR metadata.n IN (5, 70) -- a comment"}
    check_arguments(backend_for(index), own, numbered([5, 70]))
    assert both_legs_find(index.as_retriever(vector_store_kwargs=own)) == numbered([5, 70])


def test_metadata_filters_that_the_store_gets_wrong_work(filled):
    index, small = filled(), MetadataFilter(key="n", value=5, operator="<")
    quoted = MetadataFilter(key="team", value="o'blue")
    for part, allowed in [
        (quoted, [1, 4]),
        (MetadataFilters(filters=[quoted], condition="not"), [0, 2, 3]),
        (MetadataFilter(key="n", value=[0, 1], operator="nin"), [2, 3, 4]),
        (MetadataFilter(key="team", value="re", operator="contains"), [0, 3]),
    ]:
        leg = index.as_retriever(filters=MetadataFilters(filters=[small, part]))
        assert both_legs_find(leg) == numbered(allowed)


def test_another_connections_writes_are_seen_and_only_they_are_read(filled):
    store = filled(CHUNKS[:4]).vector_store
    backend, other = backend_for(store), lancedb.connect(store.uri).open_table("vectors")
    version, stamps = backend.version(), backend.stamps()
    other.delete(f"id = '{CHUNKS[0].id}'")
    other.update(f"id = '{CHUNKS[1].id}'", {"text": "edited"})
    assert [chunk.text for chunk in backend.get([CHUNKS[0].id, CHUNKS[1].id])] == ["edited"]
    assert backend.version() != version
    assert {id_ for id_, _ in backend.stamps().items() ^ stamps.items()} == numbered([0, 1])


def test_a_table_that_is_made_again_counts_as_changed(filled):
    store = filled(CHUNKS[:2]).vector_store
    backend = backend_for(store)
    version, stamps = backend.version(), backend.stamps()
    store.client.drop_table("vectors")
    LanceDBVectorStore(store.uri).add([node_of(replace(c, text="x" * 999)) for c in CHUNKS[:2]])
    assert backend.version() != version
    assert not backend.stamps().items() & stamps.items()


def test_a_version_that_the_user_checked_out_is_kept(filled):
    store = filled(CHUNKS[:2]).vector_store
    store.add([node_of(CHUNKS[2])])
    store.table.checkout(1)
    assert list(backend_for(store).scan()) == CHUNKS[:2]


def test_a_node_that_was_added_twice_is_served_once_as_last_written(filled):
    index = filled([])
    retriever = HybridRRFRetriever.from_vector_store(index, max_staleness=0)
    for text in ("first", "edited"):
        index.insert_nodes(nodes_of(documents_of([replace(CHUNKS[0], text=text)])))
    assert [hit.text for hit in retriever.search("first")] == ["edited"]


class TestWords(TestLlamaIndex, WordsSuite):
    def fill(self, documents):
        create_text_index(index := super().fill(documents))
        return index

    def empty(self):
        return super().fill([])

    def reopened(self, store):
        return index_of(LanceDBVectorStore(store.vector_store.uri, mode="append"), [])

    def test_an_index_is_made_once_and_only_on_request(self):
        with pytest.raises(StoreError, match="no table yet"):
            create_text_index(self.empty())
        index = super().fill(named(teams()))
        assert HybridRRFRetriever.from_vector_store(index).search("pump").lexical == "memory"
        for _ in range(2):
            create_text_index(index)
            assert HybridRRFRetriever.from_vector_store(index).search("pump").lexical == "store"
            assert index.vector_store.table.version == 2

    @pytest.mark.parametrize(("query_type", "count"), [("fts", 2), ("hybrid", 3)])
    def test_a_leg_that_searches_text_changes_no_schema(self, query_type, count):
        store = LanceDBVectorStore(str(self.folder), query_type=query_type)
        leg = index_of(store, nodes_of(named(teams()))).as_retriever()
        found = HybridRRFRetriever([leg]).search("pump seal")
        assert (found[0].text, len(found), store.table.version) == ("pump seal", count, 1)


def test_an_edit_that_keeps_a_rows_address_is_seen(filled):
    index = filled(CHUNKS[:4])
    table = index.vector_store.table
    table.create_index("id", config=BTree())
    retriever = HybridRRFRetriever.from_vector_store(index, max_staleness=0, check_model=False)
    edit = table.merge_insert("id").when_matched_update_all()
    edit.execute([{"id": CHUNKS[1].id, "text": "edited"}])
    assert retriever.search("edited").legs["lexical"] == [CHUNKS[1].id]


def test_a_handle_that_does_not_tell_its_version_is_not_trusted(filled):
    store = filled(CHUNKS[:2]).vector_store
    lancedb.connect(store.uri).open_table("vectors").delete(f"id = '{CHUNKS[0].id}'")
    del store.table._checkout_version  # as before LanceDB 0.34
    assert list(backend_for(store).scan()) == CHUNKS[1:2]
