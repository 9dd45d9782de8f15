"""What makes a chunk that chunk: its id, and failing that its text, place and owner."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from hybrid_rrf.core.chunks import ANNOTATION_KEYS, Chunk, Metadata, repaired, revised, to_chunk
from hybrid_rrf.filters.tree import Condition, Filter, Not, group, look_up, typed

T = TypeVar("T")

_UUID4 = re.compile(r"(?i)[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")
# Ours are of version 8, which is free for custom layouts.
_DERIVED = re.compile(r"[\da-f]{8}-[\da-f]{4}-8bf5-a[\da-f]{3}-[\da-f]{12}")
_OWNERS = ("tenant", "user", "owner", "org", "organization", "workspace", "account", "customer")
_OWNER_KEYS = (*(name + ending for name in _OWNERS for ending in ("", "_id", "Id")), "namespace")
_VOLATILE = re.compile(
    r"(?i)(file_?)?(size_?bytes|creation_?date|mod_?date|[acm]time|etag|total_pages)|file_?size"
    r"|(file_|date_?|last_?)*(modified|accessed|updated|processed)(_?(date|time|at))?|lastmod"
    r"|(loaded|fetched|crawled|indexed|ingested)_?at"
)
# One word of a key. People also run words together, as in "ldapgroups" or "ispublic".
_PERMISSION = re.compile(
    r".*(groups|roles|acls?|permissions?)|(acl|permission)(?!e).*"
    r"|(is|has|can|user|member|read|write|work|sub|security|auth|ldap|ad|app|dis|in|un|non)*"
    r"(group|role|access|permit(ted)?|allow|deny|visib(le|ility)|public|private|shared)"
    r"(s|ed|ly|ible|id|name|list|set|level|type|policy|control|user|group|team|with|by|to|only)*"
)
# The documents and nodes that got their ids from `assign_ids`, by their identities.
_assigned = WeakValueDictionary[int, Any]()
_encode = json.JSONEncoder(default=str, check_circular=False).encode


@dataclass(frozen=True)
class PlaceKeys:
    """The metadata keys that say where a chunk was cut from, and whose it is.

    For each part of the place, the first key that is present counts. Of the owner's keys, all do.
    """

    source: tuple[str, ...] = ("source", "file_path", "ref_doc_id")
    version: tuple[str, ...] = ("version",)
    page: tuple[str, ...] = ("page", "page_label")
    start: tuple[str, ...] = ("start_index", "start_char_idx")
    owner: tuple[str, ...] = _OWNER_KEYS

    def __post_init__(self) -> None:
        for part, keys in vars(self).items():
            object.__setattr__(self, part, (keys,) if isinstance(keys, str) else tuple(keys))

    @property
    def parts(self) -> tuple[tuple[str, ...], ...]:
        """The keys for each part of a place."""
        return self.source, self.version, self.page, self.start

    def of(self, fields: Metadata) -> list[Any]:
        """Read a chunk's source, version, page and start from its fields. Any may be None."""
        return [_first(fields, keys) for keys in self.parts]

    def source_of(self, fields: Metadata) -> Any:
        """Read a chunk's source alone."""
        return _first(fields, self.source)

    def owner_of(self, fields: Metadata) -> Metadata:
        """The owner's keys that a chunk has, with their values."""
        present = (key for key in self.owner if key in fields or "." in key)
        return {key: value for key in present if (value := look_up(fields, key)) is not None}

    def from_sources(self, sources: Iterable[Any]) -> Filter:
        """A filter for the chunks whose source, under whichever key, is one of these."""
        values = frozenset(typed(source) for source in sources if source is not None)
        options, unset = [], list[Filter]()
        for key in self.source:
            options.append(group(True, [*unset, Condition(key, "$in", values)]))
            unset.append(Not(Condition(key, "$exists")))
        return group(False, options)


DEFAULT_PLACE_KEYS = PlaceKeys()


def as_place_keys(given: Any) -> PlaceKeys:
    """The keys as they were given, or from the dictionary that a dump or a store holds."""
    if not isinstance(given, PlaceKeys | dict):
        raise TypeError(f"place_keys must be a PlaceKeys, not {given!r}.")
    return PlaceKeys(**given) if isinstance(given, dict) else given


class DerivedId(str):
    """An id that nobody chose, on its way into an index: an overwrite by it may be an accident.

    Users never get this type, which some database clients refuse.
    """


def to_new_chunk(item: Any) -> Chunk:
    """`to_chunk`, with a `DerivedId` if the item is fresh from `assign_ids`."""
    chunk = to_chunk(item)
    if chunk.id and _assigned and _assigned.get(id(item)) is item and is_derived(chunk.id):
        return replace(chunk, id=DerivedId(chunk.id))
    return chunk


def is_random(id_: str) -> bool:
    """Whether an id is a version 4 UUID, as frameworks give to chunks that have no id."""
    return _UUID4.fullmatch(id_) is not None


def is_derived(id_: str) -> bool:
    """Whether an id has the form of those that we derive."""
    return _DERIVED.fullmatch(id_) is not None


def is_volatile(key: Any) -> bool:
    """Whether loaders change this metadata key from run to run, as they do a file's dates."""
    return _VOLATILE.fullmatch(str(key)) is not None


@lru_cache(4096)
def is_permission(key: Any) -> bool:
    """Whether a metadata key says who may see a chunk."""
    return any(map(_PERMISSION.fullmatch, words_in(key)))


def words_in(key: Any) -> list[str]:
    """The words of a metadata key, however they are joined, in small letters."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(key)).lower())


def fingerprint(chunk: Chunk, keys: PlaceKeys) -> str:
    """A digest of a chunk's text, place and other metadata."""
    return digest(chunk.text, place_as_text(chunk, keys), other_metadata(chunk, keys))


def assign_ids(chunks: Iterable[T], keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> list[T]:
    """Copy chunks, deriving an id from text, place and owner where it is missing or random.

    Links between LlamaIndex nodes of the same call follow the new ids, and so does `index_id`.
    """
    items = list(chunks)
    originals = [to_chunk(item) for item in items]
    unnamed = (replace(c, id=None) if c.id and is_random(c.id) else c for c in originals)
    named = [replace(chunk, id=str(chunk.id)) for chunk in with_ids(unnamed, keys)]
    renamed = {old.id: new.id for old, new in zip(originals, named, strict=True)}
    copies = [revised(item, chunk) for item, chunk in zip(items, named, strict=True)]
    for copy, old in zip(copies, originals, strict=True):
        if renamed[old.id] != old.id and not isinstance(copy, Chunk | dict):
            _assigned[id(copy)] = copy
        node = to_chunk(copy).node
        for links in getattr(node, "relationships", {}).values():
            for link in links if isinstance(links, list) else [links]:
                link.node_id = renamed.get(link.node_id, link.node_id)
        if hasattr(node, "index_id"):
            node.index_id = renamed.get(node.index_id, node.index_id)
    return copies


def with_ids(chunks: Iterable[Chunk], keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> Iterator[Chunk]:
    """Derive an id for each chunk that has none. Equal chunks are numbered in order.

    Stored indexes hold these ids, so they must never change. The first group of digits covers
    text and place, the groups up to the last add the owner, and the last adds the number.
    """
    seen: Counter[str] = Counter()
    for chunk in chunks:
        if chunk.id is None:
            content, owned = _digests(chunk, keys)
            seen[owned] += 1
            last = owned[12:] if seen[owned] == 1 else digest(owned, seen[owned])[12:]
            id_ = DerivedId(f"{content[:8]}-{owned[:4]}-8bf5-a{owned[4:7]}-{last}")
            chunk = Chunk(id_, chunk.text, chunk.metadata, chunk.node, chunk.vector)
        yield chunk


def other_metadata(chunk: Chunk, keys: PlaceKeys) -> Metadata:
    """The user's metadata, less the keys that give the place."""
    rest = {k: v for k, v in chunk.metadata.items() if v is not None and k not in ANNOTATION_KEYS}
    for names in keys.parts:
        # Only the key that gave the place goes: a second one is the user's own data.
        rest.pop(next(filter(rest.__contains__, names), ""), None)
    return rest


def place_as_text(chunk: Chunk, keys: PlaceKeys) -> list[str | None]:
    """The parts of the place as text, since one framework's page is 3 where the other's is "3"."""
    source, *rest = keys.of(chunk.fields)
    if chunk.node and keys.source_of(chunk.metadata) is None and is_random(str(source)):
        source = None  # LlamaIndex draws a new one on every run
    return [None if part is None else str(_canonical(part)) for part in (source, *rest)]


def digest(*parts: Any) -> str:
    """24 hex digits that are equal for equal values, in whatever form a store hands them back."""
    # Stored indexes hold ids made from this, so its output must never change.
    return hashlib.sha256(_encode(_canonical(parts)).encode()).hexdigest()[:24]


def _digests(chunk: Chunk, keys: PlaceKeys) -> tuple[str, str]:
    """The digests that an id is made of: one without the owner, and one with."""
    text, place = repaired(chunk.text), place_as_text(chunk, keys)
    owner = keys.owner_of(chunk.metadata)
    if place[0] is not None:
        content = digest(text, place)
        return content, digest(content, owner)
    # With no source, only the metadata tells equal texts apart. Permissions are left out, or
    # narrowing them would make a second chunk and leave the first one open to all.
    other = other_metadata(chunk, keys).items()
    labels = {key: v for key, v in other if not (is_volatile(key) or is_permission(key))}
    content = digest(text, place, labels | owner)
    return content, digest(content)


def _first(fields: Metadata, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _canonical(value: Any) -> Any:
    """Stores hand back 1.0 for 1, lists for tuples and keys in any order."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, dict):
        return sorted(zip(map(str, value), map(_canonical, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    kind, plain = typed(value)
    if kind == "other":
        return str(value)
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain
