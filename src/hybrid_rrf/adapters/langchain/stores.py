"""LangChain's `VectorStoreRetriever` over any store, and the retrievers that find parents."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import unwrap
from typing import Any

from langchain_core.embeddings import Embeddings

from hybrid_rrf.adapters.bm25 import RankBM25Leg
from hybrid_rrf.adapters.known import PARENTS, Kind, kind_of
from hybrid_rrf.adapters.langchain.runnables import BoundLeg, LangChainLeg, is_bound
from hybrid_rrf.adapters.retriever import Adapt, RetrieverLeg, ranking_of
from hybrid_rrf.adapters.vector import BackendLeg, StoreRetrieverLeg, VectorSearch
from hybrid_rrf.backends.protocol import Assisting
from hybrid_rrf.backends.registry import backend_for_leg
from hybrid_rrf.backends.search import Diversity, ListedStoreLeg
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import called_from_async, once, wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request, widen
from hybrid_rrf.core.settings import MAX_DEPTH
from hybrid_rrf.filters.tree import keys_of
from hybrid_rrf.utils.introspection import altered, definer, is_a, state_of

_SCORED = "similarity_search_with_score"
_METHODS = {
    "similarity": "similarity_search",
    "similarity_score_threshold": "similarity_search_with_relevance_scores",
    "mmr": "max_marginal_relevance_search",
}
# It scores by distance without saying so, and refuses to be asked for more than it holds.
_SCIKIT_LEARN = ("langchain_community.vectorstores.sklearn", "SKLearnVectorStore")


def leg_for(retriever: Any, adapt: Adapt) -> Leg:
    """Every runnable can be a leg."""
    kind = kind_of(retriever)
    if kind is Kind.VECTOR_STORE:
        leg = StoreLeg(retriever, adapt)
        return BackendLeg(leg, leg.backend) if leg.backend else leg
    if kind is Kind.BM25 and (not (bm25 := retriever.vectorizer) or hasattr(bm25, "doc_freqs")):
        return RankBM25Leg(retriever)
    if kind is Kind.PARENTS:
        return ParentLeg(retriever, adapt)
    return (BoundLeg if is_bound(retriever) else LangChainLeg)(retriever, adapt)


class StoreLeg(StoreRetrieverLeg):
    """Calls the store's own search as the retriever would, but with scores and one embedding."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        self.store = retriever.vectorstore
        self.backend = backend_for_leg(self.store, self.store)

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return map(to_chunk, self.store.get_by_ids(ids))

    def ask(self, retriever: Any, request: Request, count: int | None) -> Ranking:
        store, arguments = retriever.vectorstore, retriever.search_kwargs
        if is_a(store, *_SCIKIT_LEARN):
            sizes = arguments.keys() & {"k", "fetch_k"}
            arguments = arguments | {name: min(arguments[name], len(store._ids)) for name in sizes}
        if request.filter or request.bundle:  # it may be asked again, or for a given vector
            store = _with_query_vector(store, request)
        call = partial(_call, store, request.query, arguments)
        read = self.backend.chunk_of if isinstance(self.backend, Assisting) else to_chunk
        if _has_scored_form(retriever):
            with suppress(NotImplementedError):
                return ranking_of(call(_SCORED), _score_kind(store), read)
        return ranking_of(call(_METHODS[retriever.search_type]), "relevance", read)

    def describe(self) -> VectorSearch:
        kind, given = self.retriever.search_type, self.retriever.search_kwargs
        # In other kinds of search, the threshold is on a scale of the framework's.
        skipped = ("k",) if kind == "similarity" else ("k", "score_threshold")
        model = self.store.embeddings if kind in ("similarity", "mmr") else None
        mmr = Diversity(given.get("fetch_k", 20), given.get("lambda_mult", 0.5))
        arguments = {name: value for name, value in given.items() if name not in skipped}
        return VectorSearch(arguments, model and model.embed_query, mmr if kind == "mmr" else None)

    def search_through(self, backend: Assisting, request: Request) -> Ranking:
        given, restricting = self.retriever.search_kwargs, backend.dialect.restricting
        own = {name: value for name, value in given.items() if name not in restricting}
        arguments = own | dict(backend.search_arguments(request.filter))
        return self.search_with(altered(self.retriever, search_kwargs=arguments), request)


class ParentLeg(RetrieverLeg, ListedStoreLeg):
    """Asks for more children until they have enough parents, since many share one."""

    def __init__(self, retriever: Any, adapt: Adapt) -> None:
        super().__init__(retriever, adapt)
        self.store = retriever.docstore  # which a BM25 leg of parents copies

    def get(self, ids: Sequence[str]) -> Iterable[Chunk]:
        parents = zip(ids, self.store.mget(ids), strict=True)
        return [replace(to_chunk(parent), id=key) for key, parent in parents if parent]

    def listing(self) -> Iterable[Chunk]:
        return (parent for key in self.store.yield_keys() for parent in self.get([key]))

    def search(self, request: Request) -> Ranking:
        retriever, where = self.retriever, request.filter
        how = {"search_type": retriever.search_type.value, "search_kwargs": retriever.search_kwargs}
        children = self.adapt(retriever.vectorstore.as_retriever(**how))
        inherits = is_a(retriever, *PARENTS) and retriever.child_metadata_fields is None
        if not inherits or (where and keys_of(where) & {retriever.id_key, "start_index"}):
            where = None  # only the parents can be judged

        def fetch(count: int) -> Ranking:
            return children.search(replace(request, depth=count, filter=where))

        def parents(found: Ranking) -> Ranking:
            firsts: dict[str, int] = {}
            for at, child in enumerate(found.chunks()):
                if child and retriever.id_key in child.metadata:
                    firsts.setdefault(child.metadata[retriever.id_key], at)
            chunks = [d and to_chunk(d) for d in retriever.docstore.mget(list(firsts))]
            best = replace(found.keep(list(firsts.values())), source=None, made_up_ids=False)
            ids = [(chunk and chunk.id) or "" for chunk in chunks]
            return replace(best, ids=ids, hits=chunks).passing(request.filter)

        return widen(fetch, request, MAX_DEPTH, parents)


class _OneQuery(Embeddings):
    """A store's embeddings during one search, in which the query is embedded only once."""

    def __init__(self, embeddings: Embeddings, request: Request) -> None:
        self._embeddings, self._request = embeddings, request

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._embeddings.embed_documents(texts)

    def embed_query(self, text: str) -> list[float]:
        if text != self._request.query:
            return self._embeddings.embed_query(text)
        embed = partial(self._request.vector, self._embeddings.embed_query)
        return list(once((id(self._embeddings), text), embed).tolist())


def _call(store: Any, query: str, arguments: Mapping[str, Any], method: str) -> Any:
    """The async form serves an async caller if the store has one of its own."""
    if called_from_async() and definer(store, f"a{method}") is definer(store, method):
        return wait_for(getattr(store, f"a{method}")(query, **arguments))
    return getattr(store, method)(query, **arguments)


def _has_scored_form(retriever: Any) -> bool:
    """Whether the store's search with scores is its plain search, and skips no guard or filter."""
    store, plain = retriever.vectorstore, "similarity_search"
    if retriever.search_type != "similarity":
        return False
    called = getattr(unwrap(getattr(store, plain)), "__code__", None)
    delegates = called and not {_SCORED, f"{_SCORED}_by_vector"}.isdisjoint(called.co_names)
    is_unfiltered = retriever.search_kwargs.keys() == {"k"}
    return definer(store, _SCORED) is definer(store, plain) and bool(delegates or is_unfiltered)


def _score_kind(store: Any) -> str:
    """What the store says of its scores, by the way in which it turns them into relevance."""
    with suppress(NotImplementedError, ValueError):
        relevance = store._select_relevance_score_fn()
        return "-distance" if relevance(0.2) > relevance(0.8) else "similarity"
    return "-distance" if is_a(store, *_SCIKIT_LEARN) else "score"


def _with_query_vector(store: Any, request: Request) -> Any:
    if hasattr(store, "__del__"):  # a copy would close the store's connection when it goes
        return store
    changes: dict[str, Any] = {}
    for name, value in state_of(store).items():
        if isinstance(value, Embeddings):
            changes[name] = _OneQuery(value, request)
        elif getattr(value, "__name__", None) == "embed_query" and hasattr(value, "__self__"):
            changes[name] = _OneQuery(value.__self__, request).embed_query
    return altered(store, **changes)
