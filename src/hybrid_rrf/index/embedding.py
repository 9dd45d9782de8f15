"""One face for every kind of embedding model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid_rrf.core.arrays import Array, pages
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.index.local_model import DEFAULT_DIMENSION, DEFAULT_MODEL, LocalModel
from hybrid_rrf.index.records import Staging, as_vector, check_dimension

# The name under which an index remembers a model that it can load again by itself.
LOCAL_PREFIX = "fastembed:"
_PAGE = 256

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
    dimension: int | None = None

    def query(self, text: str) -> Array:
        """A query's vector."""
        return self._run(self.embed_queries, [text])[0]

    def queries(self, texts: Sequence[str]) -> list[Array] | None:
        """The vectors of several queries, if the model can embed them together."""
        if self.batches_queries:
            return self._run(self.embed_queries, list(texts))
        if self.symmetric is None:
            # Many models put an instruction before a query, and their interface does not say so.
            self.symmetric = False
            [as_document] = self._run(self.embed_documents, [texts[0]])
            self.symmetric = np.allclose(as_document, self.query(texts[0]), atol=1e-4)
        return self._run(self.embed_documents, list(texts)) if self.symmetric else None

    def fill(self, chunks: Sequence[Chunk], progress: bool) -> None:
        """Give a vector to each chunk that has none. Equal texts are embedded once."""
        texts = list(dict.fromkeys(chunk.text for chunk in chunks if chunk.vector is None))
        vectors: dict[str, Array] = {}
        staging = Staging()
        for batch in (_with_progress if progress and len(texts) > _PAGE else pages)(texts, _PAGE):
            embedded = map(staging.copy_of, self._run(self.embed_documents, batch))
            vectors.update(zip(batch, embedded, strict=True))
        expected = self.dimension or next(map(len, vectors.values()), None)
        for chunk in chunks:
            if chunk.vector is None:
                chunk.vector = vectors[chunk.text]
            expected = expected or len(chunk.vector)
            check_dimension(len(chunk.vector), expected, f"chunk {chunk.id!r}")

    def _run(self, embed: Embed, texts: list[str]) -> list[Array]:
        vectors = list(embed(texts))
        if len(vectors) != len(texts):
            raise ValueError(
                f"The embedding {self.name!r} gave {len(vectors)} values for {len(texts)} texts. "
                "It must take a list of texts and return one vector for each."
            )
        return [as_vector(v, f"the text {t[:40]!r}") for t, v in zip(texts, vectors, strict=True)]


def to_embedder(model: Any) -> Embedder:
    """Wrap a fastembed model's name, a framework's embedding object, or a function of texts."""
    if isinstance(model, Embedder):
        return model
    local = LocalModel(model) if isinstance(model, str) else getattr(model, "local_model", None)
    if isinstance(local, LocalModel):
        dimension = DEFAULT_DIMENSION if local.name == DEFAULT_MODEL else None
        return Embedder(
            LOCAL_PREFIX + local.name, local.documents, local.queries, dimension=dimension
        )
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
