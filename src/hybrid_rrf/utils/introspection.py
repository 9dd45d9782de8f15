"""Read, copy and remember things about other people's objects, without changing them."""

import copy
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 100  # renewing a value takes at most a hundredth of the time
_memos: dict[tuple[int, ...], dict[str, Any]] = {}


def is_a(thing: object, module: str, name: str) -> bool:
    """`isinstance` without the import: an object of a class means that its module is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)


def is_stock(thing: Any, module: str, *methods: str) -> bool:
    """Whether these methods are still the library's own. We only bypass code that we know."""
    found = (_method(thing, name) for name in methods)
    return all(getattr(method, "__module__", "").startswith(module) for method in found)


def parameters(thing: Any, method: str) -> Mapping[str, inspect.Parameter]:
    """The parameters that a method declares."""
    function = _method(thing, method)
    return _parameters(function) if callable(function) else {}


def altered(retriever: Any, /, **changes: Any) -> Any:
    """A shallow copy with other attributes, so that calls from many threads never meet."""
    if not changes:
        return retriever
    clone = copy.copy(retriever)
    private = getattr(clone, "__pydantic_private__", None) or {}
    for name, value in changes.items():
        (private if name in private else vars(clone))[name] = value
    return clone


def state_of(thing: Any) -> dict[str, Any]:
    """An object's attributes, with those that pydantic keeps apart."""
    state: dict[str, Any] = getattr(thing, "__dict__", {})
    private: dict[str, Any] | None = getattr(thing, "__pydantic_private__", None)
    return state | private if private else state


@lru_cache(256)
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _method(thing: Any, name: str) -> Any:
    """Not `getattr`, which LangChain's wrappers pass on to what they wrap."""
    return getattr(thing, "__dict__", {}).get(name) or getattr(type(thing), name, None)


def memo(*owners: object) -> dict[str, Any]:
    """A dictionary that lasts while all of its owners do. Its values must not refer to them."""
    key = tuple(map(id, owners))
    if key not in _memos:
        for owner in owners:
            weakref.finalize(owner, _memos.pop, key, None)
    return _memos.setdefault(key, {})


def recent(owner: object, name: str, make: Callable[[], T]) -> T:
    """A value that is slow to work out and seldom changes. The slower, the longer it is kept."""
    known, started = memo(owner), time.monotonic()
    if name not in known or started > known[name][1]:
        made = make()
        known[name] = made, started + _PATIENCE * (time.monotonic() - started)
    value: T = known[name][0]
    return value
