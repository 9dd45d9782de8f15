"""Our stored index as a multiple of LanceDB, on two kinds of vectors: against_lancedb.py FOLDER"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import data
import numpy as np
import speed
import systems
from timing import apart, seconds, shown, side_by_side

from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, _load

NAMES = ("LanceDB", "hybrid-rrf")
FILTERS = ("no filter", "10% pass")


def with_token_means(corpus):
    """The same texts, each as the mean of its tokens' input embeddings, less the corpus's mean.

    These vectors spread more evenly than the model's own, so short codes rank them less well.
    """
    import onnx

    model = _load(DEFAULT_MODEL).model
    graph = onnx.load(next(Path(model._model_dir).rglob("model_quantized.onnx"))).graph
    [table] = (t for t in graph.initializer if t.name.endswith("word_embeddings.weight_quantized"))
    table = onnx.numpy_helper.to_array(table).astype(np.float32)
    texts = [*corpus.texts, *corpus.queries]
    tokens = (model.tokenize([text])[0].ids for text in texts)
    means = np.array([table[ids[1:-1] or ids].mean(axis=0) for ids in tokens])
    means -= means[: len(corpus.texts)].mean(axis=0)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    return replace(corpus, vector_of=dict(zip(texts, means, strict=True)))


def build_seconds(name, source):
    """From importing the library to its first answer."""
    corpus = data.load(source)
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: systems.BUILDERS[name](corpus, folder)(None)(corpus.queries[0]))


def query_rows(vectors, corpus):
    from hybrid_rrf import HybridIndex  # not at the top, since a build's time includes this

    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        index, lance = systems.our_index(corpus, ours), systems.lance(corpus, theirs)
        # Opened again, so that neither of our two ways warms the other's caches.
        retriever = HybridIndex(ours, corpus.embed).as_retriever()
        for name in FILTERS:
            where = speed.FILTERS[name]
            searches = [lance(where), systems.invoking(retriever, where)]
            searches.append(systems.searching(index, where))
            peer, *times = side_by_side(searches, corpus.queries, budget=8)
            row = [f"{vectors}, {name}", shown(peer)]
            for time in times:
                row += [shown(time), f"{peer[0] / time[0]:.1f}"]
            yield [*row, f"{speed.recall(index, corpus, where):.3f}"]


if __name__ == "__main__":
    [source] = sys.argv[1:]
    runs = [[apart(build_seconds, name, source) for name in NAMES] for _ in range(2)]
    theirs, ours = np.min(runs, axis=0)
    print(f"Building: LanceDB {theirs:.3g} s, ours {ours:.3g} s, {ours / theirs:.2f} times as long")
    corpus = data.load(source)
    rows = list(query_rows("the model's vectors", corpus))
    rows += query_rows("centred token means", with_token_means(corpus))
    ways = ["`invoke`", "times as fast", "`index.search`", "times as fast"]
    data.print_table(["query", "LanceDB", *ways, "our recall@100"], rows)
