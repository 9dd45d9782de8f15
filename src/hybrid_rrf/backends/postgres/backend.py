"""Search and read a table."""

import json
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from hybrid_rrf.backends.metrics import COSINE, EUCLIDEAN, INNER_PRODUCT
from hybrid_rrf.backends.postgres import table as layouts
from hybrid_rrf.backends.postgres import text_index
from hybrid_rrf.backends.postgres.catalog import Facts
from hybrid_rrf.backends.postgres.rows import Rows, is_among, is_word
from hybrid_rrf.backends.postgres.stamps import Stamps
from hybrid_rrf.backends.postgres.table import Table, as_text, untyped
from hybrid_rrf.backends.protocol import AtHand, Backend, TextSearch, Watched
from hybrid_rrf.backends.pushdown import Dialect
from hybrid_rrf.core.chunks import Chunk, from_flat
from hybrid_rrf.core.legs import Ranking
from hybrid_rrf.errors import StoreError
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter
from hybrid_rrf.utils.arrays import Array
from hybrid_rrf.utils.introspection import is_a, recent

_PAGE, _MOST_EF_SEARCH, _FACTS_SECONDS, _KEPT_FILTERS = 2000, 1000, 10, 128
# For each of pgvector's operators: its metric, and the score for one of its distances.
_METRICS: dict[str, Any] = {
    "<=>": (COSINE, lambda distance: 1 - distance),
    "<->": (EUCLIDEAN, lambda distance: 1 - distance**2 / 2),
    "<#>": (INNER_PRODUCT, lambda distance: -distance),
}
_SERVERS_EF_SEARCH = "CAST(nullif(current_setting('hnsw.ef_search', true), '') AS integer)"


class Postgres(Backend, TextSearch, Watched):
    """LangChain's two stores, and all that LlamaIndex's shares with them."""

    dialect = Dialect(restricting={"filter"})
    holds_nodes = False

    def __init__(self, table: Table, embedding: Any = None, matches_in_lists: bool = False) -> None:
        self.table, self.embedding = table, embedding
        self.dialect = replace(self.dialect, matches_in_lists=matches_in_lists)
        self.metric, self._score = _METRICS[table.operator]
        # These are shared with the views that `restricted` and `within` make.
        self._facts_in = lru_cache(1)(lambda period: table.transact(partial(Facts.read, table)))
        self._rows_for = lru_cache(_KEPT_FILTERS)(Rows)
        self._stamps_within = cache(lambda scope: Stamps(table, self._rows(scope).query))

    def nearest(self, vector: Array, count: int, where: Filter | None) -> Ranking:
        if not (facts := self._facts()):
            return self.ranking([], [])
        eligible, rows = self._rows(where), []
        values = {"vector": str(vector.tolist()), "count": count}
        if facts.vector_index:
            rows = self.table.run(self._settings(count, facts), eligible.by_index, **values)
            # The index's distance gives the store's order, and score, if the vectors have length 1.
            score = _METRICS[facts.vector_index[1]][1]
            gaps = (abs(score(row.distance) - self._score(row[-1])) for row in rows)
            rows = [] if score is not self._score and max(gaps, default=0) > 0.01 else rows
        if len(rows) < count:  # the index may have given up
            rows = self.table.run(eligible.by_distance, **values)
        scores = np.nan_to_num(self._score(np.array([row[-1] for row in rows]))).tolist()
        return self._ranking(rows, scores, self.metric.name, eligible)

    def has_text_index(self) -> bool:
        facts = self._facts()
        return bool(facts.text_index if facts else self.table.words)

    def matching(self, query: str, count: int, where: Filter | None) -> Ranking:
        if not self._facts():
            return Ranking.of([], [], score_kind="bm25")
        eligible = self._rows(where)
        ranking = self._ranking(*eligible.words.best(query, count), "bm25", eligible)
        return replace(ranking.first(count), notes=eligible.words.notes(query))

    def create_text_index(self, language: str | None) -> None:
        if not (facts := self._facts()):
            raise StoreError("The store has no table yet. Add a chunk to it, and then try again.")
        if (index := facts.text_index) and language and not index.language.endswith(language):
            raise StoreError(
                f"The table's words are in {index.language}. Drop their index or column."
            )
        if not (index and index.is_indexed):
            self.table.transact(partial(text_index.create, facts, language or "english"))
            self._facts_in.cache_clear()

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        if ids and (facts := self._facts()):
            among = is_among(self.table.id, ids, facts.columns[self.table.id.name][1])
            yield from self._read(None, vectors, among)

    def scan(self, where: Filter | None = None, vectors: bool = False) -> Iterator[Chunk]:
        return self._read(where, vectors) if self._facts() else iter(())

    def written_filter(self) -> Filter | None:
        source = self.arguments.get("filter") or {}
        others = {self.table.id.name, self.table.text.name}  # PGVectorStore filters on these too
        on_metadata = all(key.isidentifier() and key not in others for key in source)
        return parse_filter(source) if on_metadata and all(map(is_word, source.values())) else None

    def check_copy(self) -> None:
        facts = self._facts()
        if facts and facts.guarded and self.table.run(sa.select(facts.hides_rows))[0][0]:
            raise StoreError(
                "This table has row-level security, so each request sees other rows, and one copy "
                "in memory cannot serve them all. Run hybrid_rrf.create_text_index(store) once, as "
                'the table\'s owner, and leave lexical="auto": words are then searched in Postgres.'
            )

    def version(self) -> Hashable:
        stamps = self._stamps()
        return stamps and stamps.update().version

    def stamps(self) -> Mapping[str, Hashable] | None:
        stamps = self._stamps()
        return stamps.update().by_id if stamps else None

    def _stamps(self) -> Stamps | None:
        facts = self._facts()
        can_tell = facts and facts.has_stamps and not facts.is_view
        return self._stamps_within(self.scope) if can_tell else None

    def _facts(self) -> Any:
        if not (facts := self._facts_in(time.monotonic() // _FACTS_SECONDS)):
            self._facts_in.cache_clear()
        return facts

    def _read(self, where: Filter | None, vectors: bool, *conditions: Any) -> Iterator[Chunk]:
        vector = sa.cast(self.table.vector if vectors else None, ARRAY(sa.REAL)).label("vector")
        query = self._rows(where).query.add_columns(vector)
        query = rest = query.where(*conditions).order_by(self.table.key)
        size = _PAGE if conditions else _PAGE // 20 + 1  # a caller may want only a few
        while True:
            page = self.table.run(as_text(rest.limit(size), "vector"))
            yield from (self._chunk(row, row.vector) for row in page)
            if len(page) < size:
                return
            rest, size = query.where(self.table.key > untyped(page[-1].key)), _PAGE

    def _rows(self, where: Filter | None) -> Rows:
        if restrictions := self._restrictions():
            return Rows(self._facts(), where, self.holds_nodes, *restrictions)
        return self._rows_for(self._facts(), where, self.holds_nodes)

    def _ranking(self, rows: Any, scores: list[float], kind: str, eligible: Rows) -> Ranking:
        """Of rows with one id, the last that was written stands for all."""
        ids = [id_ for _, id_, *_ in rows]
        newest = {row[1]: row for row in sorted(rows)}  # by key, which is the first column
        source = AtHand(lambda wanted: [self._chunk(newest[id_]) for id_ in wanted])
        return Ranking.by_score(ids, scores, kind, source=source, filtered=eligible.is_exact)

    def _chunk(self, row: Any, vector: Any = None) -> Chunk:
        _, id_, text, document, columns, *_ = row
        own = zip(self.table.columns, json.loads(columns).values(), strict=True)
        metadata = json.loads(document or "null") or {}
        metadata |= {name: value for name, value in own if value is not None}
        chunk = (from_flat if self.holds_nodes else Chunk)(id_, text or "", metadata)
        chunk.vector = None if vector is None else np.array(vector, np.float32)
        return chunk

    def _settings(self, count: int, facts: Facts) -> Any:
        """A statement whose settings last only for its transaction."""
        given = {n.replace("_", ".", 1): self.arguments.get(n) for n in self.dialect.harmless}
        settings = {k: v for k, v in (*self.table.settings.items(), *given.items()) if v}
        if facts.goes_on:
            settings["hnsw.iterative_scan"] = settings["ivfflat.iterative_scan"] = "relaxed_order"
        least = min(max(int(settings.pop("hnsw.ef_search", 40)), count), _MOST_EF_SEARCH)
        return _setting(least, *((name, str(value)) for name, value in settings.items()))

    def _restrictions(self) -> list[Any]:
        source = self.arguments.get("filter")
        return [self.table.write_filter(source)] if source else []


class LlamaIndexPostgres(Postgres):
    """The store ignores a retriever's `node_ids` and `doc_ids`. We fail closed, and obey them."""

    dialect = Dialect({"node_ids", "doc_ids"}, harmless={"hnsw_ef_search", "ivfflat_probes"})
    holds_nodes = True

    def get(self, ids: Sequence[str], vectors: bool = False) -> Iterator[Chunk]:
        """The table has no index on the ids, so we remember the primary key of each."""
        facts, stamps = self._facts(), self._stamps()
        if not (ids and facts and stamps) or facts.guarded or facts.has_index_on("node_id"):
            return super().get(ids, vectors)

        def by_key() -> list[Chunk]:
            keys = [str(stamps.by_id[id_][0]) for id_ in ids if id_ in stamps.by_id]
            listed = is_among(self.table.key, keys, "bigint") | (self.table.key > stamps.last_key)
            return list(self._read(None, vectors, listed, is_among(self.table.id, ids)))

        version = stamps.version or stamps.update().version
        found = by_key()
        if len({chunk.id for chunk in found}) < len(set(ids)):  # a row may have been committed late
            recent(stamps, "update", lambda: stamps.update().version)
        return iter(found if stamps.version == version else by_key())

    def _restrictions(self) -> list[Any]:
        places = {"node_ids": self.table.id, "doc_ids": self.table.document.op("->>")("ref_doc_id")}
        return [is_among(at, ids) for n, at in places.items() if (ids := self.arguments.get(n))]


@lru_cache
def _setting(ef_search: int, *others: tuple[str, str]) -> Any:
    widest = sa.func.greatest(sa.literal_column(_SERVERS_EF_SEARCH), ef_search).cast(sa.Text)
    settings = [*others, ("hnsw.ef_search", widest), ("plan_cache_mode", "force_custom_plan")]
    return sa.select(*(sa.func.set_config(name, value, True) for name, value in settings))


def attach(store: Any, index: Any) -> Backend | None:
    """None for a store that embeds in the database or rewrites its queries."""
    if is_a(store, "langchain_postgres.vectorstores", "PGVector"):
        return Postgres(layouts.of_pgvector(store), store.embeddings, matches_in_lists=True)
    if is_a(store, "langchain_postgres.v2.vectorstores", "PGVectorStore"):
        inner = store._PGVectorStore__vs
        backend = Postgres(layouts.of_pgvector_store(inner, store._engine), store.embeddings)
        backend.mode = "hybrid" if inner.hybrid_search_config else "dense"
        return None if hasattr(store.embeddings, "embed_query_inline_template") else backend
    return None if store._customize_query_fn else LlamaIndexPostgres(layouts.of_llama_index(store))
