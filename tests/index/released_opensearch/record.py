"""Record the requests by which a released commit writes an index: record.py URL COMMIT

Run it with that commit's `src` and `tests` folders as PYTHONPATH. It rewrites COMMIT.json.
"""

import json
import sys
from pathlib import Path

from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from opensearchpy import OpenSearch, Transport
from support import new_name, word_vectors

from hybrid_rrf import HybridIndex

CHUNKS = [
    {"id": id_, "text": text, "metadata": metadata}
    for id_, text, metadata in [
        ("a", "The university pump RT-450-B", {"tenant": "acme", "tags": ["draft", "pumps"]}),
        ("b", "A pump for 12,500 litres", {"tenant": "acme", "site": {"hall": 2}}),
        ("c", "Kühler pump", {"tenant": "globex", "at": "2024-01-31T11:00:00+05:00"}),
        ("d", "Fan belt and pump", {"tenant": "globex", "at": "2024-01-31T09:00:00Z"}),
        ("long" * 130, "A spare pump", {"tenant": "initech"}),
    ]
]
LINKS = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="manual")}
NODE = TextNode(id_="node", text="Oil the pump", metadata={"tenant": "acme"}, relationships=LINKS)
name, requests = new_name(), []


class Recording(Transport):
    def perform_request(self, method, url, params=None, body=None, **more):
        answer = super().perform_request(method, url, params=params, body=body, **more)
        if method == "PUT" or url.endswith("_bulk"):
            requests.append([method, url.removeprefix(f"/{name}"), body])
        return answer


if __name__ == "__main__":
    client = OpenSearch(sys.argv[1], transport_class=Recording, timeout=90)
    HybridIndex.from_opensearch(client, name, word_vectors, shards=2).upsert([*CHUNKS, NODE])
    client.indices.delete(index=name)
    Path(__file__).with_name(f"{sys.argv[2]}.json").write_text(
        json.dumps(requests, indent=1) + "\n"
    )
