"""Get the notice to the model. LangChain's chains pass on a document's text, and drop the rest."""

from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.documents import Document
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import StructuredTool

from hybrid_rrf.core.annotation import EXPLANATION, format_context

# For `document_prompt=`. A prompt can read only metadata, so the id is there too, as `rrf_id`.
DOCUMENT_PROMPT = PromptTemplate.from_template("[id: {rrf_id}] ({rrf_notice})\n{page_content}")


def create_search_tool(
    retriever: BaseRetriever,
    name: str = "search",
    description: str = "Search the knowledge base by exact terms or by description.",
) -> StructuredTool:
    """An agent's tool. The model gives only a query, so it can never widen the filter."""

    def answer(documents: list[Document]) -> tuple[str, Any]:
        return format_context(documents), documents

    def search(query: str, callbacks: Callbacks = None) -> tuple[str, Any]:
        return answer(retriever.invoke(query, {"callbacks": callbacks}))

    async def asearch(query: str, callbacks: Callbacks = None) -> tuple[str, Any]:
        return answer(await retriever.ainvoke(query, {"callbacks": callbacks}))

    return StructuredTool.from_function(
        search,
        asearch,
        name,
        f"{description} {EXPLANATION}",
        response_format="content_and_artifact",
    )
