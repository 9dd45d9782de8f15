"""Any LangChain retriever or runnable: ask for more where we can, and filter what comes back."""

import inspect
from functools import partial
from typing import Any

from langchain_core.callbacks import CallbackManagerForRetrieverRun
from langchain_core.retrievers import BaseRetriever

from hybrid_rrf.adapters.inspection import UnknownLeg, is_stock
from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request


class LangChainLeg(UnknownLeg):
    """Calls the retriever as LangChain would."""

    traced_by: str | None = "langchain"

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        self._takes_k = _takes(retriever, "_get_relevant_documents", "k")
        self._is_plain = is_stock(retriever, "langchain_core.retrievers", "invoke") and _takes(
            retriever, "_get_relevant_documents", "run_manager"
        )
        if isinstance(retriever, BaseRetriever):
            self.has_async = not is_stock(
                retriever, "langchain_core.retrievers", "_aget_relevant_documents"
            )
            self.has_async &= not self._takes_k or _takes(
                retriever, "_aget_relevant_documents", "k"
            )
        else:
            self.has_async = True

    def search(self, request: Request) -> Ranking:
        deepens = request.filter is not None and (
            self._takes_k or self.deepened(1) is not self.retriever
        )
        return self.filter_afterwards(partial(self._fetch, request), request, deepens)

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


def _takes(retriever: Any, method: str, argument: str) -> bool:
    function = getattr(retriever, method, None)
    return function is not None and argument in inspect.signature(function).parameters
