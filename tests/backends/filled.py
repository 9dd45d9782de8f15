"""Helpers for tests that fill a real store with chunks whose vectors are given."""

import uuid
from dataclasses import replace

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from support import WordEmbedding

from hybrid_rrf.backends.contract import CHUNKS, DIMENSION, QUERY
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import passes
from hybrid_rrf.utils.arrays import unit


def chunks_with(rows):
    """A chunk for each dictionary of metadata, with a random vector."""
    vectors = unit(np.random.default_rng(1).normal(size=(len(rows), DIMENSION)).astype(np.float32))
    return [
        Chunk(str(uuid.uuid4()), f"pump part{n}", row, vector=vectors[n])
        for n, row in enumerate(rows)
    ]


def for_langchain(chunks):
    """The arguments of `add_embeddings`."""
    return {
        "texts": [chunk.text for chunk in chunks],
        "embeddings": [chunk.vector.tolist() for chunk in chunks],
        "metadatas": [chunk.metadata for chunk in chunks],
        "ids": [chunk.id for chunk in chunks],
    }


def node_of(chunk, source=None):
    links = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source)} if source else {}
    return TextNode(
        id_=chunk.id,
        text=chunk.text,
        metadata=chunk.metadata,
        embedding=chunk.vector.tolist(),
        relationships=links,
    )


def index_over(store, chunks):
    store.add([node_of(chunk) for chunk in chunks])
    return VectorStoreIndex.from_vector_store(store, WordEmbedding())


def nearest_ids(chunks, count):
    return [chunk.id for chunk in sorted(chunks, key=lambda c: -float(c.vector @ QUERY))[:count]]


def check_pushdown(backend, stored, source):
    """No eligible chunk is dropped. Gives whether the store passed no others."""
    where = parse_filter(source)
    eligible = {chunk.id for chunk in stored if passes(where, chunk.fields)}
    ranking = backend.nearest(QUERY, len(stored) + 1, where)
    assert eligible == set(ranking.ids) if ranking.filtered else eligible <= set(ranking.ids)
    return eligible == set(ranking.ids)


def check_arguments(backend, arguments, allowed):
    """Every way to read the store obeys the arguments. Gives whether we can say them ourselves."""
    stored = list(backend.scan())
    assert 0 < len(allowed) < len(stored)
    assert arguments.keys() <= {*backend.dialect.restricting, *backend.dialect.harmless}
    view, ids = backend.restricted(arguments), [chunk.id for chunk in stored]
    assert set(view.nearest(QUERY, len(ids), None).ids) == allowed
    assert set(view.nearest_among(QUERY, len(ids), ids).ids) == allowed
    assert {chunk.id for chunk in view.get(ids)} == allowed
    assert {chunk.id for chunk in view.scan()} == allowed
    written = view.written_filter()
    if written is not None:
        meaning = view.dialect.meaning(written)
        assert {chunk.id for chunk in stored if meaning.matches(chunk.fields)} == allowed
    return written is not None


class Given(Embeddings):
    """The vector of each chunk, and `QUERY` for any other text."""

    def __init__(self, chunks):
        self.vectors = {chunk.text: chunk.vector for chunk in chunks}

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return self.vectors.get(text, QUERY).tolist()


def documents_of(chunks):
    return [Document(chunk.text, id=chunk.id, metadata=dict(chunk.metadata)) for chunk in chunks]


def index_of(store, nodes):
    """An index that is filled as LlamaIndex's tutorials fill it."""
    storage = StorageContext.from_defaults(vector_store=store)
    return VectorStoreIndex(list(nodes), storage_context=storage, embed_model=WordEmbedding())


def numbered(numbers):
    """The ids of some of the contract's chunks."""
    return {CHUNKS[n].id for n in numbers}


# The metrics disagree on vectors of unequal length.
UNEQUAL = [replace(c, vector=c.vector * (0.5, 1, 3)[n % 3]) for n, c in enumerate(CHUNKS)]


def check_metric(backend, own_order):
    """The hits are the store's own, with the scores that the metric gives their vectors."""
    ranking, exact = backend.nearest(QUERY, 9, None), backend.nearest_among(QUERY, 9, own_order)
    assert list(ranking.ids) == list(exact.ids) == own_order[:9]
    assert np.allclose(ranking.scores, exact.scores, atol=1e-4)
