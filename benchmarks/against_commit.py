"""This source against another commit's, taking turns: against_commit.py OTHER_SRC BEIR_FOLDER

Each runs in a process of its own, and only through the names in the manual.
"""

import argparse
import asyncio
import copy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import data
import numpy as np
import speed
import systems
from timing import seconds

TURNS, WRAPPED_CHUNKS = 20, 5000
TENTH, THOUSANDTH = {"tenth": "t7"}, {"thousandth": "m7"}
cases = {}  # in each process, by name: the queries, and a function that times some of them


def each(search):
    return lambda queries: [seconds(partial(search, query)) for query in queries]


def together(search):
    return lambda queries: [seconds(partial(search, queries)) / len(queries)]


def on_an_index(corpus, folder):
    from hybrid_rrf import HybridIndex

    index = HybridIndex(folder, corpus.embed, check_model=False)
    index.upsert(corpus.records(), progress=False)
    langchain, llama = index.as_retriever(), index.as_llama_index_retriever()
    run = asyncio.new_event_loop().run_until_complete
    return {
        "`index.search`": each(index.search),
        "`index.search`, 10% pass": each(partial(index.search, filter=TENTH)),
        "`invoke`": each(langchain.invoke),
        "`invoke`, 10% pass": each(partial(langchain.invoke, filter=TENTH)),
        "`invoke`, 0.1% pass": each(partial(langchain.invoke, filter=THOUSANDTH)),
        "`invoke`, a paragraph": each(langchain.invoke),
        "`ainvoke`": each(lambda query: run(langchain.ainvoke(query))),
        "`retrieve`": each(llama.retrieve),
        "`aretrieve`": each(lambda query: run(llama.aretrieve(query))),
        "`batch`, a query": together(langchain.batch),
        "`abatch`, a query": together(lambda queries: run(langchain.abatch(queries))),
    }


def on_users_stores(corpus, folder):
    from store_setups import langchain_faiss
    from wrapper import instant_legs

    from hybrid_rrf import HybridRRFRetriever, llama_index

    bm25, chroma = systems.langchain_legs(corpus)
    faiss, _ = langchain_faiss(corpus, folder)
    unnamed = [document.model_copy(update={"id": None}) for document in bm25.docs]
    bare = bm25.model_copy(update={"docs": unnamed, "vectorizer": copy.copy(bm25.vectorizer)})
    instant, llama_instant = instant_legs(corpus)
    timers = {
        "two instant legs, LangChain": each(HybridRRFRetriever(instant).invoke),
        "two instant legs, LlamaIndex": each(
            llama_index.HybridRRFRetriever(llama_instant).retrieve
        ),
    }
    for name, retriever in {
        "wrapper on Chroma": HybridRRFRetriever([bm25, chroma]),
        "wrapper on FAISS": HybridRRFRetriever([bm25, faiss.as_retriever()]),
        "wrapper on Chroma, no ids": HybridRRFRetriever([bare, chroma]),
        "wrapper on FAISS, no ids": HybridRRFRetriever([bare, faiss.as_retriever()]),
        "`from_vector_store` on Chroma": HybridRRFRetriever.from_vector_store(chroma.vectorstore),
        "`from_vector_store` on FAISS": HybridRRFRetriever.from_vector_store(faiss),
    }.items():
        timers[name] = each(retriever.invoke)
        timers[f"{name}, 10% pass"] = each(partial(retriever.invoke, filter=TENTH))
    return timers


def set_up(source, build, folder, *corpus_arguments):
    sys.path.insert(0, source)
    import hybrid_rrf

    if not hybrid_rrf.__file__.startswith(source):
        raise ValueError(f"{source} does not hold the package hybrid_rrf.")
    corpus = speed.load(*corpus_arguments)
    for name, timer in build(corpus, folder).items():
        cases[name] = corpus.texts[:400] if "paragraph" in name else corpus.queries, timer
    return list(cases), len(corpus.ids)


def take_turn(name, turn):
    queries, timer = cases[name]
    timer(queries[turn - 1 :: TURNS][:5])  # the other process has just filled the CPU's caches
    return timer(queries[turn::TURNS])


def compare(sources, build, *corpus_arguments):
    with tempfile.TemporaryDirectory() as folder:
        workers = [ProcessPoolExecutor(1, get_context("spawn")) for _ in sources]
        for number, (worker, source) in enumerate(zip(workers, sources, strict=True)):
            job = worker.submit(set_up, source, build, f"{folder}/{number}", *corpus_arguments)
            names, size = job.result()
        for name in names:
            times = [[], []]
            for turn in range(TURNS):
                for side in (0, 1) if turn % 2 else (1, 0):
                    times[side] += workers[side].submit(take_turn, name, turn).result()
            theirs, ours = np.median(times, axis=1) * 1000
            yield [name, f"{size:,}", f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"]
        for worker in workers:
            worker.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("folder")
    parser.add_argument("--times", type=int, default=1, help="enlarge the corpus by this factor")
    options = parser.parse_args()
    sources = [str(path.resolve()) for path in (options.other, Path(__file__).parents[1] / "src")]
    data.load(options.folder, 1)  # this source computes any vectors that are not in the cache
    rows = [
        *compare(sources, on_an_index, options.folder, 500, 1),
        *compare(sources, on_an_index, options.folder, None, options.times),
        *compare(sources, on_users_stores, options.folder, WRAPPED_CHUNKS, 1),
    ]
    data.print_table(["query", "chunks", "the other, ms", "this, ms", "this / the other"], rows)
