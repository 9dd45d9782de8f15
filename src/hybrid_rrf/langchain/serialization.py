"""`dumpd` and `load` for a retriever over a stored index. A dump holds a path, never a model."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hybrid_rrf.core.plan import Plan
from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.legs import IndexLeg
from hybrid_rrf.index.stores.folder.database import is_index


def dump_arguments(retrievers: Any, plan: Plan, rerank: Any) -> dict[str, Any]:
    """The arguments that LangChain cannot dump by itself, as plain data."""
    dumped = {"retrievers": _for_each_leg(_dump_leg, retrievers), "place_keys": asdict(plan.keys)}
    return dumped if rerank is None else dumped | {"rerank": _dump_leg(rerank)}


def load_legs(retrievers: Any) -> Any:
    """Open the indexes that dumped legs name, each once."""

    @cache
    def opened(folder: str) -> HybridIndex:
        if not is_index(Path(folder)):
            raise StoreError(f"The dump names an index at {folder}, and there is none.")
        return HybridIndex(folder)

    def load(leg: Any) -> Any:
        is_dumped = isinstance(leg, dict) and leg.keys() == {"index", "leg"}
        return opened(leg["index"]).legs[leg["leg"]] if is_dumped else leg

    return _for_each_leg(load, retrievers)


def _for_each_leg(change: Callable[[Any], Any], retrievers: Any) -> Any:
    if isinstance(retrievers, Mapping):
        return {name: change(leg) for name, leg in retrievers.items()}
    return list(map(change, retrievers)) if isinstance(retrievers, list | tuple) else retrievers


def _dump_leg(leg: Any) -> Any:
    if isinstance(leg, IndexLeg) and hasattr(leg.store, "folder"):
        return {"index": str(leg.store.folder), "leg": leg.name}
    return leg if getattr(leg, "is_lc_serializable", bool)() else _Withheld(type(leg).__name__)


@dataclass
class _Withheld:
    """Stands for a leg that cannot be dumped. LangChain would print its repr, secrets and all."""

    kind: str
    reason: str = "only the legs of an index with a path can be dumped"
