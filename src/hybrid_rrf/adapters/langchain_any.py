"""Any LangChain retriever or runnable: ask for more where we can, and filter what comes back."""

from collections.abc import Iterable
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableBinding, RunnableLambda, RunnableSequence

from hybrid_rrf.adapters.depth import ranking_of
from hybrid_rrf.adapters.general import GeneralLeg
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.concurrency import called_from_async, wait_for
from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.results import AnnotatedMetadata
from hybrid_rrf.utils.introspection import is_stock, parameters

_SEARCH, _ASYNC_SEARCH = "_get_relevant_documents", "_aget_relevant_documents"


class LangChainLeg(GeneralLeg):
    """Calls the retriever as LangChain would. The config reaches it through the context."""

    def __init__(self, retriever: Any) -> None:
        super().__init__(retriever)
        self.takes_count = "k" in parameters(retriever, _SEARCH)
        self._has_async = _has_async_code(retriever)
        self._has_async &= not self.takes_count or "k" in parameters(retriever, _ASYNC_SEARCH)

    def ask(self, retriever: Any, request: Request, count: int) -> Ranking:
        arguments = {"k": count} if self.takes_count else {}
        if self._has_async and called_from_async():
            return ranking_of(wait_for(retriever.ainvoke(request.query, **arguments)))
        return ranking_of(retriever.invoke(request.query, **arguments))


class LegRetriever(BaseRetriever):
    """A leg as a LangChain retriever."""

    leg: Leg
    count: int

    def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return to_documents(self.leg.search(Request(query, self.count)).chunks())


def to_documents(chunks: Iterable[Chunk | None]) -> list[Document]:
    """A document for each chunk that is there."""
    documents = [Document(c.text, id=c.id, metadata=c.metadata) for c in chunks if c is not None]
    for document in documents:
        if "rrf_notice" in document.metadata:  # the constructor would make it a plain dictionary
            vars(document)["metadata"] = AnnotatedMetadata(document.metadata)
    return documents


def adapt(retriever: Any) -> Leg:
    """Every runnable can be a leg."""
    return LangChainLeg(retriever)


def _has_async_code(runnable: Any) -> bool:
    """Otherwise `ainvoke` uses the loop's few threads, which one slow or hung leg would fill."""
    if isinstance(runnable, BaseRetriever):
        return not is_stock(runnable, "langchain_core.retrievers", _ASYNC_SEARCH)
    if isinstance(runnable, RunnableLambda):
        return hasattr(runnable, "afunc")
    if isinstance(runnable, RunnableBinding):
        return _has_async_code(runnable.bound)
    if isinstance(runnable, RunnableSequence):
        return any(map(_has_async_code, runnable.steps))
    return type(runnable).ainvoke is not Runnable.ainvoke
