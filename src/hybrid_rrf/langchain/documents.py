"""Chunks as LangChain documents."""

from collections.abc import Iterable

from langchain_core.documents import Document

from hybrid_rrf.core.chunks import Chunk


def to_documents(chunks: Iterable[Chunk | None]) -> list[Document]:
    """A document for each chunk that is there."""
    return [Document(c.text, id=c.id, metadata=c.metadata) for c in chunks if c is not None]
