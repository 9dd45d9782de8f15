"""Read, copy and remember things about other people's objects, without changing them."""

import copy
import inspect
import os
import sys
import time
import weakref
from collections.abc import Callable, Collection, Container, Mapping
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_memos: dict[tuple[int, ...], dict[str, Any]] = {}
T = TypeVar("T")
_connected = WeakKeyDictionary[Any, Callable[[Any], object]]()


def is_a(thing: object, module: str, name: str) -> bool:
    """`isinstance` without the import: an object of a class means that its module is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)


def listed_class(thing: Any, listed: Container[str], methods: Collection[str] = ()) -> str | None:
    """The full name of a thing's listed class, unless a subclass overrides one of the methods."""
    kinds = type(thing).__mro__
    for kind in kinds:
        if (name := f"{kind.__module__}.{kind.__name__}") in listed:
            added = [vars(other) for other in kinds if other not in kind.__mro__]
            return name if all(space.keys().isdisjoint(methods) for space in added) else None
    return None


def definer(thing: Any, method: str) -> Any:
    """The class that gives a thing a method, or the thing itself if it was patched, or None."""
    spaces = (thing, *type(thing).__mro__)
    return next((one for one in spaces if method in getattr(one, "__dict__", ())), None)


def parameters(thing: Any, method: str) -> Mapping[str, inspect.Parameter]:
    # From the class, since LangChain's wrappers pass other names on to what they wrap.
    function = getattr(type(thing), method, None)
    return _signature(function).parameters if callable(function) else {}


_signature = lru_cache(256)(inspect.signature)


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
    is_model = hasattr(type(thing), "__pydantic_private__")
    return state | (thing.__pydantic_private__ or {}) if is_model else state


def memo(*owners: object) -> dict[str, Any]:
    """A dictionary that lasts while all of its owners do. Its values must not refer to them."""
    key = tuple(map(id, owners))
    if key not in _memos:
        for owner in owners:
            weakref.finalize(owner, _memos.pop, key, None)
    return _memos.setdefault(key, {})


def recent(owner: object, name: str, make: Callable[[], T], patience: int = 100) -> T:
    """A value that is slow to work out and seldom changes. It is kept `patience` times as long."""
    known, started = memo(owner), time.monotonic()
    if name not in known or started > known[name][1]:
        if name in known:  # meanwhile, other threads make do with the old value
            known[name] = known[name][0], started + 1
        made = make()
        known[name] = made, started + patience * (time.monotonic() - started)
    value: T = known[name][0]
    return value


def kept(owner: object, name: str) -> Any:
    """The value that `recent` last gave, however old it is, or None."""
    return memo(owner).get(name, [None])[0]


def after_fork(client: Any, disconnect: Callable[[Any], object]) -> None:
    """Have a forked child drop a client's connections, or it would read its parent's answers."""
    _connected[client] = disconnect


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [drop(one) for one, drop in _connected.items()])
