"""The lexical leg of any backend that can search words in its database."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hybrid_rrf.backends.protocol import TextSearch
from hybrid_rrf.backends.registry import attached
from hybrid_rrf.backends.search import Answers, nearest_eligible
from hybrid_rrf.core.fusion import fuse_lists, holds_one_word
from hybrid_rrf.core.legs import Ranking, Request, widen
from hybrid_rrf.core.settings import DEFAULT_C, expect
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.tree import NOTHING
from hybrid_rrf.lexical.analysis import DEFINES, Analyzer
from hybrid_rrf.lexical.bm25 import exact_first, raised
from hybrid_rrf.utils.arrays import Array

_MOST_SIFTED = 10_000
_MAY_MISS = (
    f"the store cannot apply all of this filter, so only its best {_MOST_SIFTED:,} matches were "
    "checked, and eligible chunks may be missing."
)
_ANALYZER = Analyzer()  # for codes and phrases, which no language stems


def create_text_index(store: Any, language: str = "english") -> None:
    """Let a store's database search words, so that `from_vector_store` needs no copy.

    It is safe to call again, and while others write. `language` names the stemmer.
    """
    backend = attached(store)
    if not isinstance(backend, TextSearch):
        raise StoreError('This kind of store cannot search words. Leave lexical="auto" for a copy.')
    backend.create_text_index(language.lower())


def searches_words(backend: object, lexical: str) -> bool:
    """Whether a `lexical=` means that this store's database searches the words."""
    expect(
        "lexical", lexical, '"auto", "store" or "memory"', lexical in ("auto", "store", "memory")
    )
    can = lexical != "memory" and isinstance(backend, TextSearch) and backend.has_text_index()
    if lexical == "store" and not can:
        raise StoreError(
            "This store has no text index. On Postgres or LanceDB, make one with "
            "hybrid_rrf.create_text_index(store). Qdrant and Milvus must be set up for hybrid "
            'search. On any store, lexical="memory" searches a copy.'
        )
    return can


def best_matches(backend: TextSearch, request: Request) -> Ranking:
    """The database's best eligible chunks, with those that hold a code or phrase exactly first."""

    def search(terms: Sequence[str], request: Request) -> Ranking:
        ranking = _eligible(backend, request)
        if names := {term for term in terms if term[0] == DEFINES}:
            defined = (_ANALYZER.definitions(c.text) if c else () for c in ranking.chunks())
            ranking = raised(ranking, [not names.isdisjoint(its) for its in defined])
        for best in filter(None, ranking.chunks(1)):
            ranking.one_word = holds_one_word(terms, _ANALYZER.terms(best.text))
        return ranking

    if request.filter == NOTHING or not request.query.strip():
        return Ranking.of([], [])
    return exact_first(search, _ANALYZER, request, indexes_codes=False)


def as_set_up(backend: Any, vector: Callable[[], Array], request: Request) -> Ranking:
    """What a sparse or hybrid store's own retriever stands for, but to the full depth."""
    ranking = words = best_matches(backend, request)
    if backend.mode == "hybrid":
        nearest = nearest_eligible(backend, vector(), request.depth, request.filter)
        answers, lists = Answers(backend), {"words": words, "vectors": nearest}
        lists = {name: answers.taken(listed) for name, listed in lists.items()}
        scores = fuse_lists(lists, dict.fromkeys(lists, 1), DEFAULT_C).scores
        ranking = Ranking.by_score(
            scores, scores.values(), "fused", source=answers, notes=words.notes
        )
    return replace(ranking, filtered=True, made_up_ids=backend.makes_ids)


def _eligible(backend: TextSearch, request: Request) -> Ranking:
    where = request.filter
    ranking = backend.matching(request.query, request.depth, where)
    if where is None or ranking.filtered or len(ranking.ids) < request.depth:
        return ranking if where is None or ranking.filtered else ranking.passing(where)

    def fetch(count: int) -> Ranking:
        return ranking if count == request.depth else backend.matching(request.query, count, where)

    ranking = widen(fetch, request, _MOST_SIFTED)
    kept = ranking.passing(where)
    is_cut = len(kept.ids) < request.depth and len(ranking.ids) >= _MOST_SIFTED
    return replace(kept, notes=[_MAY_MISS]) if is_cut else kept
