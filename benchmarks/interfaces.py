"""Every way to call us, on a small and a whole corpus: interfaces.py BEIR_FOLDER"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import data
import numpy as np
import systems
from llama_index.core.vector_stores import VectorStoreQuery
from timing import apart, latency, seconds

from hybrid_rrf import HybridIndex, evaluate, tune

REOPEN = """
import sys, time
started = time.perf_counter()
from hybrid_rrf import HybridIndex
def embed(texts): return [[1.0] * 384]
HybridIndex(sys.argv[1], embed, check_model=False).search("network device driver")
print(time.perf_counter() - started)
"""


def typical(work, runs=5):
    return np.median([seconds(work) for _ in range(runs)]) * 1000


def python(*arguments, **environment):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | environment)


def calls(index, corpus):
    langchain, llama = index.as_retriever(), index.as_llama_index_retriever()
    store, nodes = index.as_vector_store(), index.as_llama_index_vector_store()
    reranked = index.as_retriever(rerank=lambda query, texts: list(map(len, texts)))
    with asyncio.Runner() as runner:
        loop = runner.get_loop().run_until_complete
        for length, queries in (("short", corpus.queries[:500]), ("paragraph", corpus.texts[:500])):
            for name, search in {
                "`index.search`": index.search,
                "LangChain `invoke`": langchain.invoke,
                "LangChain `ainvoke`": lambda query: loop(langchain.ainvoke(query)),
                "LlamaIndex `retrieve`": llama.retrieve,
                "LlamaIndex `aretrieve`": lambda query: loop(llama.aretrieve(query)),
                "LangChain vector store": store.similarity_search,
                "LlamaIndex vector store": lambda query: nodes.query(
                    VectorStoreQuery(query_str=query, similarity_top_k=10)
                ),
                "`invoke`, with a reranker that costs nothing": reranked.invoke,
            }.items():
                yield f"{name}, {length}", latency(search, queries)[0]
            yield f"`batch`, a query, {length}", typical(partial(langchain.batch, queries), 3) / 500
            yield (
                f"`abatch`, a query, {length}",
                typical(lambda q=queries: loop(langchain.abatch(q)), 3) / 500,
            )
    fresh = iter(range(10**6))
    yield (
        "`invoke`, a new filter each time",
        latency(
            lambda query: langchain.invoke(
                query, filter={"thousandth": {"$gte": f"m{next(fresh)}"}}
            ),
            corpus.queries,
        )[0],
    )
    yield from threads("vectors given", langchain.invoke, corpus.queries)


def threads(name, search, queries):
    for count, label in ((1, "one thread"), (2, "two threads")):
        with ThreadPoolExecutor(count) as pool:
            parts = [queries[start::count] for start in range(count)]
            work = partial(pool.map, lambda part: [len(search(query)) for query in part], parts)
            yield (
                f"a query, {label}, {name}",
                typical(lambda w=work: list(w()), 3) / len(queries),
            )


def measure(source, size):
    corpus, times = data.load(source, size), {}
    with tempfile.TemporaryDirectory() as scratch:
        index = systems.our_index(corpus, Path(scratch, "index"))
        times |= calls(index, corpus)
        reopenings = [float(python("-c", REOPEN, Path(scratch, "index"))) for _ in range(5)]
        times["import, reopen and first answer"] = np.median(reopenings) * 1000

        labels = [{"query": corpus.texts[n], "relevant": [corpus.ids[n]]} for n in range(300)]
        evaluate(index, labels[:5])
        times["`evaluate`, 300 paragraph queries"] = typical(partial(evaluate, index, labels), 1)
        times["`tune`, the same"] = typical(partial(tune, index, labels), 1)

        def write_and_read(query):
            index.upsert([{"id": corpus.ids[0], "text": query}])
            index.search(query)

        times["one upsert and a query"] = latency(write_and_read, corpus.queries[:200])[0]

        real = HybridIndex(Path(scratch, "real"))
        real.upsert(row | {"vector": corpus.vector_of[row["text"]]} for row in corpus.records())
        times |= threads("with the model", real.as_retriever().invoke, corpus.queries)
        times["`batch`, a query, with the model"] = typical(
            partial(real.as_retriever().batch, corpus.queries), 3
        ) / len(corpus.queries)
        command = (
            "-m",
            "hybrid_rrf",
            "search",
            Path(scratch, "real"),
            "network device driver",
            "--json",
        )
        times["`hybrid-rrf search INDEX`, cold, with the model"] = typical(
            lambda: json.loads(python(*command))
        )
    times["`hybrid-rrf --help`"] = typical(partial(python, "-m", "hybrid_rrf", "--help"))
    times["`python -c 'import hybrid_rrf'`"] = typical(partial(python, "-c", "import hybrid_rrf"))
    return len(corpus.ids), times


if __name__ == "__main__":
    columns = dict(apart(measure, sys.argv[1], size) for size in (500, None))
    rows = [
        [name, *(f"{times[name]:,.{2 if times[name] < 10 else 0}f}" for times in columns.values())]
        for name in columns[500]
    ]
    data.print_table(["median, ms", *(f"{size:,} chunks" for size in columns)], rows)
