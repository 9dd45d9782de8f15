"""Read and copy a user's retriever without changing it."""

import copy
import inspect
from typing import Any

from hybrid_rrf.core.errors import FilterError
from hybrid_rrf.core.filter_syntax import parse_filter
from hybrid_rrf.core.filters import Filter, all_of
from hybrid_rrf.core.legs import OpaqueFilter

_FILTER_ARGUMENTS = ("filter", "filters", "where", "pre_filter", "expr")
_OPAQUE_ARGUMENTS = ("where_document", "ids")

OwnFilters = list[Filter | OpaqueFilter]


def is_stock(thing: Any, module: str, *methods: str) -> bool:
    """Whether these methods are still the library's own. We only bypass code that we know."""
    found = (_method(thing, name) for name in methods)
    return all(getattr(method, "__module__", "").startswith(module) for method in found)


def takes(thing: Any, method: str, argument: str) -> bool:
    """Whether a method declares an argument."""
    function = _method(thing, method)
    return callable(function) and argument in inspect.signature(function).parameters


def altered(retriever: Any, /, **changes: Any) -> Any:
    """A shallow copy with other attributes, so that calls from many threads never meet."""
    clone = copy.copy(retriever)
    vars(clone).update(changes)
    return clone


def read_filter(source: Any) -> OwnFilters:
    """A leg's own filter in our terms, or else marked as one that we cannot read."""
    try:
        where = parse_filter(source)
    except FilterError as error:
        return [OpaqueFilter(str(error).rstrip("."))]
    return [] if where is None else [where]


def read_arguments(arguments: Any) -> OwnFilters:
    """The filters among the keyword arguments that a retriever hands to its store."""
    found: OwnFilters = []
    for name, value in arguments.items() if isinstance(arguments, dict) else ():
        if name in _FILTER_ARGUMENTS:
            found += read_filter(value)
        elif name in _OPAQUE_ARGUMENTS and value is not None:
            found.append(OpaqueFilter(name))
    return found


def is_within(own: Any, where: Filter | None) -> bool:
    """Whether a filter already says all that a leg's own does."""
    return all(
        not isinstance(part, OpaqueFilter) and all_of(where, part) == where
        for part in read_filter(own)
    )


def _method(thing: Any, name: str) -> Any:
    """Not `getattr`, which LangChain's wrappers pass on to what they wrap."""
    return getattr(thing, "__dict__", {}).get(name) or getattr(type(thing), name, None)
