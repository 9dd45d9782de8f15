"""What earlier releases stored, and how it goes on working. No other module knows their ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import filterfalse

from hybrid_rrf.core import identity
from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.identity import PlaceKeys, digest, fingerprint, is_derived, place_as_text
from hybrid_rrf.filters.tree import Condition
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.embedding.local_model import LocalModel
from hybrid_rrf.index.protocol import Store
from hybrid_rrf.index.records import Row

_RELEASED_ID = re.compile(r"[\da-f]{24}(-\d+)?")  # as release 0.1 derived them
# Release 0.2 left these keys out of the id of a chunk with no source, even "republic".
_LEFT_OUT = re.compile(r"(?i)group|role|acl|access|permi|allow|deny|visib|public|private|shared")
# How many of a derived id's first characters cover its text and place, and its owner as well.
_CONTENT, _CONTENT_AND_OWNER = 8, 23

# On OpenSearch, readers of format 1 fail on a space before the metadata. One that is still running
# after an upgrade would find no filter terms, and its `delete` by `$ne` would remove every chunk.
FORMAT_1_GUARD = " "
# `_reindex` may bring these fields from an older index, and the mapping is strict.
RETIRED_FIELDS = {"shuffle": {"type": "long", "index": False}}


class FormerIds:
    """Finds the ids that chunks were given by a release, or before their owner's key was named.

    Such an id starts like today's. To find it, each source's stored chunks are read once.
    """

    def __init__(self, store: Store, keys: PlaceKeys) -> None:
        self._store, self._keys = store, keys
        self._read_sources: set[str | None] = {None}
        self._read_keys: set[str] = set()
        self._ids: dict[tuple[str, str], set[str]] = defaultdict(set)

    def of(self, chunks: Sequence[Chunk]) -> list[list[str]]:
        """For each chunk with a derived id, other ids under which it may be stored."""
        by_source = [(place_as_text(chunk, self._keys)[0], chunk) for chunk in chunks]
        if unread := {name: c for name, c in by_source if name not in self._read_sources}:
            sources = (self._keys.source_of(chunk.fields) for chunk in unread.values())
            for stored in self._store.find(None, self._keys.from_sources(sources)):
                if is_derived(id_ := str(stored.id)) or _RELEASED_ID.fullmatch(id_):
                    self._ids[self._key(stored)].add(id_)
            self._read_sources.update(unread)
        self._read_left_out([chunk for source, chunk in by_source if source is None])
        found, seen = [], Counter[str]()
        for source, chunk in by_source:
            current, alike = str(chunk.id)[:_CONTENT_AND_OWNER], self._ids.get(self._key(chunk), ())
            found.append(sorted(id_ for id_ in alike if not id_.startswith(current)))
            if source is None:  # there is no source to read, but 0.1's id can be worked out
                old = fingerprint(chunk, self._keys)
                seen[old] += 1
                found[-1].append(old if seen[old] == 1 else f"{old}-{seen[old]}")
        return found

    def _read_left_out(self, chunks: Sequence[Chunk]) -> None:
        """File the stored chunks with such a key under the ids that they would get today."""
        keys = {key for chunk in chunks for key in chunk.metadata} - self._read_keys
        for key in filterfalse(identity.is_permission, filter(_LEFT_OUT.search, keys)):
            for stored in self._store.find(None, Condition(key, "$exists")):
                [today] = identity.with_ids([replace(stored, id=None)], self._keys)
                if is_derived(str(stored.id)):
                    self._ids[self._key(today)].add(str(stored.id))
        self._read_keys |= keys

    def _key(self, chunk: Chunk) -> tuple[str, str]:
        return str(chunk.id)[:_CONTENT], digest(self._keys.owner_of(chunk.metadata))


def may_lack_prefixes(embedder: Embedder) -> bool:
    """Whether the model wants a prefix before each passage, which release 0.1 did not give it."""
    return bool(embedder.local_model and embedder.local_model.passage_prefix)


def follow_prefixes(embedder: Embedder, fit: Callable[[Embedder], float], least: float) -> None:
    """Leave a model's prefixes out if that fits the stored vectors better."""
    if embedder.local_model and may_lack_prefixes(embedder):
        bare = LocalModel(embedder.local_model.name, prefixes=False)
        if fit(replace(embedder, embed_documents=bare.documents)) > max(fit(embedder), least):
            embedder.embed_documents, embedder.embed_queries = bare.documents, bare.queries


def looks_whole(row: Row) -> bool:
    """Release 0.1 wrote rows without a checksum, and those can only be checked for their form."""
    objects = (row.metadata, "{}" if row.node is None else row.node)
    are_texts = all(isinstance(text, str) for text in (row.id, row.text, *objects))
    return are_texts and all(text.startswith("{") and "\0" not in text for text in objects)
