"""Keep facts about a store that are slow to find out."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from hybrid_rrf.utils.introspection import memo

T = TypeVar("T")
_PATIENCE = 100  # renewing a value takes at most a hundredth of the time


def recent(owner: object, name: str, make: Callable[[], T]) -> T:
    """A value that is slow to work out and seldom changes. The slower, the longer it is kept."""
    known, started = memo(owner), time.monotonic()
    if name not in known or started > known[name][1]:
        made = make()
        known[name] = made, started + _PATIENCE * (time.monotonic() - started)
    value: T = known[name][0]
    return value


def kept(owner: object, name: str) -> Any:
    """The value that `recent` last gave, however old it is, or None."""
    return memo(owner).get(name, [None])[0]
