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
    """Run a BM25 search. For each phrase or code that it holds, a hit gains up to the top score."""

    def gains_in(ranking: Ranking, hits: int) -> list[float]:
        chunks = ranking.load(range(min(hits, len(ranking.ids))))
        texts = [text_of(chunk) if chunk else "" for chunk in chunks]
        return [sum(e.importance for e in query.exact if e.is_in(text)) for text in texts]

    if not query.exact:
        return search(request)
    ranking = search(replace(request, depth=max(request.depth, _HITS_READ)))
    # A code is also a term of its own, so BM25 has mostly put its chunks first already.
    if query.is_quoted or gains_in(ranking, 1) != [sum(e.importance for e in query.exact)]:
        gains = gains_in(ranking, _HITS_READ)
        if query.is_quoted and len(gains) == _HITS_READ and not any(gains):
            ranking = search(replace(request, depth=max(request.depth, _MOST_HITS_READ)))
            gains = gains_in(ranking, _MOST_HITS_READ)
        ranking = _raised(ranking, gains)
    return ranking.first(request.depth)


def _raised(ranking: Ranking, gains: list[float]) -> Ranking:
    if not ranking.scores or gains == sorted(gains, reverse=True):
        return ranking
    scores = list(ranking.scores)
    for position, gain in enumerate(gains):
        scores[position] += gain * ranking.scores[0]
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    return replace(ranking, scores=scores).keep(order)
