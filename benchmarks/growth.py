"""Inputs that invite quadratic time, at one size and at ten times that: growth.py"""

import tempfile
from functools import partial
from pathlib import Path

import data
from langchain_core.documents import Document
from timing import seconds

from hybrid_rrf import HybridIndex, merge_adjacent
from hybrid_rrf.files.folder import sync


def stacked_marks(count):
    index = HybridIndex()
    index.upsert(["Replace seal K-7 if it drips."])
    return partial(index.search, ("a" + "\u0316\u0301" * count)[:count])


def one_line(length):
    def index_file():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "line.txt").write_text("some words " * (length // 11))
            sync(HybridIndex(None, None), Path(folder), print)

    return index_file


def adjacent_chunks(count):
    places = ({"source": "book", "start_index": 800 * n} for n in range(count))
    run = [Document("word " * 200, id=str(n), metadata=at) for n, at in enumerate(places)]
    return partial(merge_adjacent, run)


INPUTS = {
    "a query of {:,} stacked combining marks, with the model": (stacked_marks, 100_000),
    "a file of {:,} characters on one line, with no full stop": (one_line, 2_000_000),
    "`merge_adjacent` on a run of {:,} chunks": (adjacent_chunks, 10_000),
}

if __name__ == "__main__":
    rows = []
    for name, (prepare, size) in INPUTS.items():
        works = prepare(size), prepare(size // 10)
        times = [min(seconds(work) for _ in range(3)) * 1000 for work in works]
        rows.append([name.format(size), *(f"{time:,.0f}" for time in times)])
    data.print_table(["input", "ms", "ms for a tenth of it"], rows)
