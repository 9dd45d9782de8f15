"""HybridIndex: the chunks once, and both legs served from them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hybrid_rrf.backends.registry import attached, own_embedding
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.chunks import Chunk, encodable, searched_text
from hybrid_rrf.core.identity import PlaceKeys
from hybrid_rrf.core.legs import Leg
from hybrid_rrf.core.plan import Options, Plan
from hybrid_rrf.core.results import SearchResult
from hybrid_rrf.core.settings import check_count
from hybrid_rrf.errors import FilterError, StoreError, require
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.index.embedding.embedder import LOCAL_PREFIX, Embedder, choose_embedder, other_model
from hybrid_rrf.index.embedding.local_model import check_name
from hybrid_rrf.index.legs import LexicalLeg, SemanticLeg
from hybrid_rrf.index.migrations import FormerIds
from hybrid_rrf.index.model_check import ModelCheck
from hybrid_rrf.index.protocol import IndexSettings, Store
from hybrid_rrf.index.records import checked
from hybrid_rrf.index.replacement import Replacement
from hybrid_rrf.index.stores.database import DatabaseStore
from hybrid_rrf.index.stores.folder.store import FolderStore
from hybrid_rrf.index.stores.memory.store import MemoryStore
from hybrid_rrf.utils.arrays import pages

if TYPE_CHECKING:
    from hybrid_rrf import langchain, llama_index

_COPY_PAGE = 5000


class HybridIndex:
    """A corpus with a BM25 leg and a vector leg that cannot drift apart.

    Args:
        path: The index's folder, made if it is new. None keeps the index in memory.
        embedding: A fastembed model's name, a LangChain or LlamaIndex embedding, a function from
            texts to vectors, or None for lexical search alone. If left out: the fastembed model
            that the index was built with, and for a new index all-MiniLM-L6-v2.
        language, k1, b: The stemmer for Latin text, and BM25's constants. They are stored with
            the index; giving other values changes them.
        search_metadata: Metadata keys that are searched and embedded with the text. Stored too.
        place_keys: The metadata keys that give a chunk's source and owner. Stored too.
        check_model: Whether to check that the model reproduces stored and given vectors.
        batch_size: The most texts that the model is given at once.
        reembed: Embed every chunk again, with this model and this `search_metadata`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        embedding: Any = ...,
        *,
        language: str | None = None,
        k1: float | None = None,
        b: float | None = None,
        search_metadata: Sequence[str] | None = None,
        place_keys: PlaceKeys | None = None,
        check_model: bool = True,
        batch_size: int = Embedder.batch_size,
        reembed: bool = False,
    ) -> None:
        store = MemoryStore() if path is None else FolderStore(Path(path))
        given: dict[str, Any] = {"language": language, "k1": k1, "b": b}
        given |= {"search_metadata": search_metadata, "place_keys": place_keys}
        self._open(store, embedding, check_model, reembed, batch_size, **given)

    @classmethod
    def from_vector_store(
        cls,
        store: Any,
        embedding: Any = ...,
        *,
        lexical: str = "auto",
        filter: Any = None,
        max_staleness: float | None = None,
        **options: Any,
    ) -> Self:
        """Add BM25 to a vector store as it stands. Attaching and searching never write to it.

        `store` is a vector store of either framework, a `VectorStoreIndex` or a chromadb
        collection. `embedding` is needed unless the store has its own. `lexical` is "store" to
        search words in the database, "memory" for a copy, or "auto" to go by its text index. A copy
        is at most `max_staleness` seconds old. The index has just the chunks that pass `filter`.
        """
        database = DatabaseStore(attached(store), lexical, parse_filter(filter), max_staleness)
        embedding = own_embedding(database.backend) if embedding is ... else embedding
        return cls.__new__(cls)._open(database, embedding, **options)

    from_chroma = from_vector_store

    @classmethod
    def from_opensearch(
        cls,
        client: Any,
        name: str,
        embedding: Any = ...,
        *,
        shards: int = 1,
        replicas: int = 1,
        reanalyze: bool = False,
        **options: Any,
    ) -> Self:
        """Keep the index on a cluster, through an `opensearchpy.OpenSearch` client.

        `reanalyze` rewrites the terms of an index that was written with another stemmer version.
        """
        require("opensearchpy", "opensearch")
        from hybrid_rrf.index.stores.opensearch.store import OpenSearchStore

        store = OpenSearchStore(client, name, shards, replicas, reanalyze)
        return cls.__new__(cls)._open(store, embedding, **options)

    def upsert(
        self,
        documents: Iterable[Any],
        *,
        replace: Any = None,
        replace_sources: bool = False,
        progress: bool = True,
    ) -> list[str]:
        """Store documents, nodes or records, replacing by id, and return their ids.

        The same write removes the other chunks that pass the filter `replace`. With
        `replace_sources`, it removes only those that share a source and owner with the batch.
        """
        where = None if replace is None else _narrowing(replace, "replace")
        store, keys = self._store, self.settings.place_keys
        chunks = checked(documents, keys, store)
        replacement = Replacement(store, keys, self._former_ids, chunks, where, replace_sources)
        if (leg := self._semantic) and chunks:
            leg.model_check.check_write(chunks)
            self._reuse_vectors(chunks, replacement)
            with leg.embedder.filled(chunks, progress):
                store.write(chunks, replacement.ids)
            leg.model_check.has_passed = True  # which spares the first query a check
        elif self.settings.model and chunks:
            raise StoreError(
                "This index has vectors, but was opened with embedding=None, so new chunks would "
                "be missing from its semantic leg. Open it with its embedding model to write."
            )
        else:
            for chunk in chunks:
                chunk.vector = None
            store.write(chunks, replacement.ids)
        return [str(chunk.id) for chunk in chunks]

    def delete(self, ids: Iterable[str] | None = None, filter: Any = None) -> int:
        """Remove the chunks that have one of the ids and pass the filter. Returns how many."""
        if ids is None and filter is None:
            raise ValueError("delete needs ids or a filter. It never takes neither to mean all.")
        where = _narrowing(filter, "delete") if ids is None else parse_filter(filter)
        return self._store.delete(_listed(ids), where)

    def get(self, ids: Iterable[str] | None = None, filter: Any = None) -> list[Chunk]:
        """The chunks that have one of the ids and pass the filter; all if neither is given."""
        return list(self._store.find(_listed(ids), parse_filter(filter)))

    def search(self, query: str, k: int = 10, filter: Any = None) -> SearchResult:
        """The best `k` chunks by both legs, under automatic weights."""
        return pipeline.search(self.plan, query, k, filter, with_pool=True)

    def as_retriever(self, **settings: Any) -> "langchain.HybridRRFRetriever":
        """A LangChain retriever over both legs."""
        from hybrid_rrf.langchain import HybridRRFRetriever

        return HybridRRFRetriever._over(self, settings)

    def as_llama_index_retriever(self, **settings: Any) -> "llama_index.HybridRRFRetriever":
        """A LlamaIndex retriever over both legs."""
        from hybrid_rrf.llama_index import HybridRRFRetriever

        return HybridRRFRetriever._over(self, settings)

    def as_vector_store(self, **settings: Any) -> "langchain.HybridVectorStore":
        """A LangChain vector store whose search is hybrid, under a retriever's settings."""
        from hybrid_rrf.langchain import HybridVectorStore

        return HybridVectorStore(self, **settings)

    def as_llama_index_vector_store(self, **settings: Any) -> "llama_index.HybridVectorStore":
        """A LlamaIndex vector store whose search is hybrid, under a retriever's settings."""
        from hybrid_rrf.llama_index import HybridVectorStore

        return HybridVectorStore(self, **settings)

    as_document_index = as_vector_store  # LangChain's indexing API takes a vector store

    def copy_to(self, target: "HybridIndex") -> int:
        """Upsert every chunk into another index, with its vector if the models are the same."""
        chunks = self._store.find(vectors=target._can_use_vectors_of(self))
        return sum(len(target.upsert(page)) for page in pages(chunks, _COPY_PAGE))

    def refresh(self) -> None:
        """Take in other programs' writes now. Only a vector store's mirror is ever behind."""
        self._store.refresh()

    def close(self) -> None:
        """Release the index's files. Using the index opens them again."""
        self._store.close()

    def __len__(self) -> int:
        return self._store.count()

    def __bool__(self) -> bool:
        return True  # an empty index is still an index

    def __iter__(self) -> Iterator[Chunk]:
        return self._store.find()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(
        self,
        store: Store,
        embedding: Any,
        check_model: bool = True,
        reembed: bool = False,
        batch_size: int = Embedder.batch_size,
        **given: Any,
    ) -> Self:
        check_count("batch_size", batch_size)
        stored = store.stored_settings()
        changes = {name: value for name, value in given.items() if value is not None}
        settings = replace(stored or IndexSettings(), **changes)
        embedder = choose_embedder(embedding, stored, settings.search_metadata, batch_size)
        model = embedder.name if embedder else None
        semantic = None
        if embedder:
            check = ModelCheck(store, embedder, check_model)
            is_local = store.in_memory and embedder.local_model is not None
            semantic = SemanticLeg(store, embedder, check, may_wait=not is_local)
        if isinstance(embedding, str) and not (stored and stored.model == model):
            check_name(embedding)  # before the index remembers it
        if stored is None:
            settings = replace(settings, model=model)
        elif reembed and isinstance(store, FolderStore):
            if model and model == stored.model and not model.startswith(LOCAL_PREFIX):
                model += " (re-embedded)"  # two models may share a name, and readers go by it
            store.reembed(embedder and replace(embedder, name=str(model)))
            settings = replace(settings, model=model)
        elif stored.model and stored.search_metadata != settings.search_metadata:
            raise ValueError(
                f"The index's vectors were made with search_metadata={list(stored.search_metadata)}"
                ". To change that, pass reembed=True as well, or copy_to a new index."
            )
        elif semantic and model != stored.model:
            if stored.model is None:
                raise other_model(stored, str(model))
            # A wrapper, such as a cache, changes the name alone. Otherwise, fail early.
            store.open(stored)
            semantic.model_check.check_stored()
        store.open(settings)

        self._store, self._semantic, self.settings = store, semantic, settings
        self._former_ids = FormerIds(store, settings.place_keys)
        self.legs: dict[str, Leg] = {"lexical": LexicalLeg(store, may_wait=not store.in_memory)}
        if semantic:
            self.legs["semantic"] = semantic
        self.plan = Plan(self.legs, Options(place_keys=settings.place_keys))
        return self

    def _subset(self, ids: Sequence[str]) -> "HybridIndex":
        """Some chunks as an index in memory. Filters cannot name ids."""
        options = {name: value for name, value in vars(self.settings).items() if name != "model"}
        embedder = self._semantic and self._semantic.embedder
        subset = HybridIndex(None, embedder, check_model=False, **options)
        subset.upsert(self._store.find(ids, vectors=True))
        return subset

    def _can_use_vectors_of(self, source: "HybridIndex") -> bool:
        if not self._semantic or self.settings.search_metadata != source.settings.search_metadata:
            return False
        if self._semantic.model_check.enabled:
            return self._semantic.model_check.recognises(source._store)
        return self.settings.model == source.settings.model

    def _reuse_vectors(self, chunks: Sequence[Chunk], replacement: Replacement) -> None:
        """Text that is already stored, under its id or among the replaced, keeps its vector."""
        bare = [chunk for chunk in chunks if chunk.vector is None]
        if not bare:
            return
        keys = self.settings.search_metadata
        same_ids = self._store.find([str(chunk.id) for chunk in bare], vectors=True)
        stored = chain(same_ids, replacement.replaced(vectors=True))
        if vectors := {searched_text(chunk, keys): chunk.vector for chunk in stored}:
            for chunk in bare:
                chunk.vector = vectors.get(searched_text(chunk, keys))


def _narrowing(source: Any, name: str) -> Filter:
    if where := parse_filter(source):
        return where
    raise FilterError(f"An empty filter would make {name} remove every chunk. Give a condition.")


def _listed(ids: Iterable[str] | None) -> list[str] | None:
    if isinstance(ids, dict):
        raise TypeError("ids must be a list. Pass a filter by name: filter={...}.")
    if ids is None:
        return None
    return [encodable(str(id_)) for id_ in ([ids] if isinstance(ids, str) else ids)]
