"""Which stored chunks an upsert replaces, and when it must be refused instead."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from hybrid_rrf.core import identity
from hybrid_rrf.core.chunks import Chunk, encodable
from hybrid_rrf.core.identity import DerivedId, PlaceKeys, digest
from hybrid_rrf.filters import tree
from hybrid_rrf.filters.tree import Condition, Filter, all_of, passes, typed
from hybrid_rrf.index.migrations import FormerIds
from hybrid_rrf.index.protocol import Store

_LARGE_BATCH = 1000
_IDENTIFIER = re.compile(r"(\w+)(?: (?:id|uid|uuid|guid|pk)|(?<=\w{4})id)$|^id (\w+)$")
# What loaders and frameworks give ids to, and the parts, runs and revisions of a source. Such an
# id may change whenever the source is loaded again.
_NOT_OWNERS = """
    doc document file source content node parent child element record vector embedding point
    chunk split segment section passage paragraph sentence block page row table image figure slide
    run job batch task trace request execution pipeline load loader ingest ingestion import upload
    crawl scrape sync revision rev version commit snapshot build release
    parse extraction correlation
"""


@dataclass
class Replacement:
    """What one upsert replaces. `where` is its `replace` filter."""

    store: Store
    keys: PlaceKeys
    former_ids: FormerIds
    chunks: list[Chunk]
    where: Filter | None
    replace_sources: bool

    def __post_init__(self) -> None:
        # A derived id may have a former one. It is unchosen unless the user passed it back.
        self._unchosen = {chunk.id for chunk in self.chunks if isinstance(chunk.id, DerivedId)}
        self._derived = []
        for chunk in self.chunks:
            chunk.id = str(chunk.id)
            if identity.is_derived(chunk.id):
                self._derived.append(chunk)

    def ids(self) -> list[str]:
        return [str(chunk.id) for chunk in self.replaced()]

    def replaced(self, vectors: bool = False) -> Iterator[Chunk]:
        """The stored chunks that go, other than those that the user named by id."""
        if len(self._derived) > _LARGE_BATCH and next(self.store.find(), None) is None:
            return  # a first load, which need not look for each chunk
        if self._derived:
            yield from self._earlier_copies(vectors)
        if self.replace_sources:
            yield from self._of_same_sources(vectors)
        elif self.where is not None:
            yield from self.store.find(None, self.where, vectors)

    def _of_same_sources(self, vectors: bool) -> Iterator[Chunk]:
        """The filter only saves reading: it cannot say that a chunk has no other owner."""
        sources = self.keys.from_sources(self.keys.source_of(c.fields) for c in self.chunks)
        owners = [self.keys.owner_of(chunk.metadata) for chunk in self.chunks]
        shared = [
            Condition(key, "$in", frozenset(typed(owner[key]) for owner in owners))
            for key in self.keys.owner
            if all(isinstance(owner.get(key), str | int) for owner in owners)
        ]
        old, new = defaultdict(list), defaultdict(list)
        for chunk in self.chunks:
            new[self._source_and_owner(chunk)].append(chunk)
        for chunk in self.store.find(None, all_of(sources, self.where, *shared), vectors):
            old[self._source_and_owner(chunk)].append(chunk)
        for key in old.keys() & new.keys():
            self._check_owner(old[key], new[key])
            yield from old[key]

    def _check_owner(self, stored: list[Chunk], chunks: list[Chunk]) -> None:
        """An identifier that a whole source has, and that would change, may be its owner's."""
        keys = {key for chunk in chunks for key in tree.paths_in(chunk.metadata)}
        for key in sorted(filter(_may_name_owner, keys - tree.keys_of(self.where or tree.NOTHING))):
            old, new = _values(stored, key), _values(chunks, key)
            if new and (lost := sorted(old - new)) and 1 in (len(old), len(new)):
                owner = [*self.keys.owner_of(chunks[0].metadata), key]
                raise ValueError(
                    f"replace_sources would remove chunks whose {key!r} is {lost[0]}. If they are "
                    f"another owner's, open the index with place_keys=PlaceKeys(owner={owner}). If "
                    f'this is an edit, add replace={{{key!r}: {{"$exists": True}}}}. '
                    "Nothing was written."
                )

    def _source_and_owner(self, chunk: Chunk) -> str:
        return digest(self.keys.source_of(chunk.fields), self.keys.owner_of(chunk.metadata))

    def _earlier_copies(self, vectors: bool) -> Iterator[Chunk]:
        """What is stored of the chunks whose ids are derived, under those ids or former ones."""
        found = self.store.find([str(chunk.id) for chunk in self._derived], vectors=vectors)
        stored = {chunk.id: chunk for chunk in found}
        for chunk in self._derived:
            if chunk.id in stored:
                self._check_overwrite(stored[chunk.id], chunk)
                yield stored[chunk.id]

        new = [chunk for chunk in self._derived if chunk.id not in stored]
        former_ids = self.former_ids.of(new)
        found = self.store.find([id_ for ids in former_ids for id_ in ids], vectors=vectors)
        stored = {chunk.id: chunk for chunk in found}
        # Copies with equal metadata are taken first, so that the order of a batch cannot matter.
        edited = []
        for chunk, ids in zip(new, former_ids, strict=True):
            copies = [stored[i] for i in ids if i in stored and stored[i].text == chunk.text]
            same = [copy for copy in copies if not self._differences(copy, chunk)]
            yield from (stored.pop(copy.id) for copy in same[:1])
            edited += [] if same else [(copy, chunk) for copy in copies]
        for copy, chunk in edited:
            if copy.id in stored and chunk.id in self._unchosen:
                self._check_overwrite(copy, chunk)
                yield copy

    def _check_overwrite(self, stored: Chunk, chunk: Chunk) -> None:
        asked = self.replace_sources or self.where is not None
        if chunk.id not in self._unchosen or (asked and passes(self.where, stored.fields)):
            return
        if keys := self._differences(stored, chunk):
            owner = [*self.keys.owner_of(chunk.metadata), keys[0]]
            raise ValueError(
                f"The chunk {chunk.text[:40]!r} has no id of its own, and would overwrite one "
                f"with the same text and place whose metadata differs in {keys}. If this is an "
                "edit, upsert its whole source with replace_sources=True. If the two have "
                "different owners, name the owner's key when you open the index, as in "
                f"place_keys=PlaceKeys(owner={owner}). Nothing was written."
            )

    def _differences(self, stored: Chunk, chunk: Chunk) -> list[str]:
        if stored.metadata == chunk.metadata:
            return []
        old, new = (encodable(identity.other_metadata(c, self.keys)) for c in (stored, chunk))
        keys = (key for key in old | new if not identity.is_volatile(key))
        return sorted(key for key in keys if digest(old.get(key)) != digest(new.get(key)))


def _values(chunks: list[Chunk], key: str) -> set[str]:
    return {str(v) for chunk in chunks if (v := tree.look_up(chunk.metadata, key)) is not None}


def _may_name_owner(key: str) -> bool:
    named = _IDENTIFIER.search(" ".join(identity.words_in(key)))
    return named is not None and (named[1] or named[2]) not in _NOT_OWNERS.split()
