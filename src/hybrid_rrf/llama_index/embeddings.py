"""The built-in model as a LlamaIndex `BaseEmbedding`."""

import asyncio

from llama_index.core.base.embeddings.base import BaseEmbedding

from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, LocalModel


class LocalEmbedding(BaseEmbedding):
    """all-MiniLM-L6-v2, or another fastembed model by name, run in this process."""

    model_name: str = DEFAULT_MODEL

    @property
    def local_model(self) -> LocalModel:
        """The model, which is loaded once for the whole process."""
        return LocalModel(self.model_name)

    def _get_query_embedding(self, query: str) -> list[float]:
        return list(self.local_model.queries([query])[0].tolist())

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self.local_model.documents(texts)]
