"""Searching words inside Postgres, against a copy and against each framework's own hybrid search.

postgres.py quality BEIR_FOLDER...   nDCG@10
postgres.py speed BEIR_FOLDER        query times and attaching, at --times the size

Both need HYBRID_RRF_POSTGRES_URL, as printed by .ci/postgres start.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import data
import numpy as np
import psycopg
import store_setups as setups
from langchain_postgres import PGEngine
from langchain_postgres import PGVectorStore as LangChainStore
from langchain_postgres.v2.hybrid_search_config import HybridSearchConfig, reciprocal_rank_fusion
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores.utils import node_to_metadata_dict
from llama_index.vector_stores.postgres import PGVectorStore
from systems import DEPTH, K, invoking, query_fusion
from timing import apart, peak_megabytes, seconds, shown, side_by_side

from hybrid_rrf import HybridRRFRetriever, create_text_index, llama_index
from hybrid_rrf.evaluation.metrics import Judge
from hybrid_rrf.evaluation.queries import load_queries

HNSW = {"hnsw_m": 16, "hnsw_ef_construction": 64, "hnsw_ef_search": DEPTH}
FILTERS = {"none": None, "1%, with a B-tree": "indexed", "1%, with no index": "plain"}


def run(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def llama_store(url, corpus, **options):
    urls = setups.with_driver(url, "psycopg2"), setups.with_driver(url, "asyncpg")
    size, keys = len(corpus.vector_of[corpus.queries[0]]), {("indexed", "text")}
    return PGVectorStore(*urls, embed_dim=size, indexed_metadata_keys=keys, **options)


def filled(corpus, hybrid_search=True):
    """A new database with LlamaIndex's table. Its two keys each pick a hundredth of the rows."""
    url = setups.new_database()
    llama_store(url, corpus, hybrid_search=hybrid_search).add([])

    def rows():
        for n, (id_, text) in enumerate(zip(corpus.ids, corpus.texts, strict=True)):
            keys = dict.fromkeys(["indexed", "plain"], f"h{n % 100}")
            node = TextNode(id_=id_, metadata=keys, excluded_embed_metadata_keys=list(keys))
            yield id_, text, corpus.vector_of[text], node_to_metadata_dict(node)

    types = {"node_id": "varchar", "text": "varchar", "embedding": "vector", "metadata_": "json"}
    setups.copy_rows(url, "data_llamaindex", types, rows())
    return url


def own_legs(index, key=None):
    given = setups.as_metadata_filters(setups.Slice(key, "h7", 0.01)) if key else {}
    return [
        index.as_retriever(similarity_top_k=DEPTH, vector_store_query_mode=mode, **given)
        for mode in ("default", "sparse")
    ]


def langchains_own(url, corpus):
    """On the same table. Its config keeps the first query that it sees, so each gets a new one."""
    engine = PGEngine.from_connection_string(setups.with_driver(url, "asyncpg"))
    columns = {"id_column": "node_id", "content_column": "text"}
    store = LangChainStore.create_sync(
        engine, setups.embeddings_of(corpus), "data_llamaindex", **columns
    )

    def search(query):
        config = HybridSearchConfig(
            "text_search_tsv",
            fusion_function=reciprocal_rank_fusion,
            primary_top_k=DEPTH,
            secondary_top_k=DEPTH,
        )
        return [hit.id for hit in store.similarity_search(query, K, hybrid_search_config=config)]

    return search


def searches(corpus):
    url = filled(corpus)
    index = setups.index_on(llama_store(url, corpus, hybrid_search=True), corpus, [])
    yield "LangChain's own hybrid search", langchains_own(url, corpus)
    yield "LlamaIndex's own, by RRF", query_fusion(own_legs(index))
    yield "LlamaIndex's own, by scores", query_fusion(own_legs(index), "relative_score")
    yield "ours, on a copy", invoking(HybridRRFRetriever.from_vector_store(index, lexical="memory"))
    yield "ours, on the store's column", invoking(HybridRRFRetriever.from_vector_store(index))
    index = setups.index_on(llama_store(filled(corpus, False), corpus), corpus, [])
    create_text_index(index)
    yield "ours, after `create_text_index`", invoking(HybridRRFRetriever.from_vector_store(index))


def quality(folders):
    table = {}
    for folder in folders:
        queries = load_queries(folder)
        judge = Judge(data.labels_of(folder, queries), K)
        for name, search in searches(data.load(folder)):
            scores = judge.ndcg([search(query.text) for query in queries])
            table.setdefault(name, []).append(scores.mean())
    rows = [[name, *(f"{s:.3f}" for s in [*row, np.mean(row)])] for name, row in table.items()]
    data.print_table(["system", *(folder.name for folder in folders), "mean"], rows)


def asked(corpus):
    """The corpus's queries, and sentences from its texts, with no texts or vectors but theirs."""
    seconds_of = (s for text in corpus.texts for s in re.split(r"(?<=[.?]) ", text)[1:2])
    sentences = [s for s in seconds_of if 8 <= len(s.split()) <= 30][: len(corpus.queries)]
    vectors = dict(zip(sentences, data.vectors_of(sentences, data.DEFAULT_MODEL), strict=True))
    vectors |= {
        text: corpus.vector_of[text].copy() for text in [*corpus.queries, *corpus.texts[:200]]
    }
    return replace(
        corpus, ids=[], texts=corpus.texts[:200], metadata=[], vector_of=vectors
    ), sentences


def attaching(url, corpus, options):
    """Seconds and megabytes, for attaching alone and with the first answer."""
    index = setups.index_on(llama_store(url, corpus, **options), corpus, [])
    before, started = peak_megabytes(reset=True), perf_counter()
    retriever = llama_index.HybridRRFRetriever.from_vector_store(index, check_model=False)
    alone = perf_counter() - started, peak_megabytes() - before
    retriever.retrieve(corpus.queries[0])
    return *alone, perf_counter() - started, peak_megabytes() - before


def speed(folder, sizes, budget):
    whole = data.load(folder)
    corpus, sentences = asked(whole)
    tables = {}
    for times in sizes:
        tables[f"{times * len(whole.ids):,}"] = filled(
            data.enlarged(whole, times) if times > 1 else whole
        )
    tables["`create_text_index`"] = filled(whole, False)
    indexes = {}
    for name, url in tables.items():
        index = "CREATE INDEX ON data_llamaindex USING hnsw (embedding vector_cosine_ops)"
        run(url, "SET maintenance_work_mem = '4GB'", index, "CHECKPOINT")
        options = {"hybrid_search": "`" not in name, "hnsw_kwargs": HNSW, "perform_setup": False}
        indexes[name] = setups.index_on(llama_store(url, corpus, **options), corpus, [])
        took = seconds(lambda name=name: create_text_index(indexes[name]))
        print(f"{name}: create_text_index took {took:.1f} s.", end=" ")
        print(
            "Attaching: {:.2f} s, {:.0f} MB. With the first answer: {:.2f} s, {:.0f} MB.".format(
                *apart(attaching, url, corpus, options)
            )
        )
    attach = llama_index.HybridRRFRetriever.from_vector_store
    ours = [attach(index, check_model=False) for index in indexes.values()]
    rows = []
    for kind, queries in {"short": corpus.queries, "sentences": sentences}.items():
        for name, key in FILTERS.items():
            own = query_fusion(own_legs(next(iter(indexes.values())), key))
            timed = [own, *(one.with_filter(key and {key: "h7"}).retrieve for one in ours)]
            theirs, *times = side_by_side(timed, queries[-300:], budget)
            rows.append(
                [kind, name, shown(theirs), f"{theirs[0] / times[0][0]:.1f}", *map(shown, times)]
            )
    data.print_table(["queries", "filter", "LlamaIndex's own", "times ours", *indexes], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--times", nargs="+", type=int, default=[1])
    parser.add_argument("--seconds", type=float, default=60, help="the most spent on one cell")
    options = parser.parse_args()
    if options.what == "quality":
        quality(options.folders)
    else:
        speed(options.folders[0], options.times, options.seconds)
