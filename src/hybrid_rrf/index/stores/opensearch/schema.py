"""The cluster index's mappings, its documents, and the two legs' queries."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Sequence

import numpy as np

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.settings import MAX_DEPTH
from hybrid_rrf.index.migrations import FORMAT_1_GUARD, RETIRED_FIELDS
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.records import Row
from hybrid_rrf.index.stores.opensearch import filter_terms
from hybrid_rrf.index.stores.opensearch.filter_terms import Json
from hybrid_rrf.lexical.analysis import MARKS
from hybrid_rrf.utils.arrays import VECTOR_TYPE, Array, unit

FORMAT_VERSION = 2
MAX_QUERY_TERMS = 1000 - filter_terms.MAX_CLAUSES
FIELDS = ["id", "text", "metadata", "node"]  # those that `to_chunk` reads
FIELDS_WITH_VECTOR = [*FIELDS, "unit"]
_MAX_ID_BYTES = 512
_MIN_NEIGHBOURS, _MAX_NEIGHBOURS = 200, 10_000

# The dot product of two unit vectors, plus 2: a score may not be negative.
_COSINE_SCRIPT = """
def stored = doc['unit'].value;
byte[] bytes = stored.bytes;
int at = stored.offset;
List query = params.query;
double sum = 2;
for (int i = 0, size = query.size(); i < size; i++) {
  int bits = bytes[at] & 255 | (bytes[at + 1] & 255) << 8 | (bytes[at + 2] & 255) << 16
    | bytes[at + 3] << 24;
  sum += Float.intBitsToFloat(bits) * (double) query.get(i);
  at += 4;
}
return sum;
"""


def index_body(settings: IndexSettings, shards: int, replicas: int, meta: Json) -> Json:
    """What creates the index. `meta` says whether it uses the k-NN plugin."""
    return {
        "settings": {
            "number_of_shards": shards,
            "number_of_replicas": replicas,
            "max_result_window": MAX_DEPTH,
            "similarity": {"default": {"type": "BM25", "k1": settings.k1, "b": settings.b}},
            **({"index.knn": True} if meta["knn"] else {}),
        },
        "mappings": mappings(meta),
    }


def mappings(meta: Json) -> Json:
    """The fields of an index. They only add to those of format 1, so they also upgrade it.

    Nothing is left out of `_source`, from which `_reindex` and `_update_by_query` rebuild a
    document.
    """
    words = {"type": "text", "analyzer": "whitespace", "index_options": "freqs"}
    derived = {
        "terms": words,
        "marks": words | {"norms": False},  # apart, as they do not count towards length
        "filter_terms": {"type": "keyword", "doc_values": False},
        "signature": {"type": "keyword", "doc_values": False},
    }
    properties = {
        "id": {"type": "keyword"},
        "text": {"type": "text", "index": False},
        "metadata": {"type": "text", "index": False},
        "node": {"type": "text", "index": False},
        "derived": {"properties": derived},
        **RETIRED_FIELDS,
        "unit": {"type": "binary", "doc_values": not meta["knn"]},
    }
    if meta["knn"] and meta.get("dimension"):
        # Lucene's engine filters during the search, and exactly if few chunks pass.
        method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
        vector = {"type": "knn_vector", "dimension": meta["dimension"], "method": method}
        properties["vector"] = vector
    return {"dynamic": "strict", "_meta": {"hybrid_rrf": meta}, "properties": properties}


def document_id(id_: str) -> str:
    """The cluster's id for a chunk, which it limits in length."""
    encoded = id_.encode()
    return id_ if len(encoded) <= _MAX_ID_BYTES else hashlib.sha256(encoded).hexdigest()


def to_document(chunk: Chunk, terms: list[str], signature: str, knn: bool) -> Json:
    """A chunk with its terms, so that the cluster matches just as the embedded index does."""
    row = Row.of(chunk)
    document: Json = {
        "id": row.id,
        "text": row.text,
        "metadata": FORMAT_1_GUARD + row.metadata,
        "node": row.node,
        "derived": {
            "terms": " ".join([term for term in terms if term[0] not in MARKS]),
            "marks": " ".join([term for term in terms if term[0] in MARKS]),
            "filter_terms": filter_terms.terms_of(chunk.fields),
            "signature": signature,
        },
    }
    if chunk.vector is not None:
        vector = unit(chunk.vector).astype(VECTOR_TYPE)
        document["unit"] = base64.b64encode(vector.tobytes()).decode()
        if knn and vector.any():  # the plugin refuses a zero vector
            document["vector"] = vector.tolist()
    return document


def to_chunk(document: Json) -> Chunk:
    """The chunk in a document that the cluster gave."""
    source = document["_source"]
    metadata, node = json.loads(source["metadata"]), json.loads(source.get("node") or "null")
    chunk = Chunk(source["id"], source["text"], metadata, node)
    if "unit" in source:
        chunk.vector = np.frombuffer(base64.b64decode(source["unit"]), VECTOR_TYPE)
    return chunk


def lexical_query(terms: Sequence[str], eligible: Json) -> Json:
    """BM25 over the chunks that share a term with the query."""
    should = []
    for term, count in Counter(terms).most_common(MAX_QUERY_TERMS):
        field = "derived.marks" if term[0] in MARKS else "derived.terms"
        should.append({"term": {field: {"value": term, "boost": count}}})  # so it is never syntax
    return {"bool": {"should": should, "minimum_should_match": 1, "filter": eligible}}


def semantic_query(vector: Array, depth: int, eligible: Json, knn: bool) -> Json:
    """The nearest eligible chunks, with the filter inside the search."""
    query = unit(vector).tolist()
    if not knn:
        script = {"source": _COSINE_SCRIPT, "params": {"query": query}}
        return {"script_score": {"query": {"bool": {"filter": eligible}}, "script": script}}
    if depth > _MAX_NEIGHBOURS:
        raise ValueError(f"k-NN finds up to {_MAX_NEIGHBOURS:,} chunks. Lower the depth.")
    if not any(query):  # the plugin refuses a zero vector, which is near nothing
        return {"match_none": {}}
    # Some versions search the graph only as widely as k, which loses neighbours if k is small.
    k = min(max(2 * depth, _MIN_NEIGHBOURS), _MAX_NEIGHBOURS)
    only = {} if "match_all" in eligible else {"filter": eligible}
    return {"knn": {"vector": {"vector": query, "k": k, **only}}}


def cosine(score: float, knn: bool) -> float:
    """The cosine behind a semantic score. The plugin reports (1 + cosine) / 2."""
    return 2 * score - 1 if knn else score - 2
