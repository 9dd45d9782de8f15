"""Run blocking work side by side.

The standard executor does not fit: a hung leg would keep the interpreter from exiting, a
bounded pool deadlocks on nested retrievers, and a caller cannot take back a job that no
thread has reached, which is what keeps fast legs fast.
"""

import asyncio
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

from hybrid_rrf.core.pacing import turn

T = TypeVar("T")
_IDLE_SECONDS, _MOST_IDLE_THREADS = 30, 32
# Within `off_loop` work: the caller's loop, and a future that ends when nobody awaits the work.
_caller = contextvars.ContextVar[tuple[asyncio.AbstractEventLoop, Future[None]]]("async caller")
# For each job that this code runs within, a future that ends if the job is given up.
_given_up = contextvars.ContextVar[tuple[Future[None], ...]]("given up", default=())


class Job(Generic[T]):
    """A function call that runs in a copy of the caller's context."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._context = work, contextvars.copy_context()
        self._running = threading.Lock()
        self._running.acquire()
        self._error: BaseException | None = None

    def start(self) -> "Job[T]":
        """Offer the job to a thread."""
        _pool.add(self)
        return self

    def canceller(self) -> Callable[[], object]:
        """Before the start: a function that cancels the coroutines for which the job then waits."""
        given_up = Future[None]()
        self._context.run(_given_up.set, (*_given_up.get(), given_up))
        return given_up.cancel

    def run(self) -> None:
        """Do the job on this thread."""
        try:
            self._value = self._context.run(self._work)
        except BaseException as error:
            self._error = error
        self._running.release()
        if isinstance(self._error, KeyboardInterrupt):
            raise self._error

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the job ended in time. With no timeout, do it here if no thread has begun it."""
        if timeout is None and self._running.locked() and _pool.take_back(self):
            self.run()
        ended = self._running.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        if ended:
            self._running.release()
        return ended

    def result(self) -> T:
        """Wait for the value, or raise what the function raised."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: deque[Job[Any]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._free = 0

    def add(self, job: Job[Any]) -> None:
        with self._changed:
            self._waiting.append(job)
            if len(self._waiting) <= self._free:
                self._changed.notify()
                return
            self._free += 1
        threading.Thread(target=self._serve, name="hybrid-rrf", daemon=True).start()

    def take_back(self, job: Job[Any]) -> bool:
        with self._changed:
            found = job in self._waiting
            if found:
                self._waiting.remove(job)
            return found

    def _serve(self) -> None:
        while True:
            with self._changed:
                found = self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS)
                self._free -= 1
                if not found:
                    return
                job = self._waiting.popleft()
            job.run()
            del job  # an idle thread must not keep a result alive
            with self._changed:
                if self._free - len(self._waiting) >= _MOST_IDLE_THREADS:
                    return
                self._free += 1


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a child inherits none of the threads


class ForkSafeLock:
    """A lock that a forked child finds open."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.Lock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


async def off_loop(work: Callable[[], T]) -> T:
    """Await blocking work, once it is its turn."""
    loop = asyncio.get_running_loop()
    done, caller = asyncio.Event(), Future[None]()

    def run() -> None:
        job.run()
        with suppress(RuntimeError):  # the caller was cancelled, and its loop has closed
            loop.call_soon_threadsafe(done.set)

    async with turn():
        token = _caller.set((loop, caller))
        job = Job(work)
        _caller.reset(token)
        Job(run).start()
        try:
            await done.wait()
        finally:
            caller.cancel()
    return job.result()


def called_from_async() -> bool:
    """Whether this thread works for a caller who awaits it."""
    caller = _caller.get(None)
    return caller is not None and not caller[1].done()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code, and cancel it if the caller gives up.

    Async clients are bound to one loop. So it runs on an async caller's loop, and for all other
    callers on one loop of our own.
    """
    loop, *caller = _caller.get() if called_from_async() else (_own_loop(os.getpid()),)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    for waiter in (*caller, *_given_up.get()):
        waiter.add_done_callback(lambda _: future.cancel())
    return future.result()


@cache
def _own_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="hybrid-rrf loop", daemon=True).start()
    return loop
