"""The retrievers that we know, and the fields through which a known wrapper is opened."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from hybrid_rrf.utils.introspection import altered, is_a, listed_class, state_of

RUNNABLE = ("langchain_core.runnables.base", "Runnable")
_LANGCHAIN_RETRIEVER = ("langchain_core.retrievers", "BaseRetriever")
LLAMA_RETRIEVER = ("llama_index.core.base.base_retriever", "BaseRetriever")
MULTI_VECTOR = ("langchain_classic.retrievers.multi_vector", "MultiVectorRetriever")
PARENTS = ("langchain_classic.retrievers.parent_document_retriever", "ParentDocumentRetriever")
CONFIGURABLE = ("langchain_core.runnables.configurable", "DynamicRunnable")
_SELF_QUERY = ("langchain_classic.retrievers.self_query.base", "SelfQueryRetriever")
SELF_QUERYING = _SELF_QUERY, ("llama_index.core.base.base_auto_retriever", "BaseAutoRetriever")
SEARCH, ASYNC_SEARCH = "_get_relevant_documents", "_aget_relevant_documents"
# A subclass that overrides one of these is opaque: we only bypass code that we know.
LANGCHAIN_SEARCH = ("invoke", "ainvoke", SEARCH, ASYNC_SEARCH)
LLAMA_SEARCH = ("retrieve", "aretrieve", "_retrieve", "_aretrieve")
_HELPERS = ("_get_nodes_with_embeddings", "_aget_nodes_with_embeddings", "_get_docs_with_query")
_SEARCH_METHODS = (*LANGCHAIN_SEARCH, *LLAMA_SEARCH, *_HELPERS, "_build_vector_store_query")


class Kind(Enum):
    """How a known retriever is asked."""

    VECTOR_STORE = auto()
    BM25 = auto()
    PARENTS = auto()
    HYBRID = auto()
    SELF_QUERY = auto()  # an LLM turns the question into a query and a filter
    # A wrapper that returns what the retrievers in it find, so they get the depth and the filter.
    PASSING = auto()
    # One that makes something else of their hits. They get the depth, and we filter its answer.
    ALTERING = auto()
    # One that keeps its own number of hits: a compressor may call a model for each, auto-merging
    # would merge ever more, and the time-weighted retriever marks its hits as read.
    FIXED = auto()


_RUNNABLES, _CLASSIC = "langchain_core.runnables", "langchain_classic.retrievers"
_LLAMA, _LLAMA_VECTORS = "llama_index.core.retrievers", "llama_index.core.indices.vector_store"
_LLAMA_AUTO = f"{_LLAMA_VECTORS}.retrievers.auto_retriever.auto_retriever"
_COMPRESSION = f"{_CLASSIC}.contextual_compression"
# Each class's kind, and the fields that hold the retrievers in it.
_KNOWN: dict[str, tuple[Kind, str]] = {
    "hybrid_rrf.langchain.retriever.HybridRRFRetriever": (Kind.HYBRID, "retrievers"),
    "hybrid_rrf.llama_index.retriever.HybridRRFRetriever": (Kind.HYBRID, "retrievers"),
    "hybrid_rrf.langchain.rank_bm25.RankBM25Retriever": (Kind.BM25, ""),
    "langchain_community.retrievers.bm25.BM25Retriever": (Kind.BM25, ""),
    "llama_index.retrievers.bm25.base.BM25Retriever": (Kind.BM25, ""),
    "langchain_core.vectorstores.base.VectorStoreRetriever": (Kind.VECTOR_STORE, ""),
    "hybrid_rrf.langchain.index.HybridStoreRetriever": (Kind.VECTOR_STORE, ""),
    ".".join(_SELF_QUERY): (Kind.SELF_QUERY, ""),
    f"{_LLAMA_AUTO}.VectorIndexAutoRetriever": (Kind.SELF_QUERY, ""),
    f"{_LLAMA_VECTORS}.retrievers.retriever.VectorIndexRetriever": (Kind.VECTOR_STORE, ""),
    f"{_RUNNABLES}.base.RunnableBindingBase": (Kind.PASSING, "bound"),
    "hybrid_rrf.langchain.binding.FilterBinding": (Kind.PASSING, "bound"),
    f"{_RUNNABLES}.retry.RunnableRetry": (Kind.PASSING, "bound"),
    f"{_RUNNABLES}.fallbacks.RunnableWithFallbacks": (Kind.PASSING, "runnable fallbacks"),
    f"{_RUNNABLES}.branch.RunnableBranch": (Kind.ALTERING, "branches default"),
    f"{_RUNNABLES}.base.RunnableSequence": (Kind.ALTERING, "first middle last"),
    f"{_RUNNABLES}.base.RunnableParallel": (Kind.ALTERING, "steps__"),
    f"{_RUNNABLES}.passthrough.RunnableAssign": (Kind.ALTERING, "mapper"),
    f"{_RUNNABLES}.configurable.DynamicRunnable": (Kind.FIXED, "default alternatives"),
    f"{_CLASSIC}.multi_vector.MultiVectorRetriever": (Kind.PARENTS, ""),
    f"{_CLASSIC}.ensemble.EnsembleRetriever": (Kind.PASSING, "retrievers"),
    f"{_CLASSIC}.merger_retriever.MergerRetriever": (Kind.PASSING, "retrievers"),
    f"{_CLASSIC}.multi_query.MultiQueryRetriever": (Kind.PASSING, "retriever"),
    f"{_CLASSIC}.re_phraser.RePhraseQueryRetriever": (Kind.PASSING, "retriever"),
    f"{_COMPRESSION}.ContextualCompressionRetriever": (Kind.FIXED, "base_retriever"),
    f"{_CLASSIC}.time_weighted_retriever.TimeWeightedVectorStoreRetriever": (Kind.FIXED, ""),
    f"{_LLAMA}.fusion_retriever.QueryFusionRetriever": (Kind.PASSING, "_retrievers"),
    f"{_LLAMA}.router_retriever.RouterRetriever": (Kind.PASSING, "_retrievers"),
    f"{_LLAMA}.transform_retriever.TransformRetriever": (Kind.PASSING, "_retriever"),
    f"{_LLAMA}.recursive_retriever.RecursiveRetriever": (Kind.ALTERING, "_retriever_dict"),
    f"{_LLAMA}.auto_merging_retriever.AutoMergingRetriever": (Kind.FIXED, "_vector_retriever"),
}


def kind_of(retriever: Any) -> Kind | None:
    """A known retriever's kind, or None for an opaque one."""
    name = listed_class(retriever, _KNOWN, _SEARCH_METHODS)
    return _KNOWN[name][0] if name and vars(retriever).keys().isdisjoint(_SEARCH_METHODS) else None


def keeps_count(retriever: Any) -> bool:
    """Whether it is of a `FIXED` class, for a subclass's search has the same effects."""
    name = listed_class(retriever, _KNOWN)
    return name is not None and _KNOWN[name][0] is Kind.FIXED


def wrapped_in(wrapper: Any) -> list[Any]:
    """The retrievers and runnables that a known wrapper holds."""
    parts: list[Any] = []
    rebuilt(wrapper, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
    return parts


def rebuilt(wrapper: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a known wrapper, with each retriever or runnable in it changed."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return list(map(changed, value))
        return change(value)

    name, state = listed_class(wrapper, _KNOWN), state_of(wrapper)
    fields = _KNOWN[name][1].split() if name else ()
    return altered(wrapper, **{field: changed(state[field]) for field in fields if field in state})


def is_retriever(thing: Any) -> bool:
    """Whether it is a retriever of either framework, and not just any runnable."""
    return is_a(thing, *_LANGCHAIN_RETRIEVER) or is_a(thing, *LLAMA_RETRIEVER)
