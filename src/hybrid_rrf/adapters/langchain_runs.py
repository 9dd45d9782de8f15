"""Show a leg's search as one run in LangChain's callbacks."""

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_callback_manager_for_config, set_config_context

from hybrid_rrf.adapters.langchain_any import LangChainLeg, to_documents
from hybrid_rrf.core.capabilities import Wraps
from hybrid_rrf.core.legs import Leg, Ranking, Request


def search_as_run(name: str, leg: Leg, request: Request, config: RunnableConfig) -> Ranking:
    """Search under a config. A leg that does not go through LangChain gets its run from us."""
    run = None
    if not isinstance(leg, LangChainLeg | Wraps):
        manager = get_callback_manager_for_config(config)
        if manager.handlers:
            run = manager.on_retriever_start(None, request.query, name=config.get("run_name", name))
            config = {"configurable": config.get("configurable", {}), "callbacks": run.get_child()}
    with set_config_context(config) as context:
        if run is None:
            return context.run(leg.search, request)
        try:
            ranking = context.run(leg.search, request).loaded()
        except Exception as error:
            run.on_retriever_error(error)
            raise
    run.on_retriever_end(to_documents(ranking.passing(request.filter).chunks()))
    return ranking
