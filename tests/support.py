"""Small corpora, legs and embeddings that the tests share."""

import uuid
import zlib

import chromadb
import numpy as np
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.retrievers import BaseRetriever
from llama_index.core.base.embeddings.base import BaseEmbedding

from hybrid_rrf import HybridRRFRetriever

QUIET = chromadb.Settings(anonymized_telemetry=False)
P = [
    Document("pump seal", id="a", metadata={"team": "red"}),
    Document("pump valve", id="b", metadata={"team": "blue"}),
    Document("fan belt", id="c", metadata={"team": "blue"}),
]


def word_vectors(texts):
    """A quick embedding in which texts that share words are near each other."""
    vectors = np.full((len(texts), 32), 0.01)
    for vector, text in zip(vectors, texts, strict=True):
        for word in text.lower().split():
            vector += np.random.default_rng(zlib.crc32(word.encode())).normal(size=32)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).tolist()


class WordEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return word_vectors(texts)

    def embed_query(self, text):
        return word_vectors([text])[0]


class WordEmbedding(BaseEmbedding):
    def _get_text_embedding(self, text):
        return word_vectors([text])[0]

    _get_query_embedding = _get_text_embedding

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


class Counting:
    """`word_vectors`, keeping each list of texts that it was given."""

    def __init__(self):
        self.calls = []

    def __call__(self, texts):
        self.calls.append(list(texts))
        return word_vectors(texts)


class Fixed(BaseRetriever):
    """Returns its documents, after calling `before`."""

    documents: list
    before: object = None

    def _get_relevant_documents(self, query, *, run_manager):
        if self.before:
            self.before()
        return self.documents


def fixed(*items, before=None):
    documents = [
        Document(f"text {item}", id=item) if isinstance(item, str) else item for item in items
    ]
    return Fixed(documents=documents, before=before)


def fused(*legs, **settings):
    return HybridRRFRetriever(retrievers=list(legs), **settings).search("query")


def ids(results):
    return [result.node_id if hasattr(result, "node_id") else result.id for result in results]


def notes(result):
    return " ".join(result.metadata.get("rrf_notes", ()))


def new_name():
    return f"test-{uuid.uuid4().hex}"


def new_collection(client=None, **options):
    client = client or chromadb.EphemeralClient(QUIET)
    return client.create_collection(new_name(), **options)


SCALARS = [
    0,
    1,
    1.0,
    1.5,
    -1.5,
    2,
    2**60,
    2**60 + 1,
    True,
    False,
    "",
    "1",
    "red",
    "2024-01-31",
    "é",
    "2024-01-31T11:00:00+05:00",
    "2024-01-31T06:00:00Z",
    "2024-01-31T09:00:00Z",
    "2024-01-31 22:00:00",
    "2024-01-31T09:00",
]
LISTS = [["red", "1"], [1, 2], [1.0, 1.5], [True]]
NESTED = [{"y": "red"}, {"y": [1, 2]}, {"y": {"z": 1}}]
KEYS = ["x", "a.b", "x.y"]


def varied_documents(values):
    """Chunks that all match "pump", with every value under each key, and with neither key."""
    rows = [{}] + [{"x": v} for v in values]
    rows += [{"x": x, "a.b": y} for x, y in zip(values[3:] + values[:3], values, strict=True)]
    return [Document(f"pump part{n}", id=f"d{n:02}", metadata=row) for n, row in enumerate(rows)]


_scalars = st.sampled_from(SCALARS)
_tests = st.one_of(
    _scalars,
    st.fixed_dictionaries({"$exists": st.booleans()}),
    st.dictionaries(
        st.sampled_from(["$like", "$ilike"]), st.sampled_from(["R_d", "%1%", "%"]), min_size=1
    ),
    st.dictionaries(st.sampled_from(["$eq", "$ne", "$contains"]), _scalars, min_size=1, max_size=1),
    st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(_scalars, max_size=4), min_size=1),
    st.dictionaries(
        st.sampled_from(["$gt", "$gte", "$lt", "$lte"]),
        _scalars.filter(lambda value: not isinstance(value, bool)),
        min_size=1,
        max_size=2,
    ),
)
filters = st.recursive(
    st.dictionaries(st.sampled_from(KEYS), _tests, min_size=1),
    lambda inner: st.one_of(
        st.fixed_dictionaries({"$not": inner}),
        st.fixed_dictionaries({"$and": st.lists(inner, max_size=2)}),
        st.fixed_dictionaries({"$or": st.lists(inner, max_size=3)}),
    ),
    max_leaves=4,
)
