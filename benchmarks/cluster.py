"""An index on OpenSearch beside the embedded one: cluster.py URL BEIR_FOLDER [CHUNKS]"""

import sys
import uuid
from pathlib import Path

import data
import systems
from opensearchpy import OpenSearch
from timing import latency, seconds, shown

from hybrid_rrf import HybridIndex, evaluate

if __name__ == "__main__":
    client, name, folder = OpenSearch(sys.argv[1], timeout=120), uuid.uuid4().hex, Path(sys.argv[2])
    corpus, rows = data.load(folder, *map(int, sys.argv[3:])), []
    try:
        remote = HybridIndex.from_opensearch(client, name, corpus.embed, shards=4, replicas=1)
        for store, index in (("embedded", HybridIndex(None, corpus.embed)), ("cluster", remote)):
            rate = len(corpus.ids) / seconds(
                lambda i=index: i.upsert(corpus.records(), progress=False)
            )
            searches = [
                systems.invoking(index.as_retriever()),
                systems.invoking(index.as_retriever(), ("tenth", "==", "t7")),
                systems.invoking(index.as_retriever(weights=[1, 0])),
            ]
            ndcg = (
                f"{evaluate(index, folder).scores['all']['fused']['ndcg']:.3f}"
                if (folder / "qrels").exists()
                else "-"
            )
            rows.append(
                [
                    store,
                    f"{rate:,.0f}",
                    *(shown(latency(s, corpus.queries)) for s in searches),
                    ndcg,
                ]
            )
        client.indices.flush(index=name)
        stored = client.indices.stats(index=name)["_all"]["primaries"]["store"]["size_in_bytes"]
    finally:
        client.indices.delete(index=name, ignore_unavailable=True)
    data.print_table(
        ["store", "chunks a second", "query, ms", "10% pass", "lexical leg alone", "nDCG@10"], rows
    )
    print(
        f"{len(corpus.ids):,} chunks, {stored / len(corpus.ids):,.0f} bytes each on the primaries"
    )
