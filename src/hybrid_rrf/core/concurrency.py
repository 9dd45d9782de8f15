"""Run legs side by side, within a timeout, for sync and async callers."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from queue import Empty, SimpleQueue
from threading import Lock, Semaphore, Thread
from time import perf_counter, sleep
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_MOST_LATE_CALLS, _SHORTEST_PAUSE = 16, 0.5
_IDLE_SECONDS, _ITEMS_BETWEEN_PAUSES = 30, 32

# Within `off_loop` work: the caller's loop, and a future that ends when nobody awaits the work.
_caller = ContextVar[tuple[asyncio.AbstractEventLoop, Future[None]]]("async caller")
# For each `run_all` with a timeout that this code runs within, a future that ends at the deadline.
_deadlines = ContextVar[tuple[Future[None], ...]]("deadlines", default=())
_once = ContextVar[dict[object, Any]]("values of one search")
_searches: set[int] = set()  # those that are under way


class ForkSafeLock:
    """A lock that a forked child finds open."""

    def __init__(self) -> None:
        self._locks: dict[int, Lock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), Lock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for a while."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def start(work: Callable[[], T]) -> Future[T]:
    """Do work on another thread, in a copy of the caller's context.

    The standard executor does not fit: a hung leg would keep the interpreter from exiting, and
    a bounded pool deadlocks on nested retrievers.
    """
    future: Future[T] = Future()
    context = copy_context()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(work))
            except BaseException as error:
                future.set_exception(error)

    jobs, idle = _pool(os.getpid())
    future.add_done_callback(lambda _: idle.release())  # before the caller can bring its next job
    jobs.put(run)
    if not idle.acquire(blocking=False):
        Thread(target=_serve, args=(jobs, idle), name="hybrid-rrf", daemon=True).start()
    return future


@cache
def _pool(process: int) -> tuple[SimpleQueue[Callable[[], None]], Semaphore]:
    """The waiting jobs and the count of idle threads. A forked child inherits no threads."""
    return SimpleQueue(), Semaphore(0)


def _serve(jobs: SimpleQueue[Callable[[], None]], idle: Semaphore) -> None:
    while True:
        try:
            jobs.get(timeout=_IDLE_SECONDS)()
        except Empty:
            if idle.acquire(blocking=False):
                return


@dataclass(frozen=True, slots=True)
class Task(Generic[T]):
    """A call to a leg, or to anything else that can fail or hang."""

    work: Callable[[], T]
    owner: Hashable  # equal for all calls to one thing, such as the `id` of the user's object
    inline: bool = False  # whether a thread would cost more than it gains


@dataclass(slots=True)
class Outcome(Generic[T]):
    """Each task's value and time, or else its failure."""

    values: dict[str, T] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, BaseException] = field(default_factory=dict)


def run_all(
    tasks: Mapping[str, Task[T]], timeout: float | None, limit: int | None = None
) -> Outcome[T]:
    """Run tasks at once, up to any limit. Under a timeout all do, and a late one fails."""
    if timeout is None:
        # With no deadline to watch, this thread does one task, and all that are better inline.
        on_threads = [name for name, task in tasks.items() if not task.inline][:limit][:-1]
        jobs = {name: start(partial(_timed, tasks[name])) for name in on_threads}
        answers = {name: _timed(task) for name, task in tasks.items() if name not in jobs}
        for name, job in jobs.items():  # and any that no thread has begun by now
            answers[name] = _timed(tasks[name]) if job.cancel() else job.result()
    else:
        answers = _run_until(timeout, tasks)
    outcome: Outcome[T] = Outcome()
    for name in tasks:
        if isinstance(answer := answers[name], Exception):
            outcome.failures[name] = answer
        else:
            outcome.values[name], outcome.seconds[name] = answer
    return outcome


def _timed(task: Task[T]) -> tuple[T, float] | Exception:
    started = perf_counter()
    try:
        return task.work(), perf_counter() - started
    except Exception as error:
        return error


# The owner and time of each call that missed its timeout, since that owner last answered.
_late: dict[Future[Any], tuple[Hashable, float]] = {}
_late_lock, _loop_lock = ForkSafeLock(), ForkSafeLock()


def _run_until(timeout: float, tasks: Mapping[str, Task[T]]) -> dict[str, Any]:
    """Python cannot stop a thread, so an owner with many late calls is only tried now and then."""
    jobs, deadline, now = {}, Future[None](), perf_counter()
    with _late_lock, holding(_deadlines, (*_deadlines.get(), deadline)):
        for name, task in tasks.items():
            times = [at for job, (its, at) in _late.items() if its == task.owner and not job.done()]
            if len(times) < _MOST_LATE_CALLS:
                jobs[name] = start(partial(_timed, task))
            # The pauses grow with the outage, so that even a day of it costs few threads.
            elif now - max(times) > max(_SHORTEST_PAUSE, (now - min(times)) / 10):
                jobs[name] = start(partial(_timed, task))
                _late[jobs[name]] = task.owner, now  # at once, so that only one call is let through
    done, late = wait(jobs.values(), timeout)
    if late:
        deadline.cancel()
    with _late_lock:
        owners = {job: tasks[name].owner for name, job in jobs.items()}
        _late.update({job: (owners[job], perf_counter()) for job in late})
        answered = {owners[job] for job in done}
        for job in [job for job, (owner, _) in _late.items() if owner in answered or job.done()]:
            del _late[job]
    reasons = dict.fromkeys(tasks, "not asked, as earlier calls still hang past the timeout")
    reasons |= dict.fromkeys(jobs, f"no answer within the timeout of {timeout} s")
    results = {name: job.result() for name, job in jobs.items() if job in done}
    return {name: results.get(name, TimeoutError(reasons[name])) for name in tasks}


async def off_loop(work: Callable[[], T]) -> T:
    """Await blocking work."""
    awaited: Future[None] = Future()
    with holding(_caller, (asyncio.get_running_loop(), awaited)):
        job = start(work)
    try:
        return await asyncio.wrap_future(job)
    finally:
        awaited.cancel()


def called_from_async() -> bool:
    """Whether this thread works for a caller who awaits it."""
    caller = _caller.get(None)
    return caller is not None and not caller[1].done()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code, and cancel it if the caller gives up.

    Async clients are bound to one loop. So it runs on an async caller's loop, and for all other
    callers on one loop of our own.
    """
    loop, *caller = _caller.get() if called_from_async() else (own_loop(),)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    for waiter in (*caller, *_deadlines.get()):
        waiter.add_done_callback(lambda _: future.cancel())
    return future.result()


def own_loop() -> asyncio.AbstractEventLoop:
    """One loop on a thread of ours. A forked child needs another."""
    with _loop_lock:
        return _loop_of(os.getpid())


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="hybrid-rrf loop", daemon=True).start()
    return loop


@contextmanager
def one_search() -> Iterator[None]:
    """The span within which `once` remembers. The legs' threads inherit it."""
    values: dict[object, Any] = {}
    _searches.add(id(values))
    try:
        with holding(_once, values):
            yield
    finally:
        _searches.remove(id(values))


def once(key: object, make: Callable[[], T]) -> T:
    """One value for the whole search, such as the query's vector or the state of a store."""
    values = _once.get({})
    with values.setdefault((key, Lock), Lock()):  # a leg that asks meanwhile waits for it
        value: T = values[key] if key in values else values.setdefault(key, make())
    return value


def giving_way(items: Iterable[T]) -> Iterator[T]:
    """The items of a long loop, with short pauses while other searches are under way.

    A search lets go of the GIL dozens of times, and would wait 5 ms for it after each.
    """
    own = {id(_once.get(None))}
    for count, item in enumerate(items, 1):
        if not count % _ITEMS_BETWEEN_PAUSES and not _searches <= own:
            sleep(0)
        yield item
