"""nDCG@10 of the peers and of us, on the same vectors: quality.py BEIR_FOLDER..."""

import argparse
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import data
import numpy as np
import systems
from timing import apart

from hybrid_rrf import HybridRRFRetriever, llama_index
from hybrid_rrf.evaluation.metrics import Judge
from hybrid_rrf.evaluation.queries import load_queries
from hybrid_rrf.langchain import RankBM25Retriever


def peer_searches(corpus, folder):
    legs = systems.langchain_legs(corpus)
    yield "LangChain ensemble", systems.ensemble_of(legs)
    yield "our wrapper on the ensemble's legs", systems.invoking(HybridRRFRetriever(legs))
    fusion = systems.llama_index(corpus, folder)
    yield "LlamaIndex RRF", fusion(None)
    yield "LlamaIndex score fusion", fusion(None, "relative_score")
    yield "LanceDB", systems.lance(corpus, folder)(None)


def our_searches(corpus):
    bm25, vectors = systems.langchain_legs(corpus)
    analysed = RankBM25Retriever.from_documents(bm25.docs)
    wrapper = HybridRRFRetriever([analysed, vectors])
    twin = llama_index.HybridRRFRetriever([analysed, vectors])
    for query in corpus.queries[:50]:
        if systems.invoking(wrapper)(query) != [node.node_id for node in twin.retrieve(query)]:
            raise SystemExit(f"The two classes rank {query!r} differently.")
    yield "our wrapper on `RankBM25Retriever` and Chroma", systems.invoking(wrapper)
    index = systems.our_index(corpus)
    for name, settings in {
        "our lexical leg": {"weights": [1, 0]},
        "our semantic leg": {"weights": [0, 1]},
        "plain RRF, c = 60": {"c": 60},
        "min-max": {"method": "minmax"},
        "our index, by default": {},
    }.items():
        yield name, systems.invoking(index.as_retriever(**settings))


def score(folder, options):
    """{column: {system: nDCG}}, with a column for each type of query that the set names."""
    load = partial(data.load, folder, model=options.model, join=options.join)
    queries, peers = load_queries(folder), not options.no_peers
    judge = Judge(data.labels_of(folder, queries, options.join), 10)
    types = np.array(["" if query.inferred else query.type for query in queries])
    columns, lists = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        theirs = peer_searches(load(), Path(scratch, folder.name)) if peers else ()
        for name, search in chain(theirs, our_searches(load(whole_texts=options.whole_texts))):
            lists[name] = [search(query.text) for query in queries]
            scores = judge.ndcg(lists[name])
            for kind in dict.fromkeys(types):
                columns.setdefault(f"{folder.name} {kind}".strip(), {})[name] = scores[
                    types == kind
                ].mean()
    return columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default=data.DEFAULT_MODEL)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--join", type=int, default=1, help="join this many documents in a row")
    parser.add_argument(
        "--whole-texts",
        action="store_true",
        help="we embed documents whole, as by default, instead of sharing the peers' vectors",
    )
    arguments = parser.parse_args()
    table = {}
    for folder in arguments.folders:
        table |= apart(score, folder, arguments)
    rows = [
        [
            name,
            *(f"{column[name]:.3f}" for column in table.values()),
            f"{np.mean([c[name] for c in table.values()]):.3f}",
        ]
        for name in next(iter(table.values()))
    ]
    data.print_table(["system", *table, "mean"], rows)
