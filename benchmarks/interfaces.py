"""Every way to call us, on indexes and on a user's store of several sizes: interfaces.py FOLDER"""

import asyncio
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import data
import numpy as np
import speed
from llama_index.core.vector_stores import VectorStoreQuery
from store_setups import langchain_faiss
from timing import apart, latency, seconds

from hybrid_rrf import HybridIndex, evaluate, tune

QUERIES, BUDGET = 200, 2
REOPEN = """
import sys
from hybrid_rrf import HybridIndex
def embed(texts): return [[1.0] * 384]
HybridIndex(sys.argv[1], embed, check_model=False).search("network device driver")
"""


def typical(work, runs=3):
    return np.median([seconds(work) for _ in range(runs)]) * 1000


def python(*arguments):
    return partial(subprocess.check_output, [sys.executable, *arguments])


def calls(index, corpus):
    langchain, llama = index.as_retriever(), index.as_llama_index_retriever()
    store, nodes = index.as_vector_store(), index.as_llama_index_vector_store()
    reranked = index.as_retriever(rerank=lambda query, texts: list(map(len, texts)))
    queries, fresh = corpus.queries[:QUERIES], count()

    def node_query(query):
        return VectorStoreQuery(query_str=query, similarity_top_k=10)

    for query in corpus.queries[QUERIES:]:  # so that the first row has no colder a start
        index.search(query)
    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete
        for name, search in {
            "`index.search`": index.search,
            "LangChain `invoke`": langchain.invoke,
            "LangChain `ainvoke`": lambda query: run(langchain.ainvoke(query)),
            "LlamaIndex `retrieve`": llama.retrieve,
            "LlamaIndex `aretrieve`": lambda query: run(llama.aretrieve(query)),
            "vector store: `similarity_search`": store.similarity_search,
            "vector store: `asimilarity_search`": lambda q: run(store.asimilarity_search(q)),
            "vector store: `query`": lambda query: nodes.query(node_query(query)),
            "vector store: `aquery`": lambda query: run(nodes.aquery(node_query(query))),
            "`invoke`, with a reranker that costs nothing": reranked.invoke,
            "`invoke`, with a new filter each time": lambda query: langchain.invoke(
                query, filter={"thousandth": {"$gte": f"m{next(fresh)}"}}
            ),
        }.items():
            yield name, latency(search, queries, BUDGET)[0]
        yield "`invoke`, a paragraph", latency(langchain.invoke, corpus.texts[:QUERIES], BUDGET)[0]
        for name, work in {
            "a loop of `invoke`": lambda: list(map(langchain.invoke, queries)),
            "`batch`": lambda: langchain.batch(queries),
            "`abatch`": lambda: run(langchain.abatch(queries)),
            "`invoke` on two threads": lambda: list(
                ThreadPoolExecutor(2).map(langchain.invoke, queries)
            ),
        }.items():
            yield f"{name}, mean of a query", typical(work) / QUERIES


def on_an_index(source, size, times):
    corpus = speed.load(source, size, times)
    with tempfile.TemporaryDirectory() as folder:
        with HybridIndex(folder, check_model=False) as writer:  # the command then knows the model
            writer.upsert(r | {"vector": corpus.vector_of[r["text"]]} for r in corpus.records())
        del writer
        index = HybridIndex(folder, corpus.embed, check_model=False)
        taken = dict(calls(index, corpus))

        labels = [{"query": corpus.texts[n], "relevant": [corpus.ids[n]]} for n in range(100)]
        evaluate(index, labels[:5])
        taken["`evaluate`, 100 paragraphs"] = typical(partial(evaluate, index, labels), 1)
        taken["`tune`, the same"] = typical(partial(tune, index, labels), 1)
        taken["a new process opens it and answers"] = typical(python("-c", REOPEN, folder), 1)
        command = python("-m", "hybrid_rrf", "search", folder, "network device driver", "--json")
        taken["`hybrid-rrf search`, with the model"] = typical(command, 1)

        def write_and_read(query):
            index.upsert([{"id": corpus.ids[0], "text": query}])
            index.search(query)

        taken["one upsert and a query"] = latency(write_and_read, corpus.queries, BUDGET)[0]
    return f"index of {len(corpus.ids):,}", taken


def on_a_store(source, size):
    corpus = data.load(source, size)
    store, _ = langchain_faiss(corpus, None)
    return f"FAISS of {size:,}", dict(calls(HybridIndex.from_vector_store(store), corpus))


def shown(time):
    return "-" if time is None else f"{time:,.{1 if time < 100 else 0}f}"


if __name__ == "__main__":
    [source] = sys.argv[1:]
    columns = dict(apart(on_an_index, source, *size) for size in ((500, 1), (None, 1), (None, 10)))
    columns |= (apart(on_a_store, source, size) for size in (5000, 50_000))
    names = next(iter(columns.values()))
    rows = [[name, *(shown(taken.get(name)) for taken in columns.values())] for name in names]
    data.print_table(["ms", *columns], rows)
    print(f"hybrid-rrf --help: {typical(python('-m', 'hybrid_rrf', '--help'), 5):.0f} ms")
    print(f"import hybrid_rrf: {typical(python('-c', 'import hybrid_rrf'), 5):.0f} ms")
