import threading

import pytest
from langchain_classic.retrievers.document_compressors import CrossEncoderReranker, EmbeddingsFilter
from langchain_classic.retrievers.document_compressors.cross_encoder import BaseCrossEncoder
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from support import P, WordEmbeddings, fixed, fused, ids, notes

from hybrid_rrf import HybridRRFRetriever, LegError, llama_index


def alphabetical(query, texts):
    """Prefers the texts that come last in the alphabet."""
    return [sorted(texts).index(text) for text in texts]


class Encoder(BaseCrossEncoder):
    def score(self, text_pairs):
        return alphabetical("", [text for _, text in text_pairs])


class Postprocessor(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        return sorted(nodes, key=lambda node: node.text, reverse=True)


@pytest.mark.parametrize(
    "reranker", [alphabetical, CrossEncoderReranker(model=Encoder(), top_n=9), Postprocessor()]
)
async def test_a_reranker_votes_on_the_best_candidates(reranker):
    options = {"c": 1, "rerank": reranker, "rerank_depth": 3, "rerank_weight": 2}
    result = fused(fixed(*"abcd"), **options)
    expected = {"c": 1 / 4 + 2 / 2, "a": 1 / 2 + 2 / 4, "b": 1 / 3 + 2 / 3, "d": 1 / 5}
    assert {hit.id: hit.score for hit in result} == pytest.approx(expected)
    assert result[0].metadata["rrf_legs"]["rerank"]["rank"] == 1
    assert ids(result.pool) == ids(result) and result.seconds["rerank"] > 0
    other = llama_index.HybridRRFRetriever([fixed(*"abcd")], 1, **options)
    assert ids(other.retrieve("q")) == ids(await other.aretrieve("q")) == ["c"]


def test_a_compressor_that_drops_ids_and_documents():
    reranker = EmbeddingsFilter(embeddings=WordEmbeddings(), k=1)
    result = HybridRRFRetriever([fixed(*P)], rerank=reranker).search("fan belt")
    assert (result.legs["rerank"], ids(result)) == (["c"], ["c", "a", "b"])


def test_a_reranker_sees_only_eligible_chunks():
    seen = []
    fused(fixed(*P), filter={"team": "red"}, rerank=lambda _, texts: seen.extend(texts) or [1])
    assert seen == ["pump seal"]


def test_failures_and_timeouts(no_garbage_collection):
    release = threading.Event()
    for options in (
        {"rerank": lambda query, texts: [1]},
        {"rerank": lambda query, texts: release.wait(), "timeout": 0.5},
    ):
        with pytest.raises(LegError, match="'rerank' failed"):
            fused(fixed("a", "b"), **options)
        first, _ = fused(fixed("a", "b"), on_error="degrade", **options)
        assert first.id == "a" and "'rerank' failed" in notes(first)
    release.set()


@pytest.mark.parametrize("options", [{"rerank": "x"}, {"rerank_depth": 0}, {"rerank_weight": -1}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match="rerank"):
        HybridRRFRetriever([fixed("a")], **options)
