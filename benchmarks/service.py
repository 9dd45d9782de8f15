"""Under a service's load: async calls, a hung leg, batches. service.py BEIR_FOLDER [CHUNKS]"""

import asyncio
import gc
import sys
import threading
import time
from functools import partial

import data
import numpy as np
import systems
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from timing import apart, seconds

from hybrid_rrf import HybridIndex, HybridRRFRetriever

CALLS, WRAPPED_CHUNKS = 500, 5000


async def longest_stall(call, queries):
    """The longest time, in ms, for which the event loop ran nothing else; and the answers."""
    gc.collect()  # so that no run pays for the garbage of the one before it
    calls = [asyncio.create_task(call(query)) for query in queries]
    done, longest = asyncio.gather(*calls, return_exceptions=True), 0.0
    while not done.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - started)
    return longest * 1000, done.result()


def with_model(corpus):
    index = HybridIndex()
    index.upsert(row | {"vector": corpus.vector_of[row["text"]]} for row in corpus.records())
    return index


def stalls(index, label, queries):
    index.search(queries[0])  # loads the model
    langchain, llama = index.as_retriever(timeout=1), index.as_llama_index_retriever(timeout=1)
    for name, call, blocking in (
        ("ainvoke", langchain.ainvoke, langchain.invoke),
        ("aretrieve", llama.aretrieve, llama.retrieve),
    ):
        ours, baseline, late = [], [], 0
        for _ in range(3):
            stall, answers = asyncio.run(longest_stall(call, queries))
            ours.append(stall)
            late += sum(isinstance(answer, Exception) for answer in answers)
            threaded = partial(asyncio.to_thread, blocking)
            baseline.append(asyncio.run(longest_stall(threaded, queries))[0])
        yield (
            f"longest stall under {CALLS} `{name}` calls, {label}; {late} failed or timed out",
            f"{np.median(ours):.0f} ms",
            f"{np.median(baseline):.0f} ms under `to_thread`",
        )


def batches(retriever, label, queries):
    retriever.batch(queries[:10])
    ways = (retriever.batch, lambda queries: [retriever.invoke(query) for query in queries])
    times = [[seconds(partial(way, queries)) for way in ways] for _ in range(9)]
    batch, loop = np.median(times, axis=0) * 1000 / len(queries)
    yield f"`batch`, a query, {label}", f"{batch:.2f} ms", f"{loop:.2f} ms in a loop"


def leg(name, wait=lambda: None):
    def search(query):
        wait()
        return [Document(name, id=name)]

    return RunnableLambda(search)


def slow_legs():
    retriever = HybridRRFRetriever([leg(name, partial(time.sleep, 0.2)) for name in "ab"])
    total = seconds(lambda: asyncio.run(longest_stall(retriever.ainvoke, ["q"] * CALLS)))
    one_by_one = f"{CALLS * 0.2:.0f} s one by one"
    yield f"{CALLS} `ainvoke` calls to legs that wait 0.2 s", f"{total:.1f} s", one_by_one


def hung_leg(at_once):
    legs = {"good": leg("good"), "hung": leg("hung", threading.Event().wait)}
    retriever = HybridRRFRetriever(legs, timeout=0.25, on_error="degrade")
    if at_once:
        _, answers = asyncio.run(longest_stall(retriever.ainvoke, ["q"] * 1000))
    else:
        answers = [retriever.invoke("q") for _ in range(1000)]
    return (
        f"after 1,000 calls to a hung leg, {'all at once' if at_once else 'one by one'}",
        f"{threading.active_count()} threads",
        f"{sum(isinstance(hits, list) for hits in answers):,} answered by the other leg",
    )


def measure(source, size=40_000):
    corpus = data.load(source, int(size))
    queries = [corpus.queries[n % len(corpus.queries)] for n in range(CALLS)]
    given = HybridIndex(None, corpus.embed)
    given.upsert(corpus.records(), progress=False)
    for label, index in (("vectors given", given), ("with the model", with_model(corpus))):
        yield from stalls(index, label, queries)
        yield from batches(index.as_retriever(), label, corpus.queries[:200])
    wrapper = HybridRRFRetriever(systems.langchain_legs(data.load(source, WRAPPED_CHUNKS)))
    yield from batches(wrapper, "wrapped BM25 and Chroma", corpus.queries[:200])
    yield from slow_legs()
    yield from (apart(hung_leg, at_once) for at_once in (False, True))


if __name__ == "__main__":
    data.print_table(["measure", "result", "beside it"], list(measure(*sys.argv[1:])))
