"""Any LangChain retriever or runnable: ask for more where we can, and filter what comes back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from langchain_core.callbacks import CallbackManagerForRetrieverRun

from hybrid_rrf.adapters.inspection import is_stock, takes
from hybrid_rrf.adapters.unknown import UnknownLeg
from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request

_BASE = "langchain_core.retrievers"
_SEARCH, _ASYNC_SEARCH = "_get_relevant_documents", "_aget_relevant_documents"


class LangChainLeg(UnknownLeg):
    """Calls the retriever as LangChain would."""

    traced_by: str | None = "langchain"

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        self._takes_k = takes(retriever, _SEARCH, "k")
        self._is_plain = is_stock(retriever, _BASE, "invoke")
        self._is_plain &= takes(retriever, _SEARCH, "run_manager")
        self.has_async = not is_stock(retriever, _BASE, _ASYNC_SEARCH)
        self.has_async &= not self._takes_k or takes(retriever, _ASYNC_SEARCH, "k")

    def search(self, request: Request) -> Ranking:
        return self.filter_afterwards(partial(self._fetch, request), request, self._takes_k)

    def ask(self, retriever: Any, request: Request, **arguments: Any) -> Ranking:
        """Call a retriever. The run's config reaches it through LangChain's context variable."""
        if request.loop is not None and self.has_async:
            documents = request.wait_for(retriever.ainvoke(request.query, **arguments))
        elif self._is_plain and not request.traced:
            silent = CallbackManagerForRetrieverRun.get_noop_manager()
            documents = retriever._get_relevant_documents(
                request.query, run_manager=silent, **arguments
            )
        else:
            documents = retriever.invoke(request.query, **arguments)
        if isinstance(documents, str | Mapping):
            raise TypeError(f"it returned a {type(documents).__name__}, not a list of documents")
        items = list(documents)
        try:
            return Ranking.lazy([item.id or None for item in items], items)
        except AttributeError:  # a runnable may give strings or records
            return Ranking.of([to_chunk(item) for item in items])

    def _fetch(self, request: Request, count: int) -> Ranking:
        return self.ask(self.deepened(count), request, **({"k": count} if self._takes_k else {}))


def adapt(retriever: Any) -> Leg:
    """Every runnable can be a leg."""
    return LangChainLeg(retriever)
