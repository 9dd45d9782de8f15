"""A filtered hybrid query against each vector store's own filtered query: stores.py BEIR_FOLDER

Postgres is included if HYBRID_RRF_POSTGRES_URL is set, as printed by .ci/postgres start.
"""

import argparse
import logging
import sys
import tempfile
import uuid
from dataclasses import replace
from time import perf_counter

import data
import numpy as np
from llama_index.core import VectorStoreIndex
from store_setups import SETUPS, Slice, documents_of
from systems import DEPTH
from timing import seconds

from hybrid_rrf import HybridRRFRetriever, llama_index
from hybrid_rrf.langchain import RankBM25Retriever

SLICES = [Slice("hundredth", "h7", 0.01), Slice("fifth", "f2", 0.2)]
HEADER = ["store", "chunks", "pass", "its own query, ms", "wrapper, filter on the call"]
HEADER += ["wrapper, filter on the leg", "`from_vector_store`", "attaching, s"]


def first(corpus, size):
    """Chunks with ids that every store takes, and with a key for each of `SLICES`."""
    texts = [text for text in corpus.texts if text][:size]
    ids = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(len(texts))]
    metadata = [{"hundredth": f"h{n % 100}", "fifth": f"f{n % 5}"} for n in range(len(texts))]
    return replace(corpus, ids=ids, texts=texts, metadata=metadata)


def own_query(store, arguments, part):
    """The store's own way to the best `DEPTH` chunks of a slice."""
    if not isinstance(store, VectorStoreIndex):
        return store.as_retriever(search_kwargs={"k": DEPTH, **arguments}).invoke
    if store.vector_store.stores_text:
        return store.as_retriever(similarity_top_k=DEPTH, **arguments).retrieve
    # LlamaIndex's FAISS store takes no filter, so its users filter what it returns.
    sift = store.as_retriever(similarity_top_k=part.hits_to_sift).retrieve
    return lambda query: [n for n in sift(query) if n.metadata[part.key] == part.value][:DEPTH]


def hybrid_queries(store, lexical, attached, arguments, part):
    """With the filter on the call, with it on the leg, and through `from_vector_store`."""
    where = {part.key: part.value}
    if isinstance(store, VectorStoreIndex):
        return [
            llama_index.HybridRRFRetriever([lexical, store.as_retriever()], filters=where).retrieve,
            llama_index.HybridRRFRetriever([lexical, store.as_retriever(**arguments)]).retrieve,
            llama_index.HybridRRFRetriever(attached.retrievers, filters=where).retrieve,
        ]
    wrapper = HybridRRFRetriever([lexical, store.as_retriever()])
    return [
        lambda query: wrapper.invoke(query, filter=where),
        HybridRRFRetriever([lexical, store.as_retriever(search_kwargs=arguments)]).invoke,
        lambda query: attached.invoke(query, filter=where),
    ]


def medians(searches, queries, budget):
    """In ms. The searches take turns at each query, so that a busy machine slows them alike."""
    rounds, deadline = [], perf_counter() + budget
    for query in queries:
        rounds.append([seconds(lambda s=search, q=query: s(q)) for search in searches])
        if len(rounds) >= 5 and perf_counter() > deadline:
            break
    return np.median(rounds, axis=0) * 1000


def rows_for(name, corpus, lexical, folder, budget):
    store, arguments_for = SETUPS[name](corpus, folder)
    started = perf_counter()
    attached = HybridRRFRetriever.from_vector_store(store)
    attaching, size = perf_counter() - started, len(corpus.ids)
    warm_up, *queries = corpus.queries
    for part in SLICES:
        own = own_query(store, arguments_for(part), part)
        ours = hybrid_queries(store, lexical, attached, arguments_for(part), part)
        answers = [search(warm_up) for search in (own, *ours)]
        passing = sum(metadata[part.key] == part.value for metadata in corpus.metadata)
        short = f" (only {len(answers[0])} hits)" if len(answers[0]) < min(DEPTH, passing) else ""
        assert all({hit.metadata[part.key] for hit in hits} == {part.value} for hits in answers)
        theirs, *times = medians([own, *ours], queries, budget)
        ratios = [f"{time / theirs:.2f}" for time in times]
        row = [name, f"{size:,}", f"{part.share:.0%}", f"{theirs:.1f}{short}", *ratios]
        print(*row, sep=" | ", file=sys.stderr)  # as progress
        yield [*row, f"{attaching:.1f}"]


def rows(options):
    whole = data.load(options.folder)
    for size in options.sizes:
        corpus = first(whole, size)
        lexical = RankBM25Retriever.from_documents(documents_of(corpus))
        for name in SETUPS:
            if any(word.lower() in name.lower() for word in options.stores):
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    yield from rows_for(name, corpus, lexical, folder, options.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--stores", nargs="+", default=[""], help="parts of the stores' names")
    parser.add_argument("--sizes", nargs="+", type=int, default=[5_000, 50_000])
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on timing each row")
    logging.disable(logging.WARNING)
    table = list(rows(parser.parse_args()))
    print(f"Each hybrid query's median time, as a multiple of the store's own for {DEPTH} hits.\n")
    data.print_table(HEADER, table)
