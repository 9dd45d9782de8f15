import pickle

import pytest
from support import P, ids, new_collection, word_vectors

from hybrid_rrf import HybridIndex


@pytest.mark.parametrize("remote", [False, True])
def test_a_result_is_a_plain_value(remote):
    index = (
        HybridIndex.from_chroma(new_collection(), word_vectors)
        if remote
        else HybridIndex(None, word_vectors)
    )
    index.upsert(P)
    result = index.search("pump seal", k=1, filter={"team": {"$ne": "green"}})
    index.delete(["b"])
    for value in (pickle.loads(pickle.dumps(result)), result):
        assert (ids(value), value.legs["lexical"]) == (["a"], ["a", "b"])
        assert [(hit.rank, hit.id) for hit in value.pool] == [(1, "a"), (2, "b"), (3, "c")]


def test_a_query_with_half_a_surrogate_pair_is_searched():
    index = HybridIndex()
    index.upsert(P)
    assert index.search("seal \ud83d")[0].id == "a"
