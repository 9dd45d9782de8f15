"""What makes a chunk that chunk: its id, and failing that its place, text and metadata."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from hybrid_rrf.core.annotation import ANNOTATION_KEYS
from hybrid_rrf.core.chunks import Chunk, Metadata, revised, to_chunk
from hybrid_rrf.core.filters import Condition, Filter, Not, group, typed
from hybrid_rrf.core.stored_nodes import from_flat

T = TypeVar("T")

_UUID4 = re.compile(r"(?i)[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")


class Place(NamedTuple):
    """Where a chunk was cut from. Any part may be None."""

    source: Any
    version: Any
    page: Any
    start: Any


@dataclass(frozen=True)
class PlaceKeys:
    """The metadata keys that hold each part of a place. The first one that is present counts."""

    source: tuple[str, ...] = ("source", "file_path", "ref_doc_id")
    version: tuple[str, ...] = ("version",)
    page: tuple[str, ...] = ("page", "page_label")
    start: tuple[str, ...] = ("start_index", "start_char_idx")

    def __post_init__(self) -> None:
        for part, keys in vars(self).items():
            object.__setattr__(self, part, (keys,) if isinstance(keys, str) else tuple(keys))

    def of(self, fields: Metadata) -> Place:
        """Read a chunk's place from its fields."""
        return Place(*(_first(fields, keys) for keys in vars(self).values()))

    def source_of(self, fields: Metadata) -> Any:
        """Read a chunk's source alone."""
        return _first(fields, self.source)

    def from_sources(self, sources: Iterable[Any]) -> Filter:
        """A filter for the chunks whose source, under whichever key, is one of these."""
        values = frozenset(typed(source) for source in sources if source is not None)
        options, unset = [], list[Filter]()
        for key in self.source:
            options.append(group(True, [*unset, Condition(key, "$in", values)]))
            unset.append(Not(Condition(key, "$exists")))
        return group(False, options)


DEFAULT_PLACE_KEYS = PlaceKeys()


def is_random(id_: str) -> bool:
    """Whether an id is a version 4 UUID, as frameworks give to chunks that have no id."""
    return _UUID4.fullmatch(id_) is not None


def fingerprints(chunks: Sequence[Chunk], keys: PlaceKeys) -> list[str]:
    """For each chunk, a digest of the text, the place and the user's other metadata.

    A node keeps its place apart from its metadata, so a document that was made from it has none.
    Beside such a document, the node's fingerprint is taken without that place.
    """
    chunks = [
        from_flat("", c.text, c.metadata) if "_node_content" in c.metadata else c for c in chunks
    ]
    prints = [_fingerprint(chunk, keys) for chunk in chunks]
    bare = [c.node and _fingerprint(replace(c, node=None), keys) for c in chunks]
    return [short if short in prints else full for short, full in zip(bare, prints, strict=True)]


def assign_ids(chunks: Iterable[T], keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> list[T]:
    """Copy chunks, giving each one whose id is missing or random an id from its place and text.

    Links between LlamaIndex nodes of the same call follow the new ids.
    """
    items = list(chunks)
    originals = [to_chunk(item) for item in items]
    unnamed = (replace(c, id=None) if c.id and is_random(c.id) else c for c in originals)
    named = list(with_ids(unnamed, keys))
    renamed = {old.id: new.id for old, new in zip(originals, named, strict=True)}
    copies = [revised(item, chunk) for item, chunk in zip(items, named, strict=True)]
    for copy in copies:
        for links in getattr(to_chunk(copy).node, "relationships", {}).values():
            for link in links if isinstance(links, list) else [links]:
                link.node_id = renamed.get(link.node_id, link.node_id)
    return copies


def with_ids(chunks: Iterable[Chunk], keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> Iterator[Chunk]:
    """Derive an id for each chunk that has none. Equal chunks are numbered in order."""
    seen: Counter[str] = Counter()
    for chunk in chunks:
        if chunk.id is None:
            place = _place(chunk, keys)
            # With no source, only the metadata tells two tenants' equal texts apart.
            id_ = _fingerprint(chunk, keys) if place[0] is None else _digest(chunk.text, place)
            seen[id_] += 1
            chunk = replace(chunk, id=id_ if seen[id_] == 1 else f"{id_}-{seen[id_]}")
        yield chunk


def _first(fields: Metadata, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _fingerprint(chunk: Chunk, keys: PlaceKeys) -> str:
    rest = {k: v for k, v in chunk.metadata.items() if v is not None and k not in ANNOTATION_KEYS}
    for names in vars(keys).values():
        # Only the key that gave the place goes: a second one is the user's own data.
        rest.pop(next((name for name in names if name in rest), ""), None)
    return _digest(chunk.text, _place(chunk, keys), rest)


def _place(chunk: Chunk, keys: PlaceKeys) -> list[str | None]:
    """As text, since one framework's page is 3 where the other's is "3"."""
    place = keys.of(chunk.fields)
    if chunk.node and keys.source_of(chunk.metadata) is None and is_random(str(place.source)):
        place = place._replace(source=None)  # LlamaIndex draws a new one on every run
    return [None if part is None else str(_canonical(part)) for part in place]


def _canonical(value: Any) -> Any:
    """Stores hand back 1.0 for 1, lists for tuples and keys in any order."""
    if isinstance(value, dict):
        return sorted((str(key), _canonical(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    kind, plain = typed(value)
    if kind == "other":
        return str(value)
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain


def _digest(*parts: Any) -> str:
    # Stored indexes hold ids made from this, so its output must never change.
    return hashlib.sha256(json.dumps(_canonical(parts), default=str).encode()).hexdigest()[:24]
