"""nDCG@10 of the peers and of us, on the same vectors: quality.py BEIR_FOLDER..."""

import argparse
import tempfile
from pathlib import Path

import data
import numpy as np
import systems
from timing import apart

from hybrid_rrf import HybridRRFRetriever, llama_index
from hybrid_rrf.evaluation.metrics import Judge
from hybrid_rrf.evaluation.queries import load_queries
from hybrid_rrf.langchain import RankBM25Retriever


def searches(corpus, folder, peers):
    if peers:
        legs = systems.langchain_legs(corpus)
        yield "LangChain ensemble", systems.ensemble_of(legs)
        yield (
            "our LangChain class on its legs",
            systems.invoking(HybridRRFRetriever(retrievers=legs)),
        )
        wrapper = llama_index.HybridRRFRetriever(legs)
        yield "our LlamaIndex class on its legs", lambda q: [n.node_id for n in wrapper.retrieve(q)]
        analysed = [RankBM25Retriever.from_documents(legs[0].docs), legs[1]]
        yield "the same with `RankBM25Retriever`", systems.invoking(HybridRRFRetriever(analysed))
        fusion = systems.llama_index(corpus, folder)
        yield "LlamaIndex RRF", fusion(None)
        yield "LlamaIndex score fusion", fusion(None, "relative_score")
        yield "LanceDB", systems.lance(corpus, folder)(None)
    index = systems.our_index(corpus)
    for name, settings in {
        "our lexical leg": {"weights": [1, 0]},
        "our semantic leg": {"weights": [0, 1]},
        "plain RRF, c = 60": {"c": 60},
        "min-max": {"method": "minmax", "weights": [1, 1]},
        "hybrid-rrf, default": {},
    }.items():
        yield name, systems.invoking(index.as_retriever(**settings))
    weights = [index.search(query).fusion.weights["semantic"] for query in corpus.queries]
    print(f"{folder.name}: the semantic leg's median weight is {np.median(weights):.2f} of 2")


def score(folder, model, peers):
    """{column: {system: nDCG}}, with a column for each type of query that the set names."""
    corpus, queries = data.load(folder, model=model), load_queries(folder)
    judge = Judge([query.relevant for query in queries], 10)
    types = np.array(["" if query.inferred else query.type for query in queries])
    columns, lists = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, search in searches(corpus, Path(scratch, folder.name), peers):
            lists[name] = [search(query.text) for query in queries]
            scores = judge.ndcg(lists[name])
            for kind in dict.fromkeys(types):
                columns.setdefault(f"{folder.name} {kind}".strip(), {})[name] = scores[
                    types == kind
                ].mean()
    if (
        peers
        and lists["our LangChain class on its legs"] != lists["our LlamaIndex class on its legs"]
    ):
        raise SystemExit(f"The two classes rank {folder.name} differently.")
    return columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default=data.DEFAULT_MODEL)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    table = {}
    for folder in arguments.folders:
        table |= apart(score, folder, arguments.model, not arguments.no_peers)
    rows = [
        [
            name,
            *(f"{column[name]:.3f}" for column in table.values()),
            f"{np.mean([c[name] for c in table.values()]):.3f}",
        ]
        for name in next(iter(table.values()))
    ]
    data.print_table(["system", *table, "mean"], rows)
