"""Run the legs side by side, within the timeout."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Lock
from time import perf_counter, sleep
from typing import Any, Generic, TypeVar

from hybrid_rrf.core.pacing import CORES, TICK, idle_test, parallel_test
from hybrid_rrf.core.threads import ForkSafeLock, Job

T = TypeVar("T")
_once = ContextVar[dict[object, Any]]("values of one search")
_searches: set[int] = set()  # those that are under way
BATCH_CONCURRENCY, _LONGEST_TICK = 16, 0.2
_MOST_LATE_CALLS, _SHORTEST_PAUSE = 16, 0.5
_ITEMS_BETWEEN_PAUSES = 32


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


class _LateCalls:
    """The calls that missed their timeout and still hold a thread, since their owner last answered.

    Python cannot stop a thread, so an owner with many of them is only tried now and then.
    """

    def __init__(self) -> None:
        self._calls: dict[Job[Any], tuple[Hashable, float]] = {}
        self._lock = ForkSafeLock()

    def admit(self, job: Job[Any], owner: Hashable) -> bool:
        """Whether the job may start."""
        with self._lock:
            self._calls = {call: its for call, its in self._calls.items() if not call.wait(0)}
            times, now = [at for its, at in self._calls.values() if its == owner], perf_counter()
            if len(times) < _MOST_LATE_CALLS:
                return True
            # The pauses grow with the outage, so that even a day of it costs few threads.
            if now - max(times) < max(_SHORTEST_PAUSE, (now - min(times)) / 10):
                return False
            self._calls[job] = owner, now  # at once, so that only one call is let through
            return True

    def record(self, job: Job[Any], owner: Hashable, in_time: bool) -> None:
        """Count a late call, or forget them all if the owner has answered."""
        with self._lock:
            if in_time:
                self._calls = {c: its for c, its in self._calls.items() if its[0] != owner}
            else:
                self._calls[job] = owner, perf_counter()


_late_calls = _LateCalls()


def run_all(tasks: Mapping[str, Task[T]], timeout: float | None) -> Outcome[T]:
    """Run tasks at the same time. One that misses the timeout fails with a `TimeoutError`."""
    jobs = {name: Job(partial(_timed, task.work)) for name, task in tasks.items()}
    outcome: Outcome[T] = Outcome()
    if timeout is None:
        # With no deadline to watch, this thread does one task, and all that are better inline.
        on_threads = [name for name, task in tasks.items() if not task.inline][:-1]
        for name in on_threads:
            jobs[name].start()
        for name, job in jobs.items():
            if name not in on_threads:
                job.run()
    else:
        outcome.failures = _run_until(timeout, jobs, tasks)
    for name, job in jobs.items():
        if name not in outcome.failures:
            try:
                outcome.values[name], outcome.seconds[name] = job.result()
            except Exception as error:
                outcome.failures[name] = error
    return outcome


def _run_until(
    timeout: float, jobs: Mapping[str, Job[Any]], tasks: Mapping[str, Task[Any]]
) -> dict[str, BaseException]:
    """Start the jobs and wait for them. Gives an error for each that has not ended in time."""
    end, failures = perf_counter() + timeout, dict[str, BaseException]()
    cancel = {name: job.canceller() for name, job in jobs.items()}
    for name, job in jobs.items():
        if _late_calls.admit(job, tasks[name].owner):
            job.start()
        else:
            failures[name] = TimeoutError("not asked, as earlier calls still hang past the timeout")
    for name in [name for name in jobs if name not in failures]:
        in_time = jobs[name].wait(end - perf_counter())
        _late_calls.record(jobs[name], tasks[name].owner, in_time)
        if not in_time:
            cancel[name]()
            failures[name] = TimeoutError(f"no answer within the timeout of {timeout} s")
    return failures


def run_batch(calls: Sequence[Callable[[], T]], most_threads: int | None = None) -> list[T]:
    """Make the calls on this thread, and on more threads if they turn out to wait."""
    results: dict[int, T] = {}
    todo, all_started = iter(list(enumerate(calls))), Event()

    def work(goes_on: Callable[[], bool] = lambda: True) -> None:
        try:
            for position, call in todo:
                results[position] = copy_context().run(call)
                if not goes_on():
                    return
        except BaseException:
            list(todo)  # no thread starts another call
            all_started.set()
            raise
        all_started.set()

    def add_threads() -> list[Job[None]]:
        most = min(most_threads or BATCH_CONCURRENCY, len(calls)) - 1
        # A store that computes outside the GIL can use a second core. This thread finds out.
        helpers = [Job(partial(work, parallel_test())).start()] if most and CORES > 1 else []
        tick, was_idle = TICK, idle_test(TICK)
        while not all_started.wait(tick):
            if was_idle():
                room = most - len(helpers)
                helpers += [Job(work).start() for _ in range(min(room, len(helpers) + 3))]
            else:  # each look takes the GIL from the thread that works
                tick = min(2 * tick, _LONGEST_TICK)
            was_idle = idle_test(tick)
        return helpers

    watcher = Job(add_threads).start()
    work()
    for helper in watcher.result():
        helper.result()
    return [results[position] for position in range(len(calls))]


@contextmanager
def one_search() -> Iterator[None]:
    """The span within which `once` remembers. The legs' threads inherit it."""
    values: dict[object, Any] = {}
    token = _once.set(values)
    _searches.add(id(values))
    try:
        yield
    finally:
        _searches.remove(id(values))
        _once.reset(token)


def has_spare_core() -> bool:
    """Whether this is the only search under way, so that a second thread would find a core."""
    return CORES > 1 and _searches == {id(_once.get(None))}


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


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    started = perf_counter()
    return work(), perf_counter() - started
