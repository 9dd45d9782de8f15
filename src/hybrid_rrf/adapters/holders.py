"""Find the retrievers inside a chain, an ensemble or a user's own class."""

import inspect
import sys
import sysconfig
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial
from itertools import islice
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, Literal

from hybrid_rrf.adapters.registry import LLAMA_RETRIEVER, RUNNABLE
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.utils.introspection import is_a, state_of

_RETRIEVERS = (("langchain_core.retrievers", "BaseRetriever"), LLAMA_RETRIEVER)
_DATA = (str, int, float, type)
_MAPPINGS, _COLLECTIONS = (dict, UserDict, MappingProxyType), (list, tuple, set, frozenset, deque)
_HOLDERS = (*_MAPPINGS, *_COLLECTIONS, MethodType, partial, FunctionType, SimpleNamespace)
_LLAMA_HOLDERS = tuple(f"llama_index.core.{name}" for name in ("query_engine", "tools", "objects"))
_LEVELS = 6
_LONGEST_READ = 200  # a container in which this many members hold no retriever is data
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def held_retrievers(holder: Any) -> list[Any]:
    """The parts of an object that find hits, but for any that leads back to it."""
    # The holder is kept with the answer, so that no other object can take its identity.
    return once(("held", id(holder)), lambda: (holder, _held(holder)))[1]


def _held(holder: Any) -> list[Any]:
    parts = {id(part): (part, _reachable(part, {})) for part in _parts(holder)}
    return [
        part
        for part, reached in parts.values()
        if id(holder) not in reached and any(map(is_retriever, reached.values()))
    ]


def is_retriever(thing: Any) -> bool:
    """Whether it is a retriever of either framework, and not just any runnable."""
    return any(is_a(thing, *kind) for kind in _RETRIEVERS)


def swapped(value: Any, new: Mapping[int, Any], levels: int = _LEVELS) -> Any:
    """A value with new parts in place of those that have these ids, or else the value itself."""
    if not (levels and type(value) in (dict, list, tuple) and any(_within([value], levels, set()))):
        return new.get(id(value), value)
    if isinstance(value, dict):
        return {key: swapped(part, new, levels - 1) for key, part in value.items()}
    return type(value)(swapped(part, new, levels - 1) for part in value)


def _reachable(part: Any, seen: dict[int, Any]) -> dict[int, Any]:
    seen[id(part)] = part
    for inner in _parts(part):
        if id(inner) not in seen:
            _reachable(inner, seen)
    return seen


def _parts(holder: Any) -> Iterator[Any]:
    return _within(_attributes(holder), _LEVELS, {id(holder)})


def _within(values: Iterable[Any], levels: int, seen: set[int]) -> Iterator[Any]:
    """The runnables and retrievers among some values and all that those hold."""
    values = list(values)
    # A long list has few classes. `type` would not see through LlamaIndex's traced methods.
    roles = {kind: _role(kind) for kind in {value.__class__ for value in values}}
    for value in values if any(roles.values()) else ():
        if (role := roles[value.__class__]) and id(value) not in seen:
            seen.add(id(value))
            if role == "part":
                yield value
            elif levels:
                members = iter(_members(value))
                while found := list(_within(islice(members, _LONGEST_READ), levels - 1, seen)):
                    yield from found


@lru_cache(1024)
def _role(kind: type) -> Literal["part", "holder", None]:
    """Whether a class's objects can be run, may hold one that can, or are neither."""
    if any(
        (base.__module__, base.__name__) in (RUNNABLE, LLAMA_RETRIEVER) for base in kind.__mro__
    ):
        return "part"
    is_read = _is_users(kind.__module__) or kind.__module__.startswith(_LLAMA_HOLDERS)
    return (
        "holder"
        if issubclass(kind, _HOLDERS) or (is_read and not issubclass(kind, _DATA))
        else None
    )


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, _MAPPINGS):
        return list(islice(value.values(), 100 * _LONGEST_READ))  # another thread may change it
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        return _used_by(value) if _is_users(value.__module__) else []
    return _attributes(value)


def _attributes(thing: Any) -> list[Any]:
    """An object's values. A user's class adds its slots, its own attributes and its methods."""
    values = list(state_of(thing).values())
    for kind in type(thing).__mro__:
        for name, value in vars(kind).items() if _is_users(kind.__module__) else ():
            if not name.startswith("__"):
                is_slot = isinstance(value, MemberDescriptorType)
                values.append(getattr(thing, name, None) if is_slot else value)
    return values


def _used_by(function: FunctionType) -> list[Any]:
    try:
        used = inspect.getclosurevars(function)
    except ValueError:  # it names a variable that has no value yet
        return []
    return [*used.nonlocals.values(), *used.globals.values(), *(function.__defaults__ or ())]


@cache
def _is_users(module: str | None) -> bool:
    """Whether code is the user's own. The clients and models of libraries are not searched."""
    name = (module or "").partition(".")[0]
    if name in sys.stdlib_module_names or name == "hybrid_rrf":
        return False
    # A namespace package, such as llama_index, has no file, and a compiled submodule may have none.
    files = (getattr(sys.modules.get(part or ""), "__file__", None) for part in (module, name))
    return not any(file and file.startswith(_LIBRARIES) for file in files)
