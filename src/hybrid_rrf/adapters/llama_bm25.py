"""LlamaIndex's `BM25Retriever`, whose own filters only zero scores and then pad the list."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybrid_rrf.adapters.scored import best_rows
from hybrid_rrf.core.capabilities import Copy
from hybrid_rrf.core.chunks import Chunk, Metadata
from hybrid_rrf.core.concurrency import ForkSafeLock
from hybrid_rrf.core.legs import Leg, OpaqueFilter, Ranking, Request
from hybrid_rrf.core.nodes import OVERWRITTEN_KEYS, from_flat
from hybrid_rrf.filters.tree import Filter, keys_of
from hybrid_rrf.utils.introspection import is_stock

_stemming = ForkSafeLock()


class LlamaBM25Leg(Leg, Copy):
    """Asks the retriever's bm25s index for every score."""

    def __init__(self, retriever: Any) -> None:
        self.retriever = retriever
        self._covering: Filter | None = None

    def search(self, request: Request) -> Ranking:
        import bm25s

        retriever, model = self.retriever, self.retriever.bm25
        with _stemming:  # the retriever has one stemmer, which keeps state
            [words] = bm25s.tokenize(
                request.query,
                stemmer=None if retriever.skip_stemming else retriever.stemmer,
                token_pattern=retriever.token_pattern,
                return_ids=False,
                show_progress=False,
            )
        terms = model.get_tokens_ids([word for word in words if word])
        if not terms:
            return Ranking.of([], [])
        scores = model.get_scores_from_ids(terms)
        matched, starts = np.zeros(len(scores), bool), model.scores["indptr"]
        for term in terms:
            matched[model.scores["indices"][starts[term] : starts[term + 1]]] = True
        if retriever.corpus_weight_mask:
            weights = np.array(retriever.corpus_weight_mask)
            scores, matched = scores * weights, matched & (weights != 0)
        rows = best_rows(scores, matched, request, self._field_reader(request.filter))
        return Ranking(
            [self._id(row) for row in rows],
            lambda positions: [self.chunk_at(rows[at]) for at in positions],
            scores[rows].tolist(),
            "bm25",
            filtered=True,
        )

    def own_filters(self) -> Sequence[OpaqueFilter]:
        if not self.retriever.corpus_weight_mask:
            return ()
        return [OpaqueFilter("BM25Retriever keeps only a mask of its filters", self._is_covered_by)]

    def statistics(self) -> object:
        return self.retriever.bm25

    def size(self) -> int:
        return len(self.retriever.corpus)

    def _is_covered_by(self, where: Filter) -> bool:
        """Whether the filter excludes every masked node, as when both legs were given it."""
        if where != self._covering:
            fields_of, mask = self._field_reader(where), self.retriever.corpus_weight_mask
            if any(not weight and where.matches(fields_of(row)) for row, weight in enumerate(mask)):
                return False
            self._covering = where
        return True

    def _field_reader(self, where: Filter | None) -> Callable[[int], Metadata]:
        if where is None or keys_of(where).isdisjoint(OVERWRITTEN_KEYS):
            return lambda row: self.retriever.corpus[row]
        return lambda row: self.chunk_at(row).fields

    def _id(self, row: int) -> str:
        return str(self.retriever.corpus[row]["node_id"])

    def chunk_at(self, row: int) -> Chunk:
        flat = {key: value for key, value in self.retriever.corpus[row].items() if key != "node_id"}
        return from_flat(self._id(row), None, flat)


def adapt(retriever: Any) -> Leg | None:
    """The stock retriever, unless it resolves its nodes to other objects."""
    stock = is_stock(retriever, "llama_index.retrievers.bm25", "_retrieve")
    stock &= is_stock(retriever, "llama_index.core.", "retrieve")
    return LlamaBM25Leg(retriever) if stock and not retriever.object_map else None
