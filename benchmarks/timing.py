"""Clocks, memory, and a process of its own for each system."""

import os
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np

warnings.simplefilter("ignore")
os.environ.setdefault("LANCEDB_LOG", "error")


def seconds(work):
    started = perf_counter()
    work()
    return perf_counter() - started


def latency(search, queries, budget=15):
    """The median and 95th percentile in ms."""
    return _summary(_times(search, queries, budget))


def side_by_side(searches, queries, budget=15, turns=10):
    """The `latency` of each search. They take turns, so that a busy machine slows them alike."""
    times = [[] for _ in searches]
    for turn in range(turns):
        for search, its_times in zip(searches, times, strict=True):
            its_times += _times(search, queries[turn::turns], budget / turns)
    return [_summary(its_times) for its_times in times]


def _times(search, queries, budget):
    """Five queries warm up, and none is asked twice."""
    times = []
    for query in queries[:5]:
        search(query)
    deadline = perf_counter() + budget
    for query in queries[5:]:
        started = perf_counter()
        search(query)
        times.append(perf_counter() - started)
        if started > deadline:
            break
    return times


def _summary(times):
    return tuple(np.percentile(times, [50, 95]) * 1000)


def shown(times):
    return "-" if times is None else "{} ({})".format(*map(_rounded, times))


def _rounded(time):
    return f"{time:.3g}" if time < 999 else f"{time:,.0f}"


def peak_megabytes(reset=False):
    """The most memory that this process has held since the last reset. Linux only."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def apart(function, *arguments):
    """Call a function in a new process, so that no system inherits another's memory or threads."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
