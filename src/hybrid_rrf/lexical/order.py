"""Put first the hits that hold a query's phrases and codes with their parts in order.

Postings hold no positions, so the order is checked in the text of BM25's best hits.
"""

from collections.abc import Callable
from dataclasses import replace

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.legs import Ranking, Request
from hybrid_rrf.lexical.analysis import Query

_HITS_READ, _MOST_HITS_READ = 100, 1000


def exact_first(
    search: Callable[[Request], Ranking],
    query: Query,
    request: Request,
    text_of: Callable[[Chunk], str] = lambda chunk: chunk.text,
) -> Ranking:
    """Run a BM25 search. A hit gains the best hit's score for each phrase or code that it holds."""

    def counts_in(ranking: Ranking, hits: int) -> list[int]:
        chunks = ranking.load(range(min(hits, len(ranking.ids))))
        texts = [text_of(chunk) if chunk else "" for chunk in chunks]
        return [sum(exact.is_in(text) for exact in query.exact) for text in texts]

    if not query.exact:
        return search(request)
    ranking = search(replace(request, depth=max(request.depth, _HITS_READ)))
    # A code is also a term of its own, so BM25 has mostly put its chunks first already.
    if query.is_quoted or counts_in(ranking, 1) != [len(query.exact)]:
        counts = counts_in(ranking, _HITS_READ)
        if query.is_quoted and len(counts) == _HITS_READ and not any(counts):
            ranking = search(replace(request, depth=max(request.depth, _MOST_HITS_READ)))
            counts = counts_in(ranking, _MOST_HITS_READ)
        ranking = _raised(ranking, counts)
    return ranking.first(request.depth)


def _raised(ranking: Ranking, counts: list[int]) -> Ranking:
    if not ranking.scores or counts == sorted(counts, reverse=True):
        return ranking
    scores = list(ranking.scores)
    for position, count in enumerate(counts):
        scores[position] += count * ranking.scores[0]
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return replace(ranking, scores=scores).keep(order)
