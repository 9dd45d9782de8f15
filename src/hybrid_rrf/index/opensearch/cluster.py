"""Requests to one cluster index, none of which can give a partial answer in silence."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opensearchpy import ConnectionError as Unreachable
from opensearchpy import TransportError, helpers

from hybrid_rrf.core.arrays import pages
from hybrid_rrf.core.errors import BulkError, StoreError
from hybrid_rrf.index.opensearch.schema import Json, document_id

_PAGE = 1000
_BULK_RETRIES, _FIRST_BACKOFF_SECONDS, _WRITE_SECONDS = 6, 0.25, 120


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
            reason = "access denied" if status in (401, 403) else _reason(error.info, error.error)
            message = f"OpenSearch refused a request on {self.name!r} ({status}): {reason}."
            raise ClusterError(message, status) from None

    def search(self, body: Json, global_idf: bool = False, partial: bool = False) -> Json:
        """The `hits` of a search. A lost shard is an error unless `partial`."""
        with self.reported():
            answer = self.client.search(
                index=self.name,
                body=body,
                search_type="dfs_query_then_fetch" if global_idf else "query_then_fetch",
                allow_partial_search_results=partial,
            )
        shards = answer["_shards"]
        if not partial and (answer["timed_out"] or shards["successful"] < shards["total"]):
            raise ClusterError(f"Some shards of {self.name!r} did not answer.", 503)
        hits: Json = answer["hits"]
        return hits

    def sources(self, query: Json, fields: list[str]) -> Iterator[Json]:
        """Every document that matches, in pages."""
        body = {"query": query, "size": _PAGE, "sort": ["id"], "_source": fields}
        while hits := self.search(body)["hits"]:
            yield from (hit["_source"] for hit in hits)
            body["search_after"] = hits[-1]["sort"]

    def get(self, ids: Sequence[str], fields: list[str]) -> Iterator[Json | None]:
        """The document under each id, or None."""
        for page in pages(map(document_id, ids), _PAGE):
            with self.reported():
                answer = self.client.mget(
                    index=self.name, body={"ids": page}, _source_includes=fields
                )
            for document in answer["docs"]:
                if "error" in document:
                    raise ClusterError(
                        f"A shard of {self.name!r} did not answer: {_reason(document, '')}.", 503
                    )
                yield document.get("_source")

    def bulk(self, actions: Iterable[Json]) -> None:
        """Write, backing off while the cluster rejects work, and make the result searchable."""
        failures = {}
        with self.reported():
            for _, item in helpers.streaming_bulk(
                self.client,
                actions,
                index=self.name,
                max_chunk_bytes=10_000_000,
                max_retries=_BULK_RETRIES,
                initial_backoff=_FIRST_BACKOFF_SECONDS,  # type: ignore[arg-type]
                raise_on_error=False,
                yield_ok=False,
                request_timeout=_WRITE_SECONDS,
            ):
                [result] = item.values()
                if result.get("result") != "not_found":
                    failures[result["_id"]] = _reason(result, "failed")
            refreshed = self.client.indices.refresh(index=self.name, request_timeout=_WRITE_SECONDS)
        if failures:
            raise BulkError(failures)
        if refreshed["_shards"]["failed"]:
            raise ClusterError(f"The write to {self.name!r} is stored, but not yet searchable.")


def _reason(answer: Any, otherwise: str) -> str:
    error = answer.get("error") if isinstance(answer, dict) else None
    if not isinstance(error, dict):
        return str(otherwise)[:200]
    cause = (error.get("root_cause") or [error.get("caused_by", error)])[0]
    return f"{cause.get('type')}: {cause.get('reason')}"
