"""The best eligible rows of a leg that scores its whole corpus at once."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from hybrid_rrf.core.chunks import Metadata
from hybrid_rrf.core.legs import Request
from hybrid_rrf.utils.arrays import Array, leaders


def best_rows(
    scores: Array, matched: Array, request: Request, fields_of: Callable[[int], Metadata]
) -> list[int]:
    """Of the rows that share a term with the query, the first `depth` that pass the filter.

    Metadata is read at each call, best row first, because users edit their documents in place.
    """
    rows, where = np.flatnonzero(matched), request.filter
    order = rows[leaders(scores[rows], request.depth if where is None else len(rows))].tolist()
    passing = (row for row in order if where is None or where.matches(fields_of(row)))
    return list(islice(passing, request.depth))
