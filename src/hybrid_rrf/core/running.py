"""Ask all legs at once, within the timeout."""

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter

from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.threads import Job

# How a framework's class calls a leg, so that the call shows in that framework's traces.
Observer = Callable[[str, Leg, Request], Ranking]


def unobserved(name: str, leg: Leg, request: Request) -> Ranking:
    """Call a leg and trace nothing."""
    return leg.search(request)


def run_legs(
    calls: Mapping[str, tuple[Leg, Request]], timeout: float | None, observe: Observer, weigh: bool
) -> tuple[dict[str, Ranking], dict[str, float], dict[str, BaseException]]:
    """Each leg's ranking and time, or else its failure."""
    started = perf_counter()
    jobs = {name: Job(partial(_ask, name, *call, observe, weigh)) for name, call in calls.items()}
    away = [
        name
        for name, (leg, request) in calls.items()
        if timeout is not None or leg.blocks(request.shared)
    ]
    if timeout is None:
        away = away[:-1]  # with no deadline to watch, this thread can do one of them
    for name in away:
        jobs[name].start()
    for name, job in jobs.items():
        if name not in away:
            job.run()

    rankings, seconds, failures = {}, {}, dict[str, BaseException]()
    for name, job in jobs.items():
        if timeout is not None and not job.wait(started + timeout - perf_counter()):
            failures[name] = TimeoutError(f"no answer within the timeout of {timeout} s")
            continue
        try:
            rankings[name], seconds[name] = job.result()
        except Exception as error:
            failures[name] = error
    return rankings, seconds, failures


def _ask(
    name: str, leg: Leg, request: Request, observe: Observer, weigh: bool
) -> tuple[Ranking, float]:
    started = perf_counter()
    ranking = observe(name, leg, request)
    # Whatever could hang or fail is done here, where the timeout and on_error apply.
    if request.timeout is not None or request.on_error == "degrade":
        ranking = ranking.loaded()
    if weigh:
        trust = ranking.trust()
        ranking.trust = lambda: trust
    return ranking, perf_counter() - started
