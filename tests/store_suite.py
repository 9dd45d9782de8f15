"""What every vector store must do under a hybrid retriever, set up as its tutorial sets it up."""

import uuid

import pytest
from hypothesis import given, settings
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import SimpleVectorStore
from support import LISTS, NESTED, SCALARS, filters, ids, notes, varied_documents

from hybrid_rrf import HybridRRFRetriever, LegError, assign_ids, llama_index
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import passes
from hybrid_rrf.langchain import RankBM25Retriever

TEXTS = {"pump seal": "red", "pump valve": "blue", "fan belt": "blue"}


def named(documents):
    """The documents under ids of the user's own that every store accepts."""
    return [
        Document(d.page_content, id=str(uuid.UUID(int=n, version=5)), metadata=d.metadata)
        for n, d in enumerate(documents)
    ]


def nodes_of(documents):
    return [
        TextNode(
            text=d.page_content,
            metadata=d.metadata,
            excluded_embed_metadata_keys=list(d.metadata),
            **({"id_": d.id} if d.id else {}),
        )
        for d in documents
    ]


def teams(texts=TEXTS):
    return [Document(text, metadata={"team": team}) for text, team in texts.items()]


def texts_of(hits):
    return sorted(hit.text for hit in hits)


class StoreSuite:
    """Subclass this, with `fill`, `remove`, and the `values` that the store can hold."""

    values = SCALARS + LISTS + NESTED

    def fill(self, documents):
        """A new LangChain store or VectorStoreIndex of the documents, embedded by word vectors."""
        raise NotImplementedError

    def empty(self):
        return self.fill([])

    def remove(self, store, id_):
        if hasattr(store, "vector_store"):
            store.delete_nodes([id_], delete_from_docstore=True)
        else:
            store.delete([id_])

    def add(self, store, documents):
        if hasattr(store, "vector_store"):
            store.insert_nodes(nodes_of(documents))
        else:
            store.add_documents(documents, ids=ids(documents))

    def both_ways(self, store, documents, **options):
        legs = {"lexical": RankBM25Retriever.from_documents(documents)}
        yield HybridRRFRetriever(legs | {"semantic": store.as_retriever()}, **options)
        yield HybridRRFRetriever.from_vector_store(store, **options)

    @pytest.mark.parametrize("naming", [list, named, assign_ids], ids=["bare", "named", "assigned"])
    async def test_each_chunk_comes_once_with_both_votes(self, naming):
        documents = naming(teams())
        for retriever in self.both_ways(self.fill(documents), documents):
            for result in (retriever.search("pump seal"), await retriever.asearch("pump seal")):
                assert [hit.text for hit in result] == list(TEXTS)
                assert [len(hit.metadata["rrf_legs"]) for hit in result] == [2, 2, 1]
                assert result[0].metadata["rrf_legs"]["semantic"]["score"] is not None
                assert [key for key in result[2].metadata if "rrf_" not in key] == ["team"]
            [node] = await llama_index.HybridRRFRetriever(
                retriever.retrievers, filters={"team": "red"}
            ).aretrieve("pump")
            assert node.text == "pump seal"

    def test_filters_mean_what_the_evaluator_says(self):
        documents = named(varied_documents(self.values))
        retrievers = list(self.both_ways(self.fill(documents), documents))

        @settings(max_examples=30)
        @given(where=filters)
        def check(where):
            eligible = {d.id for d in documents if passes(parse_filter(where), d.metadata)}
            for retriever in retrievers:
                found = retriever.search("pump", 100, where).legs
                assert set(found["lexical"]) == set(found["semantic"]) == eligible

        check()

    def test_a_rare_tenant_is_found_whole(self):
        documents = named(teams({f"pump part{n}": "blue" if n % 20 else "red" for n in range(300)}))
        for retriever in self.both_ways(self.fill(documents), documents, depth=20):
            for where in ({"team": "red"}, {"team": {"$gt": "green"}}):
                assert len(retriever.search("pump", filter=where).legs["semantic"]) == 15

    def test_a_new_store_has_no_hits_until_its_first_write(self):
        documents = named(teams())
        retrievers = list(self.both_ways(store := self.empty(), documents))
        assert (
            retrievers[1].invoke("pump")
            == retrievers[1].invoke("pump", filter={"team": "red"})
            == []
        )
        assert retrievers[0].search("pump").legs["semantic"] == []
        self.add(store, documents)
        # The retriever of LlamaIndex's simple store lists the nodes of the moment that it was made.
        is_fixed = isinstance(getattr(store, "vector_store", None), SimpleVectorStore)
        for retriever in retrievers[is_fixed:]:
            assert retriever.search("pump seal").legs["semantic"][0] == documents[0].id

    def test_pgvectors_operators_work(self):
        documents = named(teams({"pump a": "Red", "pump b": "green", "pump c": "r_d"}))
        for retriever in self.both_ways(self.fill(documents), documents):
            for test, expected in (
                ({"$like": "%e%"}, "ab"),
                ({"$ilike": "r_d"}, "ac"),
                ({"$not": {"$like": r"r\_d"}}, "ab"),
                ({"$between": ["g", "r_d"]}, "bc"),
            ):
                hits = retriever.search("pump", filter={"team": test})
                assert texts_of(hits) == [f"pump {letter}" for letter in expected]
                assert {len(hit.metadata["rrf_legs"]) for hit in hits} == {2}

    def test_a_copy_without_ids_loses_a_deleted_chunk(self):
        documents = teams({f"pump part{n}": "red" for n in range(8)})
        wrapper, mirror = self.both_ways(store := self.fill(documents), documents)
        self.remove(store, mirror.search("part0")[0].id)
        assert "pump part0" not in [d.page_content for d in wrapper.invoke("part0")]

    def test_another_model_is_an_error(self):
        store = self.fill(named(teams()))
        retriever = HybridRRFRetriever.from_vector_store(store, DeterministicFakeEmbedding(size=32))
        with pytest.raises(LegError, match="check_model=False"):
            retriever.invoke("pump")

    def test_the_store_is_the_record(self):
        *documents, new = named(teams(TEXTS | {"oil can": "red", "gas cap": "red", "hose": "red"}))
        store = self.fill(documents)
        wrapper, mirror = self.both_ways(store, documents)
        assert wrapper.search("seal")[0].id == mirror.search("seal")[0].id == documents[0].id
        self.remove(store, documents[0].id)
        for retriever in (wrapper, mirror):
            assert documents[0].id not in ids(retriever.invoke("seal"))
            assert texts_of(retriever.search("seal").pool) == sorted(
                d.page_content for d in documents[1:]
            )
        assert "out of date" in notes(wrapper.search("seal")[0])
        self.add(store, [new])
        mirror.refresh()
        assert mirror.search("hose").legs["lexical"] == [new.id]
