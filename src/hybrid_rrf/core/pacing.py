"""Decide how many searches run at once.

Searches that compute gain nothing from many threads: they fight for the GIL, stall the event loop
and miss their timeouts. Searches that wait for a server need many. We cannot know which kind a
user's legs are, so we start with few and add more for as long as the processor is idle.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from time import perf_counter, process_time, thread_time
from weakref import WeakValueDictionary

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
FEWEST_CALLS = min(32, CORES + 4)  # as many as asyncio's own executor runs
MOST_CALLS = 128
TICK, _STUCK_SECONDS = 0.01, 1.0

_has_turn = ContextVar("within an admitted call", default=False)
_queues: WeakValueDictionary[asyncio.AbstractEventLoop, "_Queue"] = WeakValueDictionary()


@asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """Wait until one more search may start. A search within another shares that one's turn."""
    if _has_turn.get():
        yield
        return
    loop = asyncio.get_running_loop()
    queue = _queues.get(loop) or _queues.setdefault(loop, _Queue())
    await queue.enter()
    token = _has_turn.set(True)
    try:
        yield
    finally:
        queue.leave()
        _has_turn.reset(token)


class _Queue:
    """The async searches of one event loop. Only that loop's thread uses it."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(FEWEST_CALLS)
        self._extra = 0  # turns beyond the fewest; each is used once
        self._idle_ticks = 0
        self._moved = perf_counter()
        self._watching = False

    async def enter(self) -> None:
        if not self._watching:
            self._watch()
        await self._turns.acquire()
        self._moved = perf_counter()

    def leave(self) -> None:
        if self._extra:
            self._extra -= 1
        else:
            self._turns.release()

    def _watch(self) -> None:
        self._watching = self._turns.locked()
        if self._watching:
            asyncio.get_running_loop().call_later(TICK, self._add_turns, idle_test(TICK))

    def _add_turns(self, was_idle: Callable[[], bool]) -> None:
        # On a crowded machine a single tick can look idle, so only a run of them adds many.
        self._idle_ticks = min(self._idle_ticks + 1, 8) if was_idle() else 0
        count = max(0, min(2**self._idle_ticks // 4, MOST_CALLS - FEWEST_CALLS - self._extra))
        if perf_counter() - self._moved > _STUCK_SECONDS:
            count = max(count, 1)  # calls that hang without a timeout must not stop all others
        self._extra += count
        for _ in range(count):
            self._turns.release()
        self._watch()


def idle_test(seconds: float) -> Callable[[], bool]:
    """A test, to be made in `seconds`, of whether other threads used under half a core meanwhile.

    If it is made late, the process was kept from running, which is not the same as being idle.
    """
    started, used = perf_counter(), process_time() - thread_time()

    def was_idle() -> bool:
        on_time = perf_counter() - started < seconds + TICK
        return on_time and process_time() - thread_time() - used < seconds / 2

    return was_idle


def parallel_test() -> Callable[[], bool]:
    """A test of whether the process has since used well over one core, or under half of one."""
    started, used = perf_counter(), process_time()

    def is_parallel() -> bool:
        seconds, computed = perf_counter() - started, process_time() - used
        return not seconds / 2 < computed < 1.25 * seconds - TICK

    return is_parallel
