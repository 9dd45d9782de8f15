"""A stored index under a service's load: index_load.py BEIR_FOLDER"""

import gc
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from time import sleep

import data
import numpy as np
import systems
from timing import apart, peak_megabytes, seconds

from hybrid_rrf import HybridIndex

CHUNKS, GROUPS, GROUPS_OF_A_USER, MOST_GROUPS_OF_A_CHUNK = 40_000, 5000, 200, 10
SPELLINGS = {
    "$in": lambda groups: {"groups": {"$in": groups}},
    "$or of $contains": lambda groups: {"$or": [{"groups": {"$contains": g}} for g in groups]},
}


def access_lists(source):
    """Each query is by a new user, and takes turns with the same query under no filter."""
    corpus, pick = data.load(source, CHUNKS), random.Random(0)

    def groups(count):
        return [f"group{number}" for number in pick.sample(range(GROUPS), count)]

    lists = [{"groups": groups(pick.randint(1, MOST_GROUPS_OF_A_CHUNK))} for _ in corpus.ids]
    corpus, rows = replace(corpus, metadata=lists), []
    with tempfile.TemporaryDirectory() as folder:
        index = systems.our_index(corpus, folder)
        retriever, records = index.as_retriever(), corpus.records()

        def timed(query, where):
            return seconds(lambda: retriever.invoke(query, filter=where))

        timed(corpus.queries[0], None)
        first, others = during(
            lambda: timed(corpus.queries[0], SPELLINGS["$in"](groups(GROUPS_OF_A_USER))),
            lambda stop: waits(retriever, corpus.queries, stop),
        )
        rows.append(
            ["the first filter on a key", ms(first), f"others take up to {ms(max(others))}"]
        )
        for spelling, written in SPELLINGS.items():
            for when in ("", ", just after a write"):
                times = []
                for query, other in zip(corpus.queries[:300], corpus.queries[::-1], strict=False):
                    plain, where = timed(other, None), written(groups(GROUPS_OF_A_USER))
                    if when:
                        index.upsert([next(records) | {"metadata": {"groups": groups(3)}}])
                    times.append((plain, timed(query, where)))
                plain, filtered = np.median(times, axis=0)
                name = f"{GROUPS_OF_A_USER} groups by {spelling}{when}"
                rows.append([name, ms(filtered), f"{filtered / plain:.1f} times a plain query"])
    return rows


def waits(retriever, queries, stop):
    """How long each query takes until `stop` is set, and one more, which sees the write."""
    times, queries, last = [], cycle(queries), False
    while not last:
        sleep(0.005)
        last = stop.is_set()
        times.append(seconds(lambda: retriever.invoke(next(queries))))
    return times


def during(work, watch):
    """The results of `work`, and of `watch(stop)`, which runs on another thread meanwhile."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch, stop)
        try:
            result = work()
        finally:
            stop.set()
        return result, watching.result()


def read_elsewhere(source, folder, ready, stop, longest):
    corpus = data.load(source)
    retriever = HybridIndex(folder, corpus.embed).as_retriever()
    retriever.invoke(corpus.queries[0])
    ready.set()
    longest.value = max(waits(retriever, corpus.queries, stop))


def reader_waits(source, elsewhere):
    """The longest query during each write. Vectors are given, so no embedding pads the write."""
    corpus, rows = data.load(source), []
    records = list(corpus.records())
    edited = [record | {"metadata": {"edition": 2}} for record in records]
    with tempfile.TemporaryDirectory() as folder:
        index = HybridIndex(folder, corpus.embed)
        index.upsert(records[:12_000], progress=False)
        retriever = index.as_retriever()
        retriever.invoke(corpus.queries[0])

        def in_a_thread(work):
            took, times = during(work, lambda stop: waits(retriever, corpus.queries, stop))
            return took, max(times)

        def in_a_process(work):
            spawn = get_context("spawn")
            ready, stop, longest = spawn.Event(), spawn.Event(), spawn.Value("d")
            reader = spawn.Process(
                target=read_elsewhere, args=(source, folder, ready, stop, longest), daemon=True
            )
            reader.start()
            assert ready.wait(120), "the reader did not start"
            took = work()
            stop.set()
            reader.join()
            assert reader.exitcode == 0
            return took, longest.value

        for name, batch in (("adding", records[12_000:]), ("rewriting", edited)):
            took, longest = (in_a_process if elsewhere else in_a_thread)(
                lambda batch=batch: seconds(lambda: index.upsert(batch, progress=False))
            )
            reader = "another process" if elsewhere else "a thread"
            label = f"longest query of {reader} while {name} {len(batch):,} chunks"
            rows.append([label, ms(longest), f"{longest / took:.1%} of the write"])
    return rows


def rewrites():
    with tempfile.TemporaryDirectory() as folder:
        index = HybridIndex(folder, None)
        index.upsert(["a chunk that stays"])
        gc.collect()
        before = peak_megabytes(reset=True)
        for edition in range(900):
            index.upsert([{"id": "page", "text": f"edition {edition:03} " + "word " * 40_000}])
        growth = peak_megabytes() - before
    return [["one 200 KB chunk rewritten 900 times", f"{growth:.0f} MB", "growth of peak memory"]]


def ms(time):
    return f"{time * 1000:.3g} ms" if time < 0.999 else f"{time:.3g} s"


if __name__ == "__main__":
    [source] = sys.argv[1:]
    rows = apart(access_lists, source)
    rows += apart(reader_waits, source, False) + apart(reader_waits, source, True)
    data.print_table(["load", "measured", "which is"], rows + apart(rewrites))
