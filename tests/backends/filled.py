"""Helpers for tests that fill a real store with chunks whose vectors are given."""

import uuid

import numpy as np
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from support import WordEmbedding

from hybrid_rrf.backends.contract import DIMENSION, QUERY
from hybrid_rrf.core.arrays import unit
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import passes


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
    assert arguments.keys() <= backend.restricting | backend.harmless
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
