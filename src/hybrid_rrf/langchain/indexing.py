"""A HybridIndex as a destination for LangChain's indexing API."""

from collections.abc import Sequence
from typing import Any

from langchain_core.documents import Document
from langchain_core.indexing import DeleteResponse, DocumentIndex, UpsertResponse

from hybrid_rrf.adapters.langchain_any import to_documents


class HybridDocumentIndex(DocumentIndex):
    """What `HybridIndex.as_document_index()` gives. The API accepts only LangChain's own types."""

    index: Any

    def __init__(self, **fields: Any) -> None:
        super(DocumentIndex, self).__init__(**fields)  # DocumentIndex adds only a beta warning

    def upsert(self, items: Sequence[Document], /, **kwargs: Any) -> UpsertResponse:
        return {"succeeded": self.index.upsert(items, **kwargs), "failed": []}

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> DeleteResponse:
        found = [chunk.id for chunk in self.index.get(ids, **kwargs)]
        deleted = self.index.delete(ids, **kwargs)
        return {"num_deleted": deleted, "succeeded": found, "failed": [], "num_failed": 0}

    def get(self, ids: Sequence[str], /, **kwargs: Any) -> list[Document]:
        return to_documents(self.index.get(ids, **kwargs))

    def _get_relevant_documents(self, query: str, *, run_manager: Any) -> list[Document]:
        return to_documents(self.index.search(query))
