"""Run the legs side by side, within the timeout."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar

from hybrid_rrf.core.threads import Job

T = TypeVar("T")
_once = ContextVar[dict[object, Any]]("values of one search")


@dataclass(frozen=True, slots=True)
class Task(Generic[T]):
    """A call to a leg, or to anything else that can fail or hang."""

    work: Callable[[], T]
    only_computes: bool = False


@dataclass(slots=True)
class Outcome(Generic[T]):
    """Each task's value and time, or else its failure."""

    values: dict[str, T] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, BaseException] = field(default_factory=dict)


def run_all(tasks: Mapping[str, Task[T]], timeout: float | None) -> Outcome[T]:
    """Run tasks at the same time. One that misses the timeout fails with a `TimeoutError`."""
    started = perf_counter()
    jobs = {name: Job(partial(_timed, task.work)) for name, task in tasks.items()}
    on_threads = [name for name, t in tasks.items() if timeout is not None or not t.only_computes]
    if timeout is None:
        on_threads = on_threads[:-1]  # with no deadline to watch, this thread can do one of them
    for name in on_threads:
        jobs[name].start()
    for name, job in jobs.items():
        if name not in on_threads:
            job.run()

    outcome = Outcome[T]()
    for name, job in jobs.items():
        try:
            if timeout is not None and not job.wait(started + timeout - perf_counter()):
                raise TimeoutError(f"no answer within the timeout of {timeout} s")
            outcome.values[name], outcome.seconds[name] = job.result()
        except Exception as error:
            outcome.failures[name] = error
    return outcome


@contextmanager
def one_search() -> Iterator[None]:
    """The span within which `once` remembers. The legs' threads inherit it."""
    token = _once.set({})
    try:
        yield
    finally:
        _once.reset(token)


def once(key: object, make: Callable[[], T]) -> T:
    """One value for the whole search, such as the query's vector or the state of a store."""
    values = _once.get({})
    value: T = values[key] if key in values else values.setdefault(key, make())
    return value


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    started = perf_counter()
    return work(), perf_counter() - started
