"""Show each leg as a child run in LangChain's callbacks."""

from typing import Any

from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from hybrid_rrf.core.legs import Leg, Ranking, Request
from hybrid_rrf.core.running import Observer
from hybrid_rrf.langchain.documents import to_documents


def child_runs(run_manager: Any, names: list[str], config: RunnableConfig) -> Observer:
    """An observer that tags each leg's run `retriever_1`, `retriever_2`... and with its name."""

    def observe(name: str, leg: Leg, request: Request) -> Ranking:
        callbacks = run_manager.get_child(tag=f"retriever_{names.index(name) + 1}")
        callbacks.add_tags([f"leg:{name}"], inherit=False)
        run = None
        if leg.traced_by != "langchain":
            manager = CallbackManager.configure(callbacks)
            run = manager.on_retriever_start(None, request.query, name=name)
            callbacks = run.get_child()
        # Each leg runs in its own copy of the context, so there is nothing to reset.
        var_child_runnable_config.set({**config, "callbacks": callbacks})
        if run is None:
            return leg.search(request)
        try:
            ranking = leg.search(request).loaded()
        except Exception as error:
            run.on_retriever_error(error)
            raise
        where = request.filter
        eligible = [c for c in ranking.chunks() if c and (not where or where.matches(c.fields))]
        run.on_retriever_end(to_documents(eligible))
        return ranking

    return observe
