"""Remember things about other people's objects, without changing them or keeping them alive."""

import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 100  # renewing a value takes at most a hundredth of the time
_memos: dict[tuple[int, ...], dict[str, Any]] = {}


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
