"""Find the retrievers that another one reaches, so that their filters can bind every leg."""

import sys
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

from hybrid_rrf.adapters import known
from hybrid_rrf.core.concurrency import once
from hybrid_rrf.utils.introspection import is_a, state_of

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
