"""From the legs' raw answers to lists of distinct, eligible ids that can be fused."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from hybrid_rrf.core.chunks import Chunk
from hybrid_rrf.core.filters import Filter, verdict
from hybrid_rrf.core.identity import PlaceKeys, fingerprints, is_random
from hybrid_rrf.core.legs import Ranking

IdKey = str | Callable[[Chunk], Any] | None
Rankings = dict[str, Ranking]
_UUID_LENGTHS = frozenset({32, 36})


class Candidates:
    """Each leg's hits under their stable ids, and what there is to say about them."""

    def __init__(self, rankings: Mapping[str, Ranking]) -> None:
        self.rankings: Rankings = dict(rankings)
        self.notes: list[str] = []
        self.paired: set[str] = set()
        self.unnamed: set[str] = set()  # the ids that are only fingerprints

    def identify(self, id_key: IdKey, keys: PlaceKeys) -> None:
        """Give every hit the id under which it votes, or None if it may not vote."""
        if id_key is not None:
            for name, ranking in self.rankings.items():
                loaded = ranking.loaded()
                ids = [keyed_id(c, id_key, name) if c else None for c in loaded.chunks()]
                self.rankings[name] = replace(loaded, ids=ids, store=None)
        elif self._may_pair():
            self._pair(keys)

    def admit(self, where: Filter | None, everywhere: bool = False) -> None:
        """Drop the hits that are gone or ineligible, and any id that one of its copies rules out.

        Legs that applied the filter themselves are believed, unless `everywhere` is set.
        """
        barred: set[str | None] = set()
        for name, ranking in self.rankings.items():
            if not everywhere and (where is None or ranking.filtered):
                continue
            loaded, passed = ranking.loaded(), []
            for position, chunk in enumerate(loaded.chunks()):
                if chunk is not None and (where is None or where.matches(chunk.fields)):
                    passed.append(position)
                elif chunk is None or (where is not None and verdict(where, chunk.fields) is False):
                    barred.add(loaded.ids[position])
            self.rankings[name] = loaded.keep(passed)
        if barred:
            for name, ranking in self.rankings.items():
                allowed = [i for i, id_ in enumerate(ranking.ids) if id_ not in barred]
                self.rankings[name] = ranking.keep(allowed)

    def cut(self, depths: Mapping[str, int], min_scores: Mapping[str, float | None]) -> None:
        """Keep each id's first hit, if it scores enough, down to the leg's depth."""
        for name, ranking in self.rankings.items():
            ids, least = ranking.ids, min_scores[name]
            if least is None and len(ids) <= depths[name] and len({None, *ids}) > len(ids):
                continue
            firsts: dict[str, int] = {}
            for position, id_ in enumerate(ids):
                if id_ is not None:
                    firsts.setdefault(id_, position)
            positions = list(firsts.values())
            if least is not None:
                scores = scores_of(name, ranking, "min_score")
                positions = [position for position in positions if scores[position] >= least]
            self.rankings[name] = ranking.keep(positions[: depths[name]])

    def _may_pair(self) -> bool:
        rankings = self.rankings.values()
        if not all(all(ranking.ids) for ranking in rankings):
            return True
        if len({ranking.origin for ranking in rankings}) < 2:
            return False
        # Two legs must have random ids, so if none of the others has, the last need not be read.
        *others, last = rankings
        random = sum(map(_has_random_ids, others))
        return random > 1 or (random == 1 and _has_random_ids(last))

    def _pair(self, keys: PlaceKeys) -> None:
        """Match by fingerprint the hits that no id matches."""
        loaded = {name: ranking.loaded() for name, ranking in self.rankings.items()}
        ids = {name: list(ranking.ids) for name, ranking in loaded.items()}
        # A fingerprint covers the text, so a text that only one hit with an id has cannot pair.
        by_text: dict[str, list[tuple[str, int, Chunk]]] = defaultdict(list)
        for name, ranking in loaded.items():
            for position, chunk in enumerate(ranking.chunks()):
                if chunk is not None:
                    by_text[chunk.text].append((name, position, chunk))
        groups: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for hits in by_text.values():
            known = {ids[name][position] for name, position, _ in hits}
            if len(known) > 1 or None in known:
                prints = fingerprints([chunk for *_, chunk in hits], keys)
                for (name, position, _), print_ in zip(hits, prints, strict=True):
                    groups[print_].append((name, position))
        for print_, members in groups.items():
            self._settle(print_, members, ids)
        self.rankings = {name: replace(loaded[name], ids=ids[name], store=None) for name in loaded}

    def _settle(
        self, print_: str, members: list[tuple[str, int]], ids: dict[str, list[str | None]]
    ) -> None:
        """Decide the ids of the hits that share one fingerprint."""
        legs_of: dict[str | None, set[str]] = defaultdict(set)
        for name, position in members:
            legs_of[ids[name][position]].add(name)
        unnamed_in = legs_of.pop(None, set())
        known = [id_ for id_ in legs_of if id_ is not None]
        new_ids: dict[str | None, str | None] = {id_: id_ for id_ in known}

        # Random ids are one chunk only if no leg shows that there are two such chunks.
        random = [id_ for id_ in known if is_random(id_)]
        homes = [name for name in ids for id_ in random if id_ in ids[name]]
        if len(random) > 1 and len(homes) == len(set(homes)):
            new_ids |= dict.fromkeys(random, min(random))
            self.paired.add(min(random))

        chunks = {id_ for id_ in new_ids.values() if id_ is not None}
        if unnamed_in and len(chunks) > 1:
            new_ids[None] = None
            self.notes.append(
                f"A hit without an id from {_listed(unnamed_in)} could be any of "
                f"{_listed(chunks)}, so it was dropped. Give chunks ids, as assign_ids does."
            )
        elif unnamed_in:
            new_ids[None] = id_ = min(chunks, default=print_)
            if not chunks:
                self.unnamed.add(id_)
            if len({name for name, _ in members}) > 1:
                self.paired.add(id_)
        for name, position in members:
            ids[name][position] = new_ids[ids[name][position]]


def scores_of(name: str, ranking: Ranking, needed_by: str) -> Sequence[float]:
    """A leg's raw scores, for a setting that cannot do without them."""
    if not has_scores(ranking):
        raise ValueError(
            f"{needed_by} needs raw scores that fall with rank, and the leg {name!r} gives none. "
            "Drop the setting, or write an adapter that reports this retriever's scores."
        )
    return ranking.scores or ()


def has_scores(ranking: Ranking) -> bool:
    """Whether a leg's scores can be used. Rising ones are distances."""
    return not ranking.ids or bool(ranking.scores and ranking.scores[0] >= ranking.scores[-1])


def keyed_id(chunk: Chunk, id_key: str | Callable[[Chunk], Any], leg: str) -> str:
    """The id that `id_key` names."""
    value = chunk.fields.get(id_key) if isinstance(id_key, str) else id_key(chunk)
    if value is None or value == "":
        raise ValueError(
            f"id_key {id_key!r} gives no id for a hit from the leg {leg!r}, whose metadata has "
            f"the keys {list(chunk.metadata)}. Set it on every chunk, or leave id_key out."
        )
    return str(value)


def _has_random_ids(ranking: Ranking) -> bool:
    ids = cast("Sequence[str]", ranking.ids)
    return not _UUID_LENGTHS.isdisjoint(map(len, ids)) and any(map(is_random, ids))


def _listed(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
