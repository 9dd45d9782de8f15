"""Find the retrievers inside a chain, an ensemble or a user's own class."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from hybrid_rrf.adapters.registry import LLAMA_RETRIEVER, RUNNABLE, adapt
from hybrid_rrf.core.chunks import is_a
from hybrid_rrf.core.legs import Leg

_RETRIEVERS = (("langchain_core.retrievers", "BaseRetriever"), LLAMA_RETRIEVER)


def held_legs(holder: Any) -> list[tuple[str, Any, Leg]]:
    """Each part with its attribute's name and its leg, unless it leads back to the holder."""
    parts = parts_of(holder)
    return [
        (name, part, adapt(part)) for name, part in parts if id(holder) not in _reachable(part, {})
    ]


def finds_hits(part: Any) -> bool:
    """False for a chain's prompt, model or plain function."""
    return any(map(is_retriever, _reachable(part, {}).values()))


def is_retriever(thing: Any) -> bool:
    """Whether it is a retriever of either framework, and not just any runnable."""
    return any(is_a(thing, *kind) for kind in _RETRIEVERS)


def state_of(retriever: Any) -> dict[str, Any]:
    """An object's attributes, with those that pydantic keeps apart."""
    state: dict[str, Any] = vars(retriever)
    private: dict[str, Any] | None = getattr(retriever, "__pydantic_private__", None)
    return state | private if private else state


def parts_of(holder: Any) -> Iterator[tuple[str, Any]]:
    """The runnables and retrievers in an object's attributes, alone or in lists and dicts."""
    return ((name, part) for name, value in state_of(holder).items() for part in _within(value, 2))


def swapped(value: Any, old: Any, new: Any) -> Any:
    """A copy of an attribute's value with another part in one's place."""
    if isinstance(value, dict):
        return {key: swapped(part, old, new) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [swapped(part, old, new) for part in value]
    return new if value is old else value


def _within(value: Any, levels: int) -> list[Any]:
    if is_a(value, *RUNNABLE) or is_a(value, *LLAMA_RETRIEVER):
        return [value]
    if not (levels and isinstance(value, dict | list | tuple)):
        return []
    inner = (_within(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
    return [part for parts in takewhile(bool, inner) for part in parts]  # documents can be many


def _reachable(part: Any, seen: dict[int, Any]) -> dict[int, Any]:
    """A part and all that it holds, which may lead back to it."""
    seen[id(part)] = part
    for _, inner in parts_of(part):
        if id(inner) not in seen:
            _reachable(inner, seen)
    return seen
