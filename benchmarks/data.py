"""BEIR folders, and their vectors, which are computed once and given to every system."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

DEFAULT_MODEL = "all-MiniLM-L6-v2"
CACHE = platformdirs.user_cache_path("hybrid-rrf") / "benchmark-vectors"


@dataclass
class Corpus:
    ids: list
    texts: list
    metadata: list
    queries: list
    vector_of: dict

    def embed(self, texts):
        return [self.vector_of[text] for text in texts]

    def records(self):
        for id_, text, metadata in zip(self.ids, self.texts, self.metadata, strict=True):
            yield {"id": id_, "text": text, "metadata": metadata}


def read_lines(path):
    with open(path, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def local_model(name, whole_texts):
    # Imported here, so that another commit's source can run on vectors that are in the cache.
    from hybrid_rrf.index.embedding.local_model import LocalModel

    class FirstWindow(LocalModel):
        def windows(self, text, prefix):
            return [text]

    return LocalModel(name) if whole_texts else FirstWindow(name)


def vectors_of(texts, model, whole_texts=False):
    """From the cache if they are there. A name with a slash is run by sentence-transformers.

    Without `whole_texts`, a long text is cut at the model's window, as the peers' models cut it.
    """
    key = [model, texts, "whole"] if whole_texts else [model, texts]
    path = CACHE / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.npy"
    if not path.exists():
        print(f"Embedding {len(texts):,} texts with {model}", file=sys.stderr)
        if "/" in model:
            from sentence_transformers import SentenceTransformer

            vectors = SentenceTransformer(model).encode(texts, normalize_embeddings=True)
        else:
            vectors = local_model(model, whole_texts).documents(texts)
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, np.array(vectors, np.float32))
    return np.load(path)


def load(folder, size=None, model=DEFAULT_MODEL, join=1, whole_texts=False):
    """A folder's first `size` chunks, title and text as one string, and its queries.

    Every `join` documents in a row become one chunk, under the id of the first.
    """
    rows = read_lines(Path(folder, "corpus.jsonl"))
    texts = [f"{row.get('title', '')} {row['text']}".strip() for row in rows]
    rows, texts = (
        rows[::join],
        ["\n\n".join(texts[n : n + join]) for n in range(0, len(rows), join)],
    )
    queries = [row["text"] for row in read_lines(Path(folder, "queries.jsonl"))]
    vector_of = dict(zip(texts, vectors_of(texts, model, whole_texts), strict=True))
    vector_of |= zip(queries, vectors_of(queries, model), strict=True)
    rows = rows[:size]
    metadata = [row.get("metadata", {}) | slices(n) for n, row in enumerate(rows)]
    return Corpus([row["_id"] for row in rows], texts[:size], metadata, queries, vector_of)


def labels_of(folder, queries, join=1):
    """Each query's grades, by the ids that `load` gives."""
    ids = [row["_id"] for row in read_lines(Path(folder, "corpus.jsonl"))]
    chunk_of = {id_: ids[n - n % join] for n, id_ in enumerate(ids)}
    return [{chunk_of.get(id_, id_): grade for id_, grade in q.relevant.items()} for q in queries]


def slices(number):
    """Metadata by which a filter can pick a known share of any corpus."""
    return {"tenth": f"t{number % 10}", "thousandth": f"m{number % 1000}"}


def enlarged(corpus, times):
    """Each copy of a chunk gains a word of its own, and its vector leans towards a stranger's."""
    random, vectors = np.random.default_rng(0), np.array(corpus.embed(corpus.texts))
    large = Corpus(
        [], [], [], corpus.queries, {q: corpus.vector_of[q].copy() for q in corpus.queries}
    )
    for copy in range(times):
        texts = [f"{text} copy{copy}x{n % 5000}" for n, text in enumerate(corpus.texts)]
        blended = vectors + 0.5 * random.permutation(vectors)
        blended /= np.linalg.norm(blended, axis=1, keepdims=True)
        large.ids += [f"{id_}/{copy}" for id_ in corpus.ids]
        large.texts += texts
        large.metadata += corpus.metadata
        large.vector_of |= zip(texts, blended, strict=True)
    return large


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print()
