"""LangChain's `VectorStoreRetriever`, over any store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import unwrap
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStoreRetriever

from hybrid_rrf.adapters.depth import ranking_of
from hybrid_rrf.adapters.general import GeneralLeg
from hybrid_rrf.adapters.vector import VectorLeg
from hybrid_rrf.backends.protocol import Backend
from hybrid_rrf.backends.registry import backend_for_leg
from hybrid_rrf.core.capabilities import Record
from hybrid_rrf.core.chunks import Chunk, to_chunk
from hybrid_rrf.core.concurrency import called_from_async, once, wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.utils.introspection import altered, is_stock, state_of

_SCORED = "similarity_search_with_score"
_METHODS = {
    "similarity": "similarity_search",
    "similarity_score_threshold": "similarity_search_with_relevance_scores",
    "mmr": "max_marginal_relevance_search",
}


class StoreLeg(GeneralLeg, Record):
    """Calls the store's own search as the retriever would, but with scores and one embedding."""

    def __init__(self, retriever: Any, read: Callable[[Any], Chunk] = to_chunk) -> None:
        super().__init__(retriever)
        self.store, self._read = retriever.vectorstore, read
        self._gives_scores = True

    def look_up(self, ids: Sequence[str]) -> Iterable[Chunk]:
        return map(to_chunk, self.store.get_by_ids(ids))

    def ask(self, retriever: Any, request: Request, count: int) -> Ranking:
        store, method = retriever.vectorstore, _METHODS[retriever.search_type]
        if request.filter or request.bundle:  # it may be asked again, or for a given vector
            store = _with_query_vector(store, request)
        call = partial(_call, store, request.query, retriever.search_kwargs)
        if self._gives_scores and _has_scored_form(retriever):
            try:
                return ranking_of(call(_SCORED), read=self._read)
            except NotImplementedError:
                self._gives_scores = False
        return ranking_of(call(method), "relevance", self._read)


class _Source:
    """The retriever, as a `VectorLeg` reads it."""

    def __init__(self, retriever: Any, backend: Backend) -> None:
        self._retriever, self.store = retriever, retriever.vectorstore
        self._general = StoreLeg(retriever, backend.chunk_of)

    def arguments(self) -> Mapping[str, Any]:
        # In other kinds of search, the threshold is on a scale of the framework's.
        skipped = (
            ("k",) if self._retriever.search_type == "similarity" else ("k", "score_threshold")
        )
        return {n: value for n, value in self._retriever.search_kwargs.items() if n not in skipped}

    def metadata_filters(self) -> None:
        return None

    def is_plain(self) -> bool:
        return self._retriever.search_type == "similarity" and self.store.embeddings is not None

    def embed(self, text: str) -> Any:
        return self.store.embeddings.embed_query(text)

    def search_through(self, backend: Backend, request: Request) -> Ranking:
        own = {
            n: v for n, v in self._retriever.search_kwargs.items() if n not in backend.restricting
        }
        arguments = own | dict(backend.search_arguments(request.filter))
        return self._general.search_with(altered(self._retriever, search_kwargs=arguments), request)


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


def adapt(retriever: Any) -> Leg | None:
    """The stock retriever. One that a subclass has changed is called as it is."""
    stock = is_stock(retriever, "langchain_core.", "invoke", "_get_relevant_documents")
    if not (stock and isinstance(retriever, VectorStoreRetriever)):
        return None
    backend = backend_for_leg(retriever.vectorstore, retriever.vectorstore)
    return VectorLeg(_Source(retriever, backend), backend) if backend else StoreLeg(retriever)


def _call(store: Any, query: str, arguments: Mapping[str, Any], method: str) -> Any:
    """The async form serves an async caller if the store has one of its own."""
    if called_from_async() and _owner(store, f"a{method}") is _owner(store, method):
        return wait_for(getattr(store, f"a{method}")(query, **arguments))
    return getattr(store, method)(query, **arguments)


def _has_scored_form(retriever: Any) -> bool:
    """Whether the store's search with scores is its plain search, and skips no guard or filter."""
    store, plain = retriever.vectorstore, "similarity_search"
    if retriever.search_type != "similarity" or plain in state_of(store):
        return False
    delegates = any("score" in name for name in unwrap(getattr(store, plain)).__code__.co_names)
    is_unfiltered = retriever.search_kwargs.keys() == {"k"}
    return _owner(store, _SCORED) is _owner(store, plain) and (delegates or is_unfiltered)


def _owner(store: Any, method: str) -> type | None:
    return next((kind for kind in type(store).__mro__ if method in vars(kind)), None)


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
