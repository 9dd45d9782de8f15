"""Write an index as a released commit does, with its `src` on the path: make.py COMMIT"""

import sys
import zlib
from pathlib import Path

import numpy as np
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode

from hybrid_rrf import HybridIndex

TEXTS = ["Order the RT-450-B gasket.", "Der Kühler ist undicht.", "It costs 12,500 dollars."]


def hashed(texts):
    return [np.random.default_rng(zlib.crc32(text.encode())).normal(size=4) for text in texts]


def fill(index):
    """Enough chunks for a cache file, and then edits that the cache has not seen."""
    index.upsert({"id": f"t{n}", "text": text} for n, text in enumerate(TEXTS))
    index.upsert(
        {"id": str(n), "text": f"pumps {n}", "metadata": {"tags": [n % 3]} if n < 30 else {}}
        for n in range(1010)
    )
    index.upsert([{"id": "secret", "text": "zanzibar"}])
    source = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="manual")}
    index.upsert([TextNode(id_="node", text="fan belt", relationships=source)])
    index.upsert([{"id": "7", "text": "oil filter"}])
    index.delete(["8", "secret"])


def without_ids():
    """Chunks whose ids are derived: with a source and without, repeated, and with owners."""
    rows = [{}, {}, {"groups": ["all"]}, {"topic": "pumps"}]
    rows += [{"republic": name} for name in "abc"] + [{"publication": "a", "roles": ["b"]}]
    rows += [{"source": "faq.md", "tenant": name, "republic": "a"} for name in "aab"]
    return [{"text": "Refunds take five days.", "metadata": row} for row in rows]


if __name__ == "__main__":
    with HybridIndex(Path(__file__).with_name(sys.argv[1]), hashed, k1=1.5) as written:
        fill(written)
    with HybridIndex(Path(__file__).with_name(f"{sys.argv[1]}-derived"), hashed) as written:
        written.upsert(without_ids())
