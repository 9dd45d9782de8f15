"""Decide which hits are one chunk: by id, and where ids cannot tell, by content."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from hybrid_rrf.core import identity
from hybrid_rrf.core.chunks import ANNOTATION_KEYS, Chunk, from_flat
from hybrid_rrf.core.identity import DEFAULT_PLACE_KEYS, PlaceKeys
from hybrid_rrf.core.legs import Ranking

IdKey = str | Callable[[Chunk], Any] | None
# Stores and rerankers add these, each with a meaning of its own.
_ADDED_KEYS = frozenset(
    {*ANNOTATION_KEYS, "_collection_name", "pk"}
    | {"score", "_score", "relevance_score", "distance", "_distance", "retrieval_score"}
)
_CHOSEN, _DERIVED, _MADE_UP, _MISSING = range(4)  # a pair keeps the id that comes first here
_HASH_LENGTHS = frozenset({32, 36})  # of the ids that may be random or derived

_PAIRED = "Matched across legs by fingerprint, as their ids differ. assign_ids gives stable ones."
_AMBIGUOUS = (
    "Another leg returned this text without an id, and it fits several chunks, so that vote was "
    "dropped. Give chunks ids, as assign_ids does."
)
_APART = (
    "This looks like the same chunk as {!r} from another leg, but their ids do not say so and "
    "their votes stay apart. Give both legs the same ids, or set id_key."
)


@dataclass(slots=True)
class Identified:
    """Each leg's hits under the ids by which they vote. A hit that may not vote has ""."""

    rankings: dict[str, Ranking]
    notes: dict[str, str] = field(default_factory=dict)  # by id
    unnamed: set[str] = field(default_factory=set)  # ids that are only fingerprints


@dataclass(eq=False)
class _Candidate:
    """The hits that share an id, or that have none and are alike in all else."""

    id: str
    origin: int
    chunk: Chunk
    hits: list[tuple[str, int]] = field(default_factory=list)  # each one's leg and position

    @property
    def legs(self) -> set[str]:
        return {name for name, _ in self.hits}


def identify(
    rankings: Mapping[str, Ranking], id_key: IdKey, keys: PlaceKeys, thorough: bool
) -> Identified:
    """Give every hit its stable id. Unless `thorough`, legs that share an id are not compared."""
    if id_key is None and not (thorough or _may_pair(rankings)):
        return Identified(dict(rankings))
    ids = {name: list(ranking.ids) for name, ranking in rankings.items()}
    loaded = {n: replace(r, ids=ids[n], hits=r.chunks(), source=None) for n, r in rankings.items()}
    found = Identified(loaded)
    if id_key is not None:
        for name, ranking in loaded.items():
            ranking.ids = [keyed_id(chunk, id_key, name) if chunk else "" for chunk in ranking.hits]
        return found
    for candidates in _by_text(loaded, keys):
        for members in _linked(candidates, keys):
            for member, id_ in _settle(members, keys, found):
                for name, position in member.hits:
                    ids[name][position] = id_
    return found


def lookalikes(
    chunks: Mapping[str, Chunk], rankings: Iterable[Ranking], keys: PlaceKeys
) -> dict[str, str]:
    """A note for each id that looks like the same chunk as another, if no leg tells them apart."""
    by_text, notes, legs = defaultdict(list), {}, [set(ranking.ids) for ranking in rankings]
    for id_, chunk in chunks.items():
        by_text[chunk.text].append(id_)
    for first, second in (pair for ids in by_text.values() for pair in combinations(ids, 2)):
        are_apart = any(first in leg and second in leg for leg in legs)
        if not are_apart and agree(chunks[first], chunks[second], keys):
            notes[first], notes[second] = _APART.format(second), _APART.format(first)
    return notes


def agree(first: Chunk, second: Chunk, keys: PlaceKeys = DEFAULT_PLACE_KEYS) -> bool:
    """Whether the texts are equal, and no place or metadata key that both have differs."""
    if first.text != second.text:
        return False
    if first.node is second.node is None and first.metadata == second.metadata:
        return True
    ours, theirs = _content(first, keys), _content(second, keys)
    return all(_plain(ours[key]) == _plain(theirs[key]) for key in ours.keys() & theirs.keys())


def twins_among(chunks: Iterable[Chunk], others: Iterable[Chunk]) -> dict[int, Chunk]:
    """One of the others that agrees with each chunk, if any does, by the chunk's identity."""
    alike = defaultdict(list)
    for other in others:
        alike[other.text].append(other)
    return {id(c): other for c in chunks for other in alike[c.text] if agree(c, other)}


def keyed_id(chunk: Chunk, id_key: IdKey, leg: str) -> str:
    value = id_key(chunk) if callable(id_key) else chunk.fields.get(str(id_key))
    if value is None or value == "":
        raise ValueError(
            f"id_key {id_key!r} gives no id for a hit from the leg {leg!r}, whose metadata has "
            f"the keys {list(chunk.metadata)}. Set it on every chunk, or leave id_key out."
        )
    return str(value)


def _origin(id_: str, ranking: Ranking) -> int:
    if not id_:
        return _MISSING
    if ranking.made_up_ids or identity.is_random(id_):
        return _MADE_UP
    return _DERIVED if identity.is_derived(id_) else _CHOSEN


def _may_pair(rankings: Mapping[str, Ranking]) -> bool:
    """Pairing reads every candidate's text, which legs that go by the same ids are spared."""
    if not all(all(ranking.ids) for ranking in rankings.values()):
        return True
    return any(
        ranking.made_up_ids or len(id_) in _HASH_LENGTHS
        for first, second in combinations(rankings.values(), 2)
        if first.source is None or first.source != second.source
        if first.made_up_ids or second.made_up_ids or set(first.ids).isdisjoint(second.ids)
        for ranking in (first, second)
        for id_ in ranking.ids
    )


def _by_text(rankings: Mapping[str, Ranking], keys: PlaceKeys) -> Iterable[list[_Candidate]]:
    """The candidates that share each text, but for those that stand alone under an id."""
    texts: dict[str, dict[str, _Candidate]] = defaultdict(dict)
    for name, ranking in rankings.items():
        for position, (id_, chunk) in enumerate(zip(ranking.ids, ranking.chunks(), strict=True)):
            if chunk is not None:
                key = id_ or identity.fingerprint(chunk, keys)
                new = _Candidate(key, _origin(id_, ranking), chunk)
                texts[chunk.text].setdefault(key, new).hits.append((name, position))
    groups = (list(candidates.values()) for candidates in texts.values())
    return (group for group in groups if len(group) > 1 or group[0].origin == _MISSING)


def _linked(candidates: list[_Candidate], keys: PlaceKeys) -> Iterable[list[_Candidate]]:
    """Groups in which each candidate could be one of the others."""
    while candidates:
        members = [candidates.pop()]
        for member in members:
            partners = [other for other in candidates if _could_be(member, other, keys)]
            members += partners
            candidates = [other for other in candidates if other not in partners]
        yield members


def _could_be(first: _Candidate, second: _Candidate, keys: PlaceKeys) -> bool:
    return (
        ((first.origin, second.origin) != (_CHOSEN, _CHOSEN) or _same_uuid(first.id, second.id))
        and first.legs.isdisjoint(second.legs)  # one leg tells them apart
        and agree(first.chunk, second.chunk, keys)
    )


def _same_uuid(first: str, second: str) -> bool:
    """Stores that take only UUIDs add the hyphens, and return them in lower case."""
    bare = {id_.replace("-", "").lower() for id_ in (first, second)}
    return len(bare) == 1 and len(bare.pop()) == 32


def _settle(
    members: list[_Candidate], keys: PlaceKeys, found: Identified
) -> list[tuple[_Candidate, str]]:
    """The id under which each of a group's candidates votes."""
    if all(_could_be(*pair, keys) for pair in combinations(members, 2)):
        best = min(members, key=lambda member: (member.origin, member.id))
        if len(members) > 1 or (best.origin == _MISSING and len(best.legs) > 1):
            found.notes[best.id] = _PAIRED
        if best.origin == _MISSING:
            found.unnamed.add(best.id)
        return [(member, best.id) for member in members]
    named = {member.id for member in members if member.origin != _MISSING}
    if len(named) > 1 and len(named) < len(members):
        # The hit is one of the named ones, so as a result of its own it would be a duplicate.
        found.notes |= dict.fromkeys(named, _AMBIGUOUS)
        return [(member, member.id if member.id in named else "") for member in members]
    found.unnamed |= {member.id for member in members} - named
    return [(member, member.id) for member in members]


def _content(chunk: Chunk, keys: PlaceKeys) -> dict[Any, Any]:
    """A chunk's metadata and place, less what says nothing about which chunk it is."""
    if "_node_content" in chunk.metadata:
        chunk = from_flat("", chunk.text, chunk.metadata)
    place = {("place", at): part for at, part in enumerate(keys.of(chunk.fields))}
    return {
        key: value
        for key, value in (chunk.metadata | place).items()
        if key not in _ADDED_KEYS and _plain(value) not in ("None", "nan", "")
        if not identity.is_volatile(key)
        # LlamaIndex draws source ids at random, and stores their own.
        if not ((key in place or key == "_id") and identity.is_random(str(value)))
    }


def _plain(value: Any) -> Any:
    """Stores hand back 1.0 or "1" for 1, lists for tuples, and strings for dates."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):  # some stores keep only seven digits
        return str(int(value)) if value.is_integer() else f"{value:.6g}"
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
