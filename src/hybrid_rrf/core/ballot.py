"""Apply the settings to the legs' lists: which weights, which rule, and the totals."""

from collections.abc import Mapping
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
        self.votes: dict[str, Votes] = {}
        for name, ranking in rankings.items():
            ids, weight = cast("list[str]", ranking.ids), self.weights[name]
            if settings.method == "minmax":
                scores = scores_of(name, ranking, 'method="minmax"')
                self.votes[name] = minmax_votes(ids, weight, scores)
            else:
                self.votes[name] = rank_votes(ids, weight, c)
        self.totals = tally(list(self.votes.values()))

    def explain(self, ids: list[str]) -> dict[str, dict[str, dict[str, Any]]]:
        """For each id, what each leg that returned it said: the value of `rrf_legs`."""
        legs: dict[str, dict[str, dict[str, Any]]] = {id_: {} for id_ in ids}
        for name, votes in self.votes.items():
            ranking, weight = self.rankings[name], self.weights[name]
            ranks = dict(zip(votes, range(1, len(votes) + 1), strict=True))
            for id_ in ranks.keys() & legs.keys():
                legs[id_][name] = {
                    "rank": ranks[id_],
                    "weight": weight,
                    "contribution": votes[id_],
                    "score": ranking.scores[ranks[id_] - 1] if ranking.scores else None,
                    "score_kind": ranking.score_kind,
                }
        return legs
