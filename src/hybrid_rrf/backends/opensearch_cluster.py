"""Requests to one OpenSearch index, none of which can give a partial answer in silence."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from opensearchpy import ConnectionError as Unreachable
from opensearchpy import TransportError, helpers

from hybrid_rrf.errors import BulkError, StoreError
from hybrid_rrf.utils.arrays import pages

Json = dict[str, Any]

_PAGE, _BULK_ITEMS, _BULK_BYTES = 1000, 5000, 10_000_000
_BULK_RETRIES, _FIRST_BACKOFF_SECONDS, _WRITE_SECONDS = 6, 0.25, 120
_CONFLICT, _CONFLICT_RETRIES = 409, 10


class ClusterError(StoreError):
    """The cluster refused a request. `status` is None if it could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    """An index on a cluster. The client holds the credentials, and they never leave it."""

    def __init__(self, client: Any, name: str) -> None:
        self.client, self.name = client, name

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Report only the cluster's reason, since the client's errors describe the client."""
        try:
            yield
        except Unreachable as error:
            raise ClusterError(
                f"OpenSearch did not answer ({type(error).__name__}). Check that the cluster is "
                "up, and the client's address, certificates and timeout."
            ) from None
        except TransportError as error:
            status = error.status_code if isinstance(error.status_code, int) else None
            reason = _reason(error.info, error.error)
            message = f"OpenSearch refused a request on {self.name!r} ({status}): {reason}."
            raise ClusterError(message, status) from None

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of the client, such as "indices.refresh", on this index."""
        with self.reported():
            return attrgetter(method)(self.client)(index=self.name, **arguments)

    def search(self, body: Json, global_idf: bool = False, partial: bool = False) -> Json:
        """The `hits` of a search. A lost shard is an error unless `partial`."""
        kind = "dfs_query_then_fetch" if global_idf else "query_then_fetch"
        answer = self.call(
            "search", body=body, search_type=kind, allow_partial_search_results=partial
        )
        shards = answer["_shards"]
        if not partial and (answer["timed_out"] or shards["successful"] < shards["total"]):
            raise ClusterError(f"Some shards of {self.name!r} did not answer.", 503)
        return dict(answer["hits"])

    def scan(self, query: Json, fields: list[str]) -> Iterator[Json]:
        """Every document that matches, in pages."""
        body = {"query": query, "size": _PAGE, "sort": ["id"], "_source": fields}
        while hits := self.search(body | {"seq_no_primary_term": True})["hits"]:
            yield from hits
            body["search_after"] = hits[-1]["sort"]

    def get(self, document_ids: Iterable[str], fields: list[str]) -> Iterator[Json]:
        """The documents that exist under these ids, as they are now."""
        for page in pages(document_ids, _PAGE):
            for document in self.call("mget", body={"ids": page}, _source_includes=fields)["docs"]:
                if "error" in document:
                    reason = _reason(document, "")
                    raise ClusterError(f"A shard of {self.name!r} did not answer: {reason}.", 503)
                if "_source" in document:
                    yield document

    def bulk(self, actions: Iterable[Json]) -> list[str]:
        """Write, backing off while the cluster rejects work, and make the result searchable.

        Returns the ids of the conditional actions that lost to another write.
        """
        failures, conflicts = {}, []
        with self.reported():
            for _, item in helpers.streaming_bulk(
                self.client,
                actions,
                index=self.name,
                chunk_size=_BULK_ITEMS,
                max_chunk_bytes=_BULK_BYTES,
                max_retries=_BULK_RETRIES,
                initial_backoff=_FIRST_BACKOFF_SECONDS,  # type: ignore[arg-type]
                raise_on_error=False,
                yield_ok=False,
                refresh=True,  # a `_refresh` request would need a permission of its own
                request_timeout=_WRITE_SECONDS,
            ):
                [result] = item.values()
                if result["status"] == _CONFLICT:
                    conflicts.append(result["_id"])
                else:
                    failures[result["_id"]] = _reason(result, "failed")
        if failures:
            raise BulkError(failures)
        return conflicts

    def change(
        self, documents: Iterable[Json], fields: list[str], action: Callable[[Json], Json | None]
    ) -> int:
        """Apply `action(document)` to each document for which it gives one, and count them.

        If another program has written a document since it was read, it is read and judged again.
        """
        changed = 0
        for page in pages(documents, _PAGE):
            for _ in range(_CONFLICT_RETRIES):
                actions = [a | _as_read(d) for d in page if (a := action(d))]
                conflicts = self.bulk(actions)
                changed += len(actions) - len(conflicts)
                if not (page := list(self.get(conflicts, fields))):
                    break
            else:
                raise BulkError({d["_id"]: "another program keeps writing it" for d in page})
        return changed


def _as_read(document: Json) -> Json:
    """Makes an action fail if the document has changed."""
    version = {"if_seq_no": document["_seq_no"], "if_primary_term": document["_primary_term"]}
    return {"_id": document["_id"], **version}


def _reason(answer: Any, otherwise: str) -> str:
    """The server's own words. Amazon's gateway puts them in a `message`."""
    fields = answer if isinstance(answer, dict) else {}
    error = fields.get("error") or fields.get("message") or fields.get("Message") or otherwise
    if isinstance(error, dict):
        cause = (error.get("root_cause") or [error.get("caused_by", error)])[0]
        return f"{cause.get('type')}: {cause.get('reason')}"
    # Only the first line: a refused signature goes on to quote the request's headers.
    return str(error).strip().partition("\n")[0][:500]
