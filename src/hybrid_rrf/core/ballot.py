"""Apply the settings to the legs' lists: which weights, which rule, and the totals."""

from collections.abc import Mapping, Sequence
from itertools import compress, count
from typing import Any, cast

from hybrid_rrf.core.annotation import describe_rule
from hybrid_rrf.core.candidates import scores_of
from hybrid_rrf.core.fusion import Votes, minmax_votes, rank_votes, tally
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.core.settings import DEFAULT_C, Settings
from hybrid_rrf.core.weighing import AUTO_C, auto_weights


class Ballot:
    """The votes that lists of distinct ids cast. `weights` are the fixed ones, by leg."""

    def __init__(
        self, rankings: Mapping[str, Ranking], settings: Settings, weights: Mapping[str, float]
    ) -> None:
        self.rankings = rankings
        self.weights, self.notes = auto_weights(rankings) if settings.auto else (weights, [])
        c = settings.c or (AUTO_C if settings.auto else DEFAULT_C)
        self.rule = describe_rule(settings.method, c, settings.auto)
        self.lists = {name: cast("Sequence[str]", r.ids) for name, r in rankings.items()}
        self._votes: dict[str, Votes] = {}
        for name, ranking in rankings.items():
            if settings.method == "minmax":
                scores = scores_of(name, ranking, 'method="minmax"')
                self._votes[name] = minmax_votes(scores, self.weights[name])
            else:
                self._votes[name] = rank_votes(len(ranking.ids), self.weights[name], c)
        self.totals = tally([(self.lists[name], votes) for name, votes in self._votes.items()])

    def explain(self, ids: list[str]) -> dict[str, dict[str, dict[str, Any]]]:
        """For each id, what each leg that returned it said: the value of `rrf_legs`."""
        legs: dict[str, dict[str, dict[str, Any]]] = {id_: {} for id_ in ids}
        for name, listed in self.lists.items():
            ranking, weight, votes = self.rankings[name], self.weights[name], self._votes[name]
            for at in compress(count(), map(legs.__contains__, listed)):
                legs[listed[at]][name] = {
                    "rank": at + 1,
                    "weight": weight,
                    "contribution": votes[at],
                    "score": ranking.scores[at] if ranking.scores else None,
                    "score_kind": ranking.score_kind,
                }
        return legs
