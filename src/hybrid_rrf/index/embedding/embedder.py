"""One face for every kind of embedding model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from hybrid_rrf.core.chunks import Chunk, searched_text
from hybrid_rrf.errors import add_advice
from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, Embed, LocalModel
from hybrid_rrf.index.protocol import IndexSettings
from hybrid_rrf.utils.arrays import Array, as_vector, check_dimension, pages

# The name under which an index remembers a model that it can load again by itself.
LOCAL_PREFIX = "fastembed:"
_PAGE = 256
_ANY_TEXT = "text"  # which every model takes
_MAX_UNWRITTEN = 100_000  # vectors kept for failed writes that nobody has tried again


@dataclass
class Embedder:
    """A model's name and its two ways of embedding."""

    name: str
    embed_documents: Embed
    embed_queries: Embed
    # Whether several queries can be embedded in one call. None if that needs `embed_documents`,
    # until it has been tried.
    batches_queries: bool | None = True
    search_metadata: Sequence[str] = ()
    local_model: LocalModel | None = None
    batch_size: int = _PAGE
    _embed_together: Embed | None = field(default=None, init=False)
    # Vectors that are paid for and not yet stored, by text. Trying a write again uses them.
    _unwritten: dict[str, Array] = field(default_factory=dict, init=False, repr=False)

    def documents(self, texts: list[str]) -> Array:
        """A row for each passage."""
        return self._run(self.embed_documents, texts)

    def query(self, text: str) -> Array:
        return np.asarray(self._run(self.embed_queries, [text])[0])

    def queries(self, texts: Sequence[str]) -> list[Array] | None:
        """The vectors of several queries, if the model can embed them together."""
        if self.batches_queries is None:
            # Many models put an instruction before a query, and their interface does not say so.
            self.batches_queries = False
            if np.allclose(self.documents([texts[0]])[0], self.query(texts[0]), atol=1e-4):
                self._embed_together, self.batches_queries = self.embed_documents, True
        embed = self._embed_together or self.embed_queries
        return list(self._run(embed, list(texts))) if self.batches_queries else None

    @contextmanager
    def filled(self, chunks: Sequence[Chunk], progress: bool) -> Iterator[None]:
        """Give a vector to each chunk that has none, for the write that follows."""
        from tqdm import tqdm

        bare = [chunk for chunk in chunks if chunk.vector is None]
        texts = [searched_text(chunk, self.search_metadata) for chunk in bare]
        vectors = {text: self._unwritten.get(text) for text in texts}
        if len(self._unwritten) > len(texts) + _MAX_UNWRITTEN:
            self._unwritten.clear()
        missing = [text for text, vector in vectors.items() if vector is None]
        is_long = progress and len(missing) > _PAGE
        shown = tqdm(missing, "Embedding", unit=" chunks", delay=1) if is_long else missing
        for page in pages(shown, self.batch_size):
            try:
                vectors |= self._embedded(page)
            except Exception as error:
                named = dict(zip(texts, bare, strict=True))
                if not isinstance(error, OSError) and (advice := self._why_refused(page, named)):
                    add_advice(error, advice)
                raise
        for chunk, text in zip(bare, texts, strict=True):
            chunk.vector = vectors[text]
        for chunk in chunks:
            check_dimension(chunk.vector, len((bare or chunks)[0].vector), chunk.id)
        yield
        for text in texts:
            self._unwritten.pop(text, None)

    def _embedded(self, texts: list[str]) -> dict[str, Array]:
        vectors = dict(zip(texts, self.documents(texts), strict=True))
        self._unwritten.update(vectors)
        return vectors

    def _why_refused(self, texts: list[str], chunks: Mapping[str, Chunk]) -> str | None:
        """Halve a batch that failed, down to the text or the size that the model refuses."""

        def fails(part: list[str]) -> bool:
            with suppress(Exception):
                return not self._embedded(part)
            return True

        if fails([_ANY_TEXT]):  # the model is down, and no chunk is to blame
            return None
        while middle := len(texts) // 2:
            if not (texts := next(filter(fails, [texts[:middle], texts[middle:]]), [])):
                return f"It took fewer texts at once. If it has a limit, pass batch_size={middle}."
        return f"It refused the chunk {chunks[texts[0]].id!r}, {texts[0][:40]!r}. Mend or split it."

    def _run(self, embed: Embed, texts: list[str]) -> Array:
        """Hosted models refuse a blank text, so its row is zeros."""
        has_text = [bool(text.strip()) for text in texts]
        sent = list(compress(texts, has_text)) or [_ANY_TEXT]  # which gives the dimension
        vectors = [vector for page in pages(sent, self.batch_size) for vector in embed(page)]
        if len(vectors) != len(sent):
            raise ValueError(
                f"The embedding {self.name!r} gave {len(vectors)} values for {len(sent)} texts. "
                "It must take a list of texts and return one vector for each."
            )
        rows = list(map(as_vector, vectors, (f"the text {text[:40]!r}" for text in sent)))
        if len(set(map(len, rows))) > 1:
            raise ValueError(f"The embedding {self.name!r} gave vectors of differing dimensions.")
        given = iter(rows)
        return np.array([next(given) if has else np.zeros_like(rows[0]) for has in has_text])


def choose_embedder(
    embedding: Any, stored: IndexSettings | None, search_metadata: Sequence[str], batch_size: int
) -> Embedder | None:
    """The embedder for an index's `embedding` argument, which is `...` if it was left out."""
    if embedding is ...:
        embedding = DEFAULT_MODEL if stored is None else stored.model
        if stored and stored.model and not stored.model.startswith(LOCAL_PREFIX):
            raise other_model(stored, DEFAULT_MODEL)
        embedding = embedding and embedding.removeprefix(LOCAL_PREFIX)
    embedder = None if embedding is None else to_embedder(embedding)
    return embedder and replace(embedder, search_metadata=search_metadata, batch_size=batch_size)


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
        name = LOCAL_PREFIX + local.name
        return Embedder(name, local.documents, local.queries, local_model=local)
    for documents, query in (
        ("embed_documents", "embed_query"),
        ("get_text_embedding_batch", "get_query_embedding"),
    ):
        if hasattr(model, documents):
            one_by_one = partial(map, getattr(model, query))
            return Embedder(_name_of(model), getattr(model, documents), one_by_one, None)
    if callable(model):  # Chroma's embedding functions have a second method for queries
        return Embedder(_name_of(model), model, getattr(model, "embed_query", model))
    raise TypeError(
        f"A {type(model).__name__} is not an embedding. Give a fastembed model's name, a LangChain "
        "Embeddings, a LlamaIndex BaseEmbedding, a function from texts to vectors, or None."
    )


def _name_of(model: Any) -> str:
    """The name that the model gives itself, or else that of its class or function."""
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id"))
    fallback = getattr(model, "__name__", type(model).__name__)
    name = next((n for n in names if isinstance(n, str) and n != "unknown"), fallback)
    sizes = (getattr(model, key, None) for key in ("dimensions", "size", "embed_dim"))
    return next((f"{name} ({size})" for size in sizes if isinstance(size, int)), name)
