"""Look into other people's retrievers: open the known ones, and find filters in the rest."""

import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

from hybrid_rrf.adapters import known
from hybrid_rrf.core.concurrency import once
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
_CALLS_DEEP = 6
_LONGEST_READ = 200  # a container in which this many members hold no retriever is data
# These names stand for the work of a runnable or a tool, and for what Python calls unasked.
_FUNCTIONS = {"func", "afunc", "coroutine", "_transform", "_run", "runnables", "bound"}
_IMPLIED = ("__call__", "__getitem__", "__iter__", "__getattr__", "__wrapped__", "func", "fget")
# LlamaIndex resolves a node to the retrievers and query engines here, and calls an engine's _query.
_LINKS = {"object_map", "_query_engine_dict"}
# This code reaches a user's retriever only through the names above.
_BASES = ("pydantic.", "langchain_core.")
_PLUMBING = frozenset({*sys.stdlib_module_names, "pydantic", "langchain_core", "hybrid_rrf"})
_MAPPINGS, _COLLECTIONS = dict | UserDict | MappingProxyType, list | tuple | set | frozenset | deque
_SCHEMAS = {"langchain_core.documents.base", "llama_index.core.schema"}  # of documents and nodes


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


def retrievers_in(holder: Any) -> list[Any]:
    """The parts of a retriever that find hits, but for any that leads back to it."""
    reached = {id(part): (part, reachable(part)) for part in _parts(holder)}
    return [
        part
        for part, others in reached.values()
        if id(holder) not in others and any(map(known.is_retriever, others.values()))
    ]


def reachable(start: Any) -> dict[int, Any]:
    """A runnable or retriever and all others that it may call, by their identities."""
    found, todo = {}, [start]
    for part in todo:
        if id(part) not in found:
            found[id(part)] = part
            todo += _parts(part)
    return found


def _parts(holder: Any) -> list[Any]:
    def find() -> tuple[Any, list[Any]]:
        wrapped = (part for part in known.wrapped_in(holder) if _role(part.__class__) == "part")
        # The holder is kept with the answer, so that no other object can take its identity.
        return holder, [*wrapped, *_named_by_search(holder)]

    return once(("parts", id(holder)), find)[1]


def _named_by_search(retriever: Any) -> Iterator[Any]:
    """Follow the attributes and variables that an opaque retriever's search names, call by call."""
    is_llama = is_a(retriever, *known.LLAMA_RETRIEVER)
    entries = {*(known.LLAMA_SEARCH if is_llama else known.LANGCHAIN_SEARCH)}
    entries |= set() if known.is_retriever(retriever) else _FUNCTIONS
    todo = _attributes(retriever, _LINKS if known.kind_of(retriever) else entries | _LINKS)
    objects, seen, names = [retriever], {id(retriever): retriever}, {*_IMPLIED, "_query"}
    for _ in range(_CALLS_DEEP + 1):
        functions = []
        for value in todo:  # it grows meanwhile
            kind: Any = type(value)
            if id(value) in seen or (role := _role(kind)) == "data":
                continue
            seen[id(value)] = value
            with suppress(Exception):  # a lazy proxy may raise whatever it likes
                if role == "part":
                    yield value
                elif isinstance(value, FunctionType):
                    functions.append(value)
                else:
                    todo += _members(value)
                    if role == "object":
                        todo += _attributes(value, names)
                        objects.append(value)
        if not functions:
            return
        todo, earlier = [], set(names)
        for function in functions:
            module = function.__globals__.get("__name__", "")
            is_plumbing = module.split(".")[0] in _PLUMBING or module == known.LLAMA_RETRIEVER[0]
            names |= frozenset() if is_plumbing else _names_in(function.__code__, strings=True)
            todo += _variables(function, () if is_plumbing else _names_in(function.__code__))
        if new := names - earlier:
            todo += [value for thing in objects for value in _attributes(thing, new)]


@lru_cache(1024)
def _role(kind: Any) -> str:
    bases = {(base.__module__, base.__name__) for base in kind.__mro__}
    if bases & {known.RUNNABLE, known.LLAMA_RETRIEVER}:
        return "part"
    if issubclass(kind, str | Number) or kind.__module__ in _SCHEMAS:
        return "data"
    return "container" if kind in (dict, list, tuple) else "object"


@lru_cache(4096)
def _names_in(code: CodeType, strings: bool = False) -> frozenset[str]:
    """The names in a function and in those within it. A string may be one, for `getattr`."""
    inner = (_names_in(part, strings) for part in code.co_consts if isinstance(part, CodeType))
    quoted = (constant for constant in code.co_consts if strings and isinstance(constant, str))
    return frozenset(code.co_names).union(quoted, *inner)


def _variables(function: FunctionType, names: Iterable[str]) -> list[Any]:
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return [*values, function.__defaults__, function.__kwdefaults__]


def _attributes(thing: Any, names: set[str]) -> list[Any]:
    """What an object, class or module has under some names. No property is run."""
    is_class = issubclass(type(thing), type)
    kinds = (thing if is_class else type(thing)).__mro__[:-1]
    spaces: list[Any] = [vars(kind) for kind in kinds if not kind.__module__.startswith(_BASES)]
    spaces += [] if is_class else [state_of(thing)]
    found = [(name, space[name]) for space in spaces for name in space.keys() & names]
    return [getattr(thing, n, None) if type(v) is MemberDescriptorType else v for n, v in found]


def _members(value: Any) -> Iterable[Any]:
    members = value.values() if isinstance(value, _MAPPINGS) else value
    if members is not value or isinstance(value, _COLLECTIONS):
        first = list(islice(members, _LONGEST_READ))
        roles = set(map(_role, set(map(type, first))))
        return list(members) if "part" in roles else first if roles - {"data"} else ()
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    return [value.args, value.keywords] if isinstance(value, partial) else ()
