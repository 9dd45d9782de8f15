"""LangChain's `ParentDocumentRetriever` and `MultiVectorRetriever`."""

from dataclasses import replace
from typing import Any

from hybrid_rrf.adapters import registry
from hybrid_rrf.adapters.general import MULTI_VECTOR, PARENT_DOCUMENT, GeneralLeg
from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.legs import Leg, Ranking, Request, widen
from hybrid_rrf.core.settings import MAX_DEPTH
from hybrid_rrf.filters.tree import keys_of
from hybrid_rrf.utils.introspection import is_a, is_stock


class ParentLeg(GeneralLeg):
    """Asks for more children until they have enough parents, since many share one."""

    def search(self, request: Request) -> Ranking:
        retriever, where = self.retriever, request.filter
        children = registry.adapt(
            retriever.vectorstore.as_retriever(
                search_type=retriever.search_type.value, search_kwargs=retriever.search_kwargs
            )
        )
        inherits = is_a(retriever, *PARENT_DOCUMENT) and retriever.child_metadata_fields is None
        if not (
            inherits and where and keys_of(where).isdisjoint({retriever.id_key, "start_index"})
        ):
            where = None  # only the parents can be judged

        def fetch(count: int) -> Ranking:
            return children.search(replace(request, depth=count, filter=where))

        def parents(found: Ranking) -> Ranking:
            firsts: dict[str, int] = {}
            for at, child in enumerate(found.chunks()):
                if child and retriever.id_key in child.metadata:
                    firsts.setdefault(child.metadata[retriever.id_key], at)
            chunks = [d and to_chunk(d) for d in retriever.docstore.mget(list(firsts))]
            best = found.keep(list(firsts.values()))
            ids = [chunk.id if chunk else None for chunk in chunks]
            ranking = Ranking(ids, lambda at: [chunks[i] for i in at], best.scores, best.score_kind)
            return replace(ranking, notes=found.notes).passing(request.filter)

        return widen(fetch, request, MAX_DEPTH, parents)


def adapt(retriever: Any) -> Leg | None:
    """Either class, unless a subclass searches in its own way."""
    stock = is_stock(retriever, "langchain_", "invoke", "_get_relevant_documents")
    return ParentLeg(retriever) if stock and is_a(retriever, *MULTI_VECTOR) else None
