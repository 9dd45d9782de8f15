"""Get the notice to the model. LangChain's chains pass on a document's text, and drop the rest."""

from collections.abc import Callable
from typing import Any

from langchain_core.callbacks import Callbacks
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import StructuredTool

from hybrid_rrf.core.results import EXPLANATION, format_context
from hybrid_rrf.errors import FilterError
from hybrid_rrf.filters.syntax import parse_filter

# For `document_prompt=`. A prompt can read only metadata, so the id is there too, as `rrf_id`.
DOCUMENT_PROMPT = PromptTemplate.from_template("[id: {rrf_id}] ({rrf_notice})\n{page_content}")


def create_search_tool(
    retriever: BaseRetriever,
    name: str = "search",
    description: str = "Search the knowledge base by exact terms or by description.",
    *,
    filter: Callable[[Any], Any] | None = None,
) -> StructuredTool:
    """An agent's tool. The model gives only a query, so it can never widen the filter.

    `filter` is a function that makes each call's filter from the context of the LangGraph run.
    """
    if filter and not hasattr(retriever, "plan"):
        raise TypeError("filter= needs a HybridRRFRetriever, as other retrievers may ignore it.")

    def arguments() -> dict[str, Any]:
        if filter is None:
            return {}
        from langgraph.runtime import get_runtime

        context = get_runtime().context
        if context is None or parse_filter(where := filter(context)) is None:
            raise FilterError("The run's context gives no filter. Pass context= to the agent.")
        return {"filter": where}

    def search(query: str, callbacks: Callbacks = None) -> tuple[str, Any]:
        documents = retriever.invoke(query, {"callbacks": callbacks}, **arguments())
        return format_context(documents), documents

    async def asearch(query: str, callbacks: Callbacks = None) -> tuple[str, Any]:
        documents = await retriever.ainvoke(query, {"callbacks": callbacks}, **arguments())
        return format_context(documents), documents

    return StructuredTool.from_function(
        search,
        asearch,
        name,
        f"{description} {EXPLANATION}",
        response_format="content_and_artifact",
    )
