"""The built-in model as LangChain `Embeddings`."""

from langchain_core.embeddings import Embeddings

from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL, LocalModel


class LocalEmbeddings(Embeddings):
    """all-MiniLM-L6-v2, or another fastembed model by name, run in this process."""

    def __init__(self, model_name: str = DEFAULT_MODEL) -> None:
        self.local_model = LocalModel(model_name)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self.local_model.documents(texts)]

    def embed_query(self, text: str) -> list[float]:
        return list(self.local_model.queries([text])[0].tolist())
