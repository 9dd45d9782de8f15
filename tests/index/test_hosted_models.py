"""Hosted models limit a batch, and refuse a blank text or a long one."""

import pytest
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from support import P, WordEmbeddings, fixed, ids, new_collection, word_vectors

from hybrid_rrf import HybridIndex, HybridRRFRetriever, llama_index
from hybrid_rrf.langchain import RankBM25Retriever


class BadRequestError(Exception):
    pass


class Strict(WordEmbeddings):
    def __init__(self):
        self.requests, self.is_down = 0, False

    def embed_documents(self, texts):
        self.requests += 1
        if self.is_down or len(texts) > 16 or not all(0 < len(t.strip()) < 100 for t in texts):
            raise BadRequestError("400")
        return word_vectors(texts)

    def embed_query(self, text):
        return self.embed_documents([text])[0]


MANY = [Document(f"pump part{n}", id=f"d{n}") for n in range(64)]


def test_batch_size_limits_every_request():
    retriever = HybridRRFRetriever.from_documents(MANY, Strict(), batch_size=16)
    answers = retriever.batch([d.page_content for d in MANY])
    assert [hits[0].id for hits in answers] == ids(MANY)
    with pytest.raises(ValueError, match="batch_size must be"):
        HybridIndex(batch_size=0)


def test_the_models_error_says_which_size_it_took():
    with pytest.raises(BadRequestError, match=r"400.*batch_size=16"):
        HybridIndex(None, Strict()).upsert(MANY)


def test_the_models_error_names_the_chunk_that_it_refused():
    index = HybridIndex(None, Strict(), batch_size=16)
    with pytest.raises(BadRequestError, match=r"400.*refused the chunk 'long'"):
        index.upsert([*MANY[:21], Document("word " * 50, id="long"), *MANY[21:]])
    assert len(index) == 0


def test_an_outage_blames_no_chunk_and_costs_one_more_request():
    model = Strict()
    model.is_down = True
    with pytest.raises(BadRequestError, match=r"^400$"):
        HybridIndex(None, model).upsert(MANY)
    assert model.requests == 2


@pytest.mark.parametrize("in_chroma", [False, True])
def test_a_blank_chunk_is_stored_but_never_sent_and_comes_last(in_chroma):
    model = Strict()
    index = (
        HybridIndex.from_chroma(new_collection(), model) if in_chroma else HybridIndex(None, model)
    )
    index.upsert([Document(" \n", id="first")])
    index.upsert([Document("", id="second"), *P])
    assert len(index) == 5
    for query in ("pump", "unrelated", "opera"):
        assert sorted(ids(index.search(query))[3:]) == ["first", "second"]
        assert sorted(ids(index.as_retriever(k=3).invoke(query))) == ids(P)


def test_a_blank_chunk_in_a_users_store_does_not_outrank_text():
    store = InMemoryVectorStore.from_documents([Document("", id="blank"), *P], WordEmbeddings())
    for query in ("opera", "ballet", "jazz"):
        for method in ("rrf", "minmax"):
            retriever = HybridRRFRetriever([store.as_retriever()], k=2, method=method)
            assert "blank" not in ids(retriever.invoke(query))


def test_blank_hits_of_any_leg_come_after_the_text_of_every_leg():
    blanks = fixed(*(Document(" ", id=f"blank{n}") for n in range(120)))
    for rerank in (None, lambda _, texts: list(map(len, texts))):
        retriever = HybridRRFRetriever([blanks, blanks | list, fixed("a", "b")], k=3, rerank=rerank)
        assert ids(retriever.invoke("q")) == ["a", "b", "blank0"]


def test_a_chunk_with_no_text_is_found_by_its_title_or_its_own_vector():
    titled = HybridIndex(None, Strict(), search_metadata=["title"])
    titled.upsert([Document("", id="photo", metadata={"title": "gasket"}), *P])
    images = HybridIndex(None, Strict(), check_model=False)
    images.upsert([{"id": "photo", "text": "", "vector": word_vectors(["gasket"])[0]}, *P])
    assert titled.search("gasket")[0].id == images.search("gasket")[0].id == "photo"


@pytest.mark.parametrize("query", ["", " \n"])
async def test_a_blank_query_finds_nothing_and_is_never_sent(query):
    store = InMemoryVectorStore.from_documents(P, Strict())
    legs = [RankBM25Retriever.from_documents(P), store.as_retriever()]
    for retriever in (HybridRRFRetriever(legs), HybridRRFRetriever.from_vector_store(store)):
        assert retriever.invoke(query) == await retriever.ainvoke(query) == []
        assert [len(hits) for hits in retriever.batch([query, "pump"])] == [0, 3]
    assert llama_index.HybridRRFRetriever(legs).retrieve(query) == []


def test_a_reranker_is_not_sent_a_blank_hit():
    def rerank(query, texts):
        return [len(vector) for vector in Strict().embed_documents(texts)]

    blank = Document(" ", id="blank")
    assert ids(HybridRRFRetriever([fixed(blank, "a")], rerank=rerank).invoke("q")) == ["a", "blank"]
    assert ids(HybridRRFRetriever([fixed(blank)], rerank=rerank).invoke("q")) == ["blank"]
