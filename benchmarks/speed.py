"""Build time, query time and memory of the peers and of us: speed.py BEIR_FOLDER"""

import argparse
import tempfile
from time import perf_counter

import data
import numpy as np
import systems
from timing import apart, latency, peak_megabytes, shown

FILTERS = {
    "no filter": None,
    "0.1% pass": ("thousandth", "==", "m7"),
    "10% pass": ("tenth", "==", "t7"),
    "90% pass": ("tenth", "!=", "t7"),
}


def load(folder, size, times):
    corpus = data.load(folder, size)
    return data.enlarged(corpus, times) if times > 1 else corpus


def measure(name, *source):
    corpus = load(*source)
    with tempfile.TemporaryDirectory() as folder:
        before, started = peak_megabytes(reset=True), perf_counter()
        searcher = systems.BUILDERS[name](corpus, folder)
        searcher(None)(corpus.queries[0])
        built = perf_counter() - started
        times = []
        for where in FILTERS.values():
            search = searcher(where)
            times.append(search and latency(search, corpus.queries))
        times.append(latency(searcher(None), corpus.texts[:300]))
    return [name, f"{built:.3g}", *map(shown, times), f"{peak_megabytes() - before:,.0f}"]


def recall(index, corpus, where):
    """Our semantic leg's recall@100 against exact search."""
    retriever = index.as_retriever(weights=[0, 1])
    vectors, ids = np.array(corpus.embed(corpus.texts)), np.array(corpus.ids)
    passing = np.array(
        [not where or (m[where[0]] == where[2]) == (where[1] == "==") for m in corpus.metadata]
    )
    shares, count = [], min(100, passing.sum())
    for query in corpus.queries[:200] if count else ():
        cosines = np.where(passing, vectors @ corpus.vector_of[query], -2)
        exact = ids[np.argpartition(cosines, -count)[-count:]]
        found = retriever.search(query, filter=systems.as_dict(where)).legs["semantic"]
        shares.append(len(set(found).intersection(exact)) / count)
    return float(np.mean(shares))


def summary(*source):
    corpus = load(*source)
    index, vectors = systems.our_index(corpus), np.array(corpus.embed(corpus.texts))
    recalls = {name: round(recall(index, corpus, where), 3) for name, where in FILTERS.items()}
    raw = (vectors.nbytes + sum(len(text.encode()) for text in corpus.texts)) / 2**20
    return f"{len(index):,} chunks; vectors and text take {raw:,.0f} MB; our recall@100: {recalls}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--size", type=int, help="use only the first chunks")
    parser.add_argument("--times", type=int, default=1, help="enlarge the corpus this many times")
    parser.add_argument("--only", nargs="+", choices=systems.BUILDERS, default=systems.BUILDERS)
    arguments = parser.parse_args()
    source = arguments.folder, arguments.size, arguments.times
    header = ["system", "build, s", *FILTERS, "paragraph query", "peak MB"]
    data.print_table(header, [apart(measure, name, *source) for name in arguments.only])
    print(apart(summary, *source))
