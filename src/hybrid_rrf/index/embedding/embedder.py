"""One face for every kind of embedding model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.nodes import searched_text
from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, LocalModel
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.index.records import Staging
from hybrid_rrf.utils.arrays import VECTOR_TYPE, Array, as_vector, check_dimension, pages

# The name under which an index remembers a model that it can load again by itself.
LOCAL_PREFIX = "fastembed:"
_PAGE = 256
_MAX_UNWRITTEN = 100_000  # vectors kept for failed writes that nobody has tried again

Embed = Callable[[list[str]], Any]


@dataclass
class Embedder:
    """A model's name and its two ways of embedding."""

    name: str
    embed_documents: Embed
    embed_queries: Embed
    # Whether several queries may go as documents in one call. None until that has been tried.
    symmetric: bool | None = False
    batches_queries: bool = True
    search_metadata: Sequence[str] = ()
    unprefixed: LocalModel | None = None  # the model as release 0.1 ran it, if that differs
    # Vectors that are paid for and not yet stored, by text. Trying a write again uses them.
    _unwritten: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    def documents(self, texts: list[str]) -> Array:
        """A row for each passage."""
        return self._run(self.embed_documents, texts)

    def query(self, text: str) -> Array:
        """A query's vector."""
        vector: Array = self._run(self.embed_queries, [text])[0]
        return vector

    def queries(self, texts: Sequence[str]) -> list[Array] | None:
        """The vectors of several queries, if the model can embed them together."""
        if self.batches_queries:
            return list(self._run(self.embed_queries, list(texts)))
        if self.symmetric is None:
            # Many models put an instruction before a query, and their interface does not say so.
            self.symmetric = False
            [as_document] = self.documents([texts[0]])
            self.symmetric = np.allclose(as_document, self.query(texts[0]), atol=1e-4)
        return list(self.documents(list(texts))) if self.symmetric else None

    def fill(self, chunks: Sequence[Chunk], progress: bool) -> list[str]:
        """Give a vector to each chunk that has none, and return the texts for `forget`."""
        bare = [chunk for chunk in chunks if chunk.vector is None]
        texts = [searched_text(chunk, self.search_metadata) for chunk in bare]
        vectors = {text: self._unwritten.get(text) for text in texts}
        if len(self._unwritten) > len(texts) + _MAX_UNWRITTEN:
            self._unwritten.clear()
        missing = [text for text, vector in vectors.items() if vector is None]
        staging = Staging()
        paged = _with_progress if progress and len(missing) > _PAGE else pages
        for page in paged(missing, _PAGE):
            embedded = dict(zip(page, staging.copy_of(self.documents(page)), strict=True))
            vectors.update(embedded)
            self._unwritten.update(embedded)
        for chunk, text in zip(bare, texts, strict=True):
            chunk.vector = vectors[text]
        expected = next((len(chunk.vector) for chunk in [*bare[:1], *chunks[:1]]), None)
        for chunk in chunks:
            if len(chunk.vector) != expected:
                check_dimension(len(chunk.vector), expected, f"chunk {chunk.id!r}")
        return texts

    def forget(self, texts: Sequence[str]) -> None:
        """Let go of the vectors of texts that have been written."""
        for text in texts:
            self._unwritten.pop(text, None)

    def _run(self, embed: Embed, texts: list[str]) -> Array:
        vectors = list(embed(texts))
        if len(vectors) != len(texts):
            raise ValueError(
                f"The embedding {self.name!r} gave {len(vectors)} values for {len(texts)} texts. "
                "It must take a list of texts and return one vector for each."
            )
        with suppress(TypeError, ValueError):
            rows = np.asarray(vectors, VECTOR_TYPE)
            if rows.ndim == 2 and rows.size and np.isfinite(rows).all():
                return rows
        for text, vector in zip(texts, vectors, strict=True):  # find the one to blame
            as_vector(vector, f"the text {text[:40]!r}")
        raise ValueError(f"The embedding {self.name!r} gave vectors of differing dimensions.")


def choose_embedder(
    embedding: Any, stored: IndexSettings | None, search_metadata: Sequence[str]
) -> Embedder | None:
    """The embedder for an index's `embedding` argument, which is `...` if it was left out."""
    if embedding is ...:
        embedding = DEFAULT_MODEL if stored is None else stored.model
        if stored and stored.model and not stored.model.startswith(LOCAL_PREFIX):
            raise other_model(stored, DEFAULT_MODEL)
        embedding = embedding and embedding.removeprefix(LOCAL_PREFIX)
    if embedding is None:
        return None
    return replace(to_embedder(embedding), search_metadata=search_metadata)


def other_model(stored: IndexSettings, model: str) -> ValueError:
    """The error for a model that cannot be the index's."""
    built = f"the embedding model {stored.model!r}" if stored.model else "no embedding model"
    return ValueError(
        f"The index was built with {built}, not with {model!r}. Pass that as embedding=, or "
        "re-embed: reembed=True, hybrid-rrf index --reembed, or copy_to a new index."
    )


def to_embedder(model: Any) -> Embedder:
    """Wrap a fastembed model's name, a framework's embedding object, or a function of texts."""
    if isinstance(model, Embedder):
        return model
    local = LocalModel(model) if isinstance(model, str) else getattr(model, "local_model", None)
    if isinstance(local, LocalModel):
        bare = LocalModel(local.name, prefixes=False) if local.passage_prefix else None
        return Embedder(LOCAL_PREFIX + local.name, local.documents, local.queries, unprefixed=bare)
    for documents, query in (
        ("embed_documents", "embed_query"),
        ("get_text_embedding_batch", "get_query_embedding"),
    ):
        if hasattr(model, documents):
            return Embedder(
                _name_of(model),
                getattr(model, documents),
                _one_by_one(getattr(model, query)),
                symmetric=None,
                batches_queries=False,
            )
    if callable(model):  # Chroma's embedding functions have a second method for queries
        return Embedder(_name_of(model), model, getattr(model, "embed_query", model))
    raise TypeError(
        f"A {type(model).__name__} is not an embedding. Give a fastembed model's name, a LangChain "
        "Embeddings, a LlamaIndex BaseEmbedding, a function from texts to vectors, or None."
    )


def _with_progress(texts: list[str], size: int) -> Iterator[list[str]]:
    from tqdm import tqdm

    with tqdm(desc="Embedding", total=len(texts), unit=" chunks", delay=1) as bar:
        for page in pages(texts, size):
            yield page
            bar.update(len(page))


def _one_by_one(embed: Callable[[str], Any]) -> Embed:
    return lambda texts: [embed(text) for text in texts]


def _name_of(model: Any) -> str:
    """The name that the model gives itself, or else that of its class or function."""
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id"))
    fallback = getattr(model, "__name__", type(model).__name__)
    name = next((n for n in names if isinstance(n, str) and n != "unknown"), fallback)
    sizes = (getattr(model, key, None) for key in ("dimensions", "size", "embed_dim"))
    return next((f"{name} ({size})" for size in sizes if isinstance(size, int)), name)
