"""Our wrapper on users' own legs, and ingestion, against the usual ways: wrapper.py BEIR_FOLDER"""

import sys
import tempfile
import uuid

import data
import numpy as np
import systems
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.retrievers import BaseRetriever
from llama_index.core.retrievers import BaseRetriever as LlamaRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from timing import seconds, shown, side_by_side

from hybrid_rrf import HybridIndex, HybridRRFRetriever, llama_index


def row(what, theirs, ours, queries):
    slow, fast = side_by_side([theirs, ours], queries)
    return [what, shown(slow), shown(fast), f"{slow[0] / fast[0]:.1f}"]


def on_chroma(corpus):
    legs, queries = systems.langchain_legs(corpus), corpus.queries
    store, ensemble = legs[1].vectorstore, systems.ensemble_of(legs)
    wrapper = systems.invoking(HybridRRFRetriever(retrievers=legs))
    yield row("wrapper on rank-bm25 and Chroma / `EnsembleRetriever`", ensemble, wrapper, queries)

    # A store must not fail after its leg has answered, so this setting reads every candidate.
    eager = systems.invoking(HybridRRFRetriever(retrievers=legs, on_error="degrade"))
    yield row('the same / with `on_error="degrade"`, which reads all hits', eager, wrapper, queries)

    print(f"Attaching to the collection: {seconds(lambda: HybridIndex.from_chroma(store)):.1f} s")
    attached = HybridRRFRetriever.from_chroma(store)
    yield row("`from_chroma` / `EnsembleRetriever`", ensemble, systems.invoking(attached), queries)
    for share, where in (("10%", ("tenth", "==", "t7")), ("0.1%", ("thousandth", "==", "m7"))):
        options = {"n_results": systems.DEPTH, "where": systems.as_dict(where)}
        yield row(
            f"`from_chroma` / Chroma's own query, {share} pass",
            lambda query, o=options: store._collection.query([corpus.vector_of[query]], **o),
            systems.invoking(attached, where),
            queries,
        )


class Instant(BaseRetriever):
    documents: list

    def _get_relevant_documents(self, query, *, run_manager):
        return self.documents


class LlamaInstant(LlamaRetriever):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def _retrieve(self, query_bundle):
        return self.nodes


def instant_legs(corpus):
    """For each framework, two lists of 100 that share half of their chunks."""
    records = list(corpus.records())
    langchain, llama = [], []
    for rows in records[:100], records[149:49:-1]:
        documents = [Document(r["text"], id=r["id"], metadata=r["metadata"]) for r in rows]
        nodes = [TextNode(id_=r["id"], text=r["text"], metadata=r["metadata"]) for r in rows]
        hits = [NodeWithScore(node=node, score=1 / n) for n, node in enumerate(nodes, 1)]
        langchain.append(Instant(documents=documents))
        llama.append(LlamaInstant(hits))
    return langchain, llama


def on_instant_legs(corpus):
    (legs, llama_legs), queries = instant_legs(corpus), corpus.queries * 3
    ours = systems.invoking(HybridRRFRetriever(retrievers=legs))
    yield row("two instant legs / `EnsembleRetriever`", systems.ensemble_of(legs), ours, queries)
    theirs, ours = systems.query_fusion(llama_legs), llama_index.HybridRRFRetriever(llama_legs)
    yield row("two instant legs / `QueryFusionRetriever`", theirs, ours.retrieve, queries)


def on_mmr(corpus):
    from langchain_community.retrievers import BM25Retriever
    from langchain_community.vectorstores import FAISS

    texts = corpus.texts[:1000]
    store = FAISS.from_texts(texts, DeterministicFakeEmbedding(size=1536))
    legs = [BM25Retriever.from_texts(texts), store.as_retriever(search_type="mmr")]
    theirs, ours = systems.ensemble_of(legs), systems.invoking(HybridRRFRetriever(legs))
    yield row("MMR on 1,000 vectors of 1,536 / `EnsembleRetriever`", theirs, ours, corpus.queries)


def chroma_default_way():
    """Chroma's recipe (float32, padded to 256 tokens, 32 at a time) on the same model's weights."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
    TextEmbedding.add_custom_model("float32", PoolingType.MEAN, True, source, 384)
    model = TextEmbedding("float32", cache_dir=str(data.CACHE.with_name("models"))).model
    model.tokenizer.enable_truncation(max_length=256)
    model.tokenizer.enable_padding(pad_id=0, pad_token="[PAD]", length=256)

    def embed(texts):
        for start in range(0, len(texts), 32):
            output = model.onnx_embed(texts[start : start + 32])
            assert output.model_output.shape[1] == 256
            yield from np.einsum("btd,bt->bd", output.model_output, output.attention_mask)

    return embed


def ingestion(corpus, count=1000):
    ids, texts, embed = corpus.ids[:count], corpus.texts[:count], chroma_default_way()
    collection = systems.chroma_client().create_collection(uuid.uuid4().hex)
    theirs = seconds(lambda: collection.add(ids, list(embed(texts)), documents=texts))
    with tempfile.TemporaryDirectory() as folder:
        index = HybridIndex(folder)
        index.search("load the model")
        ours = seconds(lambda: index.upsert(texts, progress=False))
    rates = f"Chroma's way {count / theirs:.0f}, ours {count / ours:.0f}"
    print(f"Ingesting, chunks a second: {rates} ({theirs / ours:.1f} times)")


if __name__ == "__main__":
    corpus = data.load(sys.argv[1])
    ingestion(corpus)
    rows = [*on_instant_legs(corpus), *on_mmr(corpus), *on_chroma(corpus)]
    data.print_table(["ours / theirs", "theirs, ms", "ours, ms", "times faster"], rows)
