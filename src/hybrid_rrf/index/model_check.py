"""Know a model by what it outputs: embed a few stored texts again, and compare the vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from hybrid_rrf.core.chunks import Chunk, searched_text
from hybrid_rrf.core.concurrency import ForkSafeLock
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.migrations import follow_prefixes, may_lack_prefixes
from hybrid_rrf.index.protocol import Store
from hybrid_rrf.utils.arrays import Array, unit

# Cosines. One model in int8 and in float32 agrees to .99; its closest relatives reach .7.
_SAME_TEXT, _SAME_MODEL = 0.95, 0.8
_READ_CHUNKS, _COMPARED_CHUNKS = 64, 5
# In characters. Added metadata drowns a short text, and a model may cut a long one.
_BEST_LENGTH, _CUTS = 500, (250, 500, 1000, 2000, 4000)


class ModelCheck:
    """Holds an embedder to a store's vectors, and to the first ones that are given. Once each."""

    def __init__(self, store: Store, embedder: Embedder, enabled: bool) -> None:
        self._store, self._embedder, self.enabled = store, embedder, enabled
        self._lock, self._given_passed = ForkSafeLock(), False
        self.has_passed = not (enabled or may_lack_prefixes(embedder))

    def check_stored(self) -> None:
        """Raise unless the embedder made the stored vectors. An empty store proves nothing."""
        with self._lock:
            if not self.has_passed:
                chunks = list(islice(self._store.find(vectors=True), _READ_CHUNKS))
                self._require(_sample(chunks), "the stored vectors")
                self.has_passed = bool(chunks)

    def check_write(self, chunks: Sequence[Chunk]) -> None:
        """Raise unless the embedder made the stored vectors, and those that come with chunks."""
        self.check_stored()
        if not self._given_passed and (given := _sample(chunks)):
            self._require(given, "the vectors that were given")
            self._given_passed = True

    def recognises(self, store: Store) -> bool:
        """Whether the embedder made another store's vectors."""
        chunks = _sample(islice(store.find(vectors=True), _READ_CHUNKS))
        return bool(chunks) and _reproduces(self._embedder, chunks)

    def _require(self, chunks: Sequence[Chunk], vectors: str) -> None:
        embedder = self._embedder
        if chunks and not self.has_passed:
            follow_prefixes(embedder, lambda model: _agreement(model, chunks).mean(), _SAME_MODEL)
        if not (chunks and self.enabled) or _reproduces(embedder, chunks):
            return
        if code := self._store.as_stored:
            coded = replace(embedder, embed_documents=lambda texts: code(embedder.documents(texts)))
            if _reproduces(coded, chunks):
                return
        theirs, ours = len(chunks[0].vector), len(embedder.documents([chunks[0].text])[0])
        sizes = f" They have {theirs} dimensions, and it gives {ours}." if theirs != ours else ""
        stored = self._store.stored_settings()
        built = f"The index was built with {stored.model!r}. " if stored else ""
        raise ValueError(
            f"{built}The embedding model {embedder.name!r} does not reproduce {vectors}, so "
            f"another model made them, and results would be random.{sizes} Pass the model "
            "that made them as embedding=, or embed the texts again: with reembed=True, "
            "hybrid-rrf index --reembed or copy_to a new index, or by leaving given vectors out. "
            "If they were made from something else, such as summaries or images, pass "
            "check_model=False."
        )


def _sample(chunks: Iterable[Chunk]) -> list[Chunk]:
    """A few of the first chunks, whose vectors can be compared."""
    with_vectors = islice((chunk for chunk in chunks if chunk.vector is not None), _READ_CHUNKS)
    usable = [chunk for chunk in with_vectors if chunk.text.strip() and np.any(chunk.vector)]
    return sorted(usable, key=lambda chunk: abs(len(chunk.text) - _BEST_LENGTH))[:_COMPARED_CHUNKS]


def _reproduces(embedder: Embedder, chunks: Sequence[Chunk]) -> bool:
    """Whether the embedder gives a sample's vectors. Usually that costs one text."""
    text = searched_text(chunks[0], embedder.search_metadata)
    if _best_cosine(embedder, chunks[0], [text]) >= _SAME_TEXT:
        return True
    cosines = _agreement(embedder, chunks)
    return bool(cosines.max() >= _SAME_TEXT or np.median(cosines) >= _SAME_MODEL)


def _agreement(embedder: Embedder, chunks: Sequence[Chunk]) -> Array:
    return np.array([_best_cosine(embedder, c, _likely_texts(c, embedder)) for c in chunks])


def _likely_texts(chunk: Chunk, embedder: Embedder) -> list[str]:
    """What another program may have embedded: the text with metadata or without, or its start."""
    labels = [key for key, value in chunk.metadata.items() if isinstance(value, str)]
    choices = [embedder.search_metadata, labels, *([key] for key in labels[:4])]
    texts = [chunk.text, *(searched_text(chunk, keys) for keys in choices)]
    texts.append(searched_text(Chunk(None, chunk.text, chunk.metadata, node={}), ()))
    return list(dict.fromkeys([*texts, *(text[:cut] for text in texts[:2] for cut in _CUTS)]))


def _best_cosine(embedder: Embedder, chunk: Chunk, texts: list[str]) -> float:
    vectors = embedder.documents(texts)
    if vectors.shape[1] != len(chunk.vector):
        return 0.0
    return float((unit(vectors) @ unit(chunk.vector)).max())
