"""What a cross-encoder adds to nDCG@10, and its CPU time: reranking.py BEIR_FOLDER..."""

import argparse
import random
import time
from pathlib import Path

import data
import numpy as np
import systems
import torch
from sentence_transformers import CrossEncoder

from hybrid_rrf.evaluation.metrics import Judge
from hybrid_rrf.evaluation.queries import load_queries


def measure(folder, model, count):
    """nDCG without the reranker, by its order alone and with its vote; then CPU ms a query."""
    queries = load_queries(folder)
    queries = random.Random(0).sample(queries, min(count, len(queries)))
    index, seconds = systems.our_index(data.load(folder)), []

    def rerank(query, texts):
        start = time.process_time()
        scores = model.predict([(query, text) for text in texts], batch_size=4)
        seconds.append(time.process_time() - start)
        return scores

    retriever = index.as_retriever(rerank=rerank)
    results = [retriever.search(query.text) for query in queries]
    rankings = (
        [[hit.id for hit in index.search(query.text)] for query in queries],
        [result.fusion.lists["rerank"].ids for result in results],
        [[hit.id for hit in result] for result in results],
    )
    judge = Judge([query.relevant for query in queries], 10)
    return [*(judge.ndcg(lists).mean() for lists in rankings), 1000 * np.mean(seconds)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--queries", type=int, default=50, help="how many to draw from each set")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    model = CrossEncoder(arguments.model)
    table = {f.name: measure(f, model, arguments.queries) for f in arguments.folders}
    table["mean"] = np.mean(list(table.values()), axis=0)
    data.print_table(
        ["set", "default", "the reranker alone", "with its vote", "CPU ms a query"],
        [[name, *(f"{v:.3f}" for v in row[:3]), f"{row[3]:.0f}"] for name, row in table.items()],
    )
