"""What an index's legs can tell, without labels, about how far to believe them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from hybrid_rrf.core.legs import Confidence, Request
from hybrid_rrf.errors import StoreError
from hybrid_rrf.index.stores.protocol import Store, View
from hybrid_rrf.lexical.analysis import SCRIPT
from hybrid_rrf.utils.arrays import unit

_SAMPLE, _FIRST_LOOK, _FEWEST_PAIRS, _PROBE_CHARACTERS = 128, 32, 24, 600
# A neighbour's BM25 score, as a share of the chunk's own: lower is chance, higher is a copy.
_RELATED = (0.12, 0.5)
_READS_WELL, _READS_POORLY, _BLIND = 0.05, 0.11, 0.22
_REMEDY = "Use a multilingual model, such as paraphrase-multilingual-MiniLM-L12-v2."


class Literacy:
    """Whether the embedding model can read each script in the corpus.

    Chunks that share many words are about one thing. A model that can read them puts them closer
    together than two chunks taken at random. The test uses stored vectors, and embeds nothing.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._verdicts: dict[str, tuple[int, Confidence]] = {}
        self._checked: dict[str, object] = {}

    def trust(self, script: str, view: View) -> Confidence:
        """The verdict on a script. It stands until a quarter of that script's chunks are new."""
        if self._checked.get(script) != view.version:
            with suppress(StoreError):  # part of a cluster is down; the next query tries again
                self._check(script, view)
        return self._verdicts.get(script, (0, Confidence()))[1]

    def _check(self, script: str, view: View) -> None:
        ids, total = view.sample(SCRIPT + script, _SAMPLE)
        known = self._verdicts.get(script)
        if known is None or abs(total - known[0]) > known[0] / 4:
            self._verdicts[script] = total, _verdict(script, self._confusion(view, ids))
        self._checked[script] = view.version

    def _confusion(self, view: View, ids: list[str]) -> float:
        """How often a random chunk is nearer than a related one: 0 is perfect, 0.5 is chance."""
        if len(ids) < _FEWEST_PAIRS:
            return 0.0
        stride = -(-len(ids) // _FIRST_LOOK)
        pairs: list[tuple[str, str]] = []
        for batch in (ids[::stride], [id_ for at, id_ in enumerate(ids) if at % stride]):
            pairs += _related_pairs(view, batch)
            wanted = sorted({*ids, *(other for _, other in pairs)})
            vectors = {c.id: unit(c.vector) for c in self._store.find(wanted, vectors=True)}
            strangers = np.array([vectors[id_] for id_ in ids if id_ in vectors])
            # Less one, as the chunk itself is among the strangers.
            nearer = [
                np.count_nonzero(strangers @ vectors[a] > vectors[b] @ vectors[a] + 1e-6) - 1
                for a, b in pairs
                if a in vectors and b in vectors
            ]
            enough = len(nearer) >= _FEWEST_PAIRS
            confusion = float(np.mean(nearer)) / len(strangers) if enough else 0.0
            if enough and confusion < _READS_WELL:
                break
        return confusion


def _related_pairs(view: View, ids: list[str]) -> Iterator[tuple[str, str]]:
    for id_, chunk in zip(ids, view.fetch(ids), strict=True):
        terms = sorted(set(view.analyzer(chunk.text[:_PROBE_CHARACTERS]))) if chunk else []
        ranking, _ = view.lexical(terms, Request("", 10))
        scores = ranking.scores or []
        for other, score in zip(ranking.ids, scores, strict=True):
            if other and other != id_ and _RELATED[0] < score / scores[0] < _RELATED[1]:
                yield id_, other
                break


def _verdict(script: str, confusion: float) -> Confidence:
    if confusion > _BLIND:
        return Confidence(
            0.02, f"the embedding model cannot read this corpus's {script} text. {_REMEDY}"
        )
    # Loosely related English chunks reach this level too, so it says nothing about Latin text.
    if confusion > _READS_POORLY and script != "Latin":
        return Confidence(
            0.3, f"the embedding model reads this corpus's {script} text poorly. {_REMEDY}"
        )
    return Confidence()
