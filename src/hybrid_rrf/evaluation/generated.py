"""Queries for those who have no labels yet: the corpus's own rare codes."""

import random
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.spelling import codes_in

_RARE, _LENGTHS = 3, range(4, 61)


def identifier_queries(
    index: Iterable[Any], count: int = 50, seed: int = 0
) -> list[dict[str, Any]]:
    """Draw codes that at most three chunks of an index hold, each labelled with those chunks.

    They check exact lookup, and say nothing about how people describe their problems.
    """
    holders: dict[str, list[str | None]] = defaultdict(list)
    spelling = {}
    for chunk in map(to_chunk, index):
        for key, code in {code.casefold(): code for code in codes_in(chunk.text)}.items():
            if len(holders[key]) <= _RARE:
                holders[key].append(chunk.id)
                spelling[key] = code
    rare = sorted(key for key, ids in holders.items() if len(ids) <= _RARE and len(key) in _LENGTHS)
    if not rare:
        raise ValueError(
            "The corpus has no rare codes to draw queries from. Give labelled queries."
        )
    return [
        {"query": spelling[key], "relevant": holders[key], "type": "identifier", "generated": True}
        for key in random.Random(seed).sample(rare, min(count, len(rare)))
    ]
