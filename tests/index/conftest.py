from functools import partial

import pytest
from support import new_collection

from hybrid_rrf import HybridIndex


@pytest.fixture(params=["memory", "local", "chroma", "chroma_server", "opensearch"])
def store_kind(request):
    return request.param


@pytest.fixture
def open_index(store_kind, request, tmp_path):
    """Opens one and the same store each time that it is called, unless it is in memory."""
    if store_kind == "opensearch":
        client, name = map(request.getfixturevalue, ("opensearch", "cluster_name"))
        return partial(HybridIndex.from_opensearch, client, name, shards=4)
    if store_kind.startswith("chroma"):
        client = request.getfixturevalue(store_kind) if store_kind != "chroma" else None
        return partial(HybridIndex.from_chroma, new_collection(client))
    return partial(HybridIndex, tmp_path if store_kind == "local" else None)
