import pytest
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from store_suite import StoreSuite, nodes_of
from support import WordEmbedding, WordEmbeddings

from hybrid_rrf import HybridIndex, HybridRRFRetriever, StoreError
from hybrid_rrf.backends import backend_for
from hybrid_rrf.backends.contract import CHUNKS, BackendContract


class TestLangChain(BackendContract, StoreSuite):
    def fill(self, documents):
        return InMemoryVectorStore.from_documents(documents, WordEmbeddings())

    @pytest.fixture
    def backend(self):
        store = self.fill([Document(c.text, id=c.id, metadata=c.metadata) for c in CHUNKS])
        for chunk in CHUNKS:
            store.store[chunk.id]["vector"] = chunk.vector.tolist()
        return backend_for(store)


class TestLlamaIndex(BackendContract, StoreSuite):
    def fill(self, documents):
        return VectorStoreIndex(nodes_of(documents), embed_model=WordEmbedding())

    @pytest.fixture
    def backend(self):
        nodes = [
            TextNode(id_=c.id, text=c.text, metadata=c.metadata, embedding=c.vector.tolist())
            for c in CHUNKS
        ]
        return backend_for(VectorStoreIndex(nodes, embed_model=WordEmbedding()))


def test_a_store_without_a_backend_is_told_what_to_do():
    class Guarded(InMemoryVectorStore):
        def similarity_search(self, query, k=4, **options):
            return []

    for store in (object(), Guarded(WordEmbeddings())):
        with pytest.raises(TypeError, match=r"no backend.*as_retriever\(\).*Backend"):
            HybridRRFRetriever.from_vector_store(store)


def test_only_chroma_takes_writes():
    index = HybridIndex.from_vector_store(InMemoryVectorStore(WordEmbeddings()))
    with pytest.raises(StoreError, match="store's own methods"):
        index.upsert(["pump"])
