"""Keep facts about a store that are slow to find out, and drop connections that a fork shares."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from hybrid_rrf.utils.introspection import memo

T = TypeVar("T")
_connected = WeakKeyDictionary[Any, Callable[[Any], object]]()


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
