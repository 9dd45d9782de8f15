"""`dumpd` and `load` for a retriever over a stored index. A dump holds a path, never a model."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hybrid_rrf.core.identity import PlaceKeys
from hybrid_rrf.errors import StoreError
from hybrid_rrf.utils.introspection import is_a


def dump_arguments(retrievers: Any, place_keys: PlaceKeys, rerank: Any) -> dict[str, Any]:
    """The arguments that LangChain cannot dump by itself, as plain data."""
    dumped = {"retrievers": _for_each_leg(_dump_leg, retrievers), "place_keys": asdict(place_keys)}
    return dumped if rerank is None else dumped | {"rerank": _dump_leg(rerank)}


def load_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with `place_keys` restored if it was dumped."""
    keys = arguments.get("place_keys")
    return arguments | {"place_keys": PlaceKeys(**keys)} if isinstance(keys, dict) else arguments


def load_legs(retrievers: Any) -> Any:
    """Open the indexes that dumped legs name, each once."""
    indexes: dict[str, Any] = {}

    def load(leg: Any) -> Any:
        if not (isinstance(leg, dict) and leg.keys() == {"index", "leg"}):
            return leg
        if leg["index"] not in indexes:
            indexes[leg["index"]] = _open(Path(leg["index"]))
        return indexes[leg["index"]].legs[leg["leg"]]

    return _for_each_leg(load, retrievers)


def _for_each_leg(change: Callable[[Any], Any], retrievers: Any) -> Any:
    if isinstance(retrievers, Mapping):
        return {name: change(leg) for name, leg in retrievers.items()}
    return list(map(change, retrievers)) if isinstance(retrievers, list | tuple) else retrievers


def _dump_leg(leg: Any) -> Any:
    if is_a(leg, "hybrid_rrf.index.legs", "IndexLeg") and hasattr(leg.store, "folder"):
        return {"index": str(leg.store.folder), "leg": leg.name}
    if getattr(leg, "is_lc_serializable", bool)():
        return leg
    return _Withheld(type(leg).__name__)


class _Withheld:
    """Stands for a leg that cannot be dumped. LangChain would print its repr, secrets and all."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<{self._kind}: only the legs of an index with a path can be dumped>"


def _open(folder: Path) -> Any:
    from hybrid_rrf.index.hybrid_index import HybridIndex
    from hybrid_rrf.index.stores.folder.database import is_index

    if not is_index(folder):
        raise StoreError(f"The dump names an index at {folder}, and there is none.")
    return HybridIndex(folder)
