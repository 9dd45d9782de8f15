"""BM25 inside stock Postgres, whose own ranking knows nothing of how rare a word is.

A text index says which rows hold a word, and reading a row is what costs. So we learn how many
rows hold each word, ask for the rows with the rarest sets of words first, and score only those.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import chain, combinations, compress
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from hybrid_rrf.backends.postgres.catalog import Facts, TextIndex
from hybrid_rrf.backends.postgres.table import as_text
from hybrid_rrf.backends.postgres.text_index import UNSPACED, lexemes_of, unaccented
from hybrid_rrf.backends.pushdown import is_sendable
from hybrid_rrf.core import spelling
from hybrid_rrf.lexical.analysis import Analyzer, languages, words_of
from hybrid_rrf.lexical.bm25 import idf
from hybrid_rrf.utils.introspection import memo, recent

_K1, _B = 1.2, 0.75
_SAMPLE, _COMMON, _MOST_COUNTED = 2000, 5, 100  # rows
_ROWS_A_HIT, _MOST_ROWS, _FIRST_HITS = 8, 10_000, 10
_LONGEST_QUERY, _MOST_TERMS, _MOST_COMBINED = 2000, 64, 6
_UNCUT = (
    "this table's text column is by Postgres's own analyser, which cannot cut the query's script "
    'into words. Pass lexical="memory", or drop the column and run create_text_index.'
)
# The settings keep the planner to the text index, and the index's answer exact, so that no tsvector
# is made anew. A tsvector's text quotes a lexeme as a tsquery needs it: no word is an operator.
_ANALYSIS = f"""
    set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
    set_config('plan_cache_mode', 'force_custom_plan', true),
    set_config('max_parallel_workers_per_gather', '0', true), set_config('work_mem', '64MB', true),
    (SELECT json_agg(json_build_array(
        lexeme, array_to_tsvector(ARRAY[lexeme]), cardinality(positions), {unaccented("lexeme")}
    )) FROM CAST(:query AS text) AS query, unnest({{}}))
"""
# How often a row holds each of `:lexemes`. Without a stored tsvector that would be slow to find
# out, so we count the words that start like one, and give a little for one inside another word.
_IN_TSVECTOR = """
    SELECT lexeme, cardinality(positions) AS times
    FROM unnest(ts_filter(setweight(words, 'A', CAST(:lexemes AS text[])), '{a}'))
"""
_IN_TEXT = f"""
    SELECT lexeme, greatest(
        (bit_length(low) - bit_length(replace(low, ' ' || stem, ''))) / (bit_length(stem) + 8),
        CASE WHEN right(split_part(low, stem, 1), 1) ~ '[a-z]' THEN 0.1 ELSE 1 END) AS times
    FROM (SELECT ' ' || CASE WHEN octet_length(text) = length(text) THEN lower(text COLLATE "C")
            ELSE lower({unaccented("text")}) END AS low OFFSET 0) AS folded,
        unnest(CAST(:lexemes AS text[]), CAST(:stems AS text[])) AS asked (lexeme, stem)
    WHERE octet_length(split_part(low, stem, 1)) < octet_length(low)
"""
_SCORE = f"""
    (SELECT sum((CAST(:weights AS float8[]))[array_position(CAST(:lexemes AS text[]), lexeme)]
        * times / (times + {_K1} * (1 - {_B}) + CAST(:a_byte AS float8) * octet_length(text)))
    FROM ({{}}) AS held)
"""
# This keeps the rows that hold a code among the best, however many others hold its parts.
_BONUS = """
    (SELECT coalesce(sum(bonus), 0) FROM unnest(CAST(:codes AS text[]), CAST(:bonuses AS float8[]))
        AS asked (code, bonus) WHERE strpos(lower(text), code) > 0)
"""


class Statistics(NamedTuple):
    """What BM25 needs to know about a store, as a sample shows it."""

    total: float  # rows
    size: float  # a text's mean length in bytes
    holding: Mapping[str, float]  # the number of rows with each lexeme


class Words:
    """Searches the text of the rows of a query from `Table.select`.

    `is_narrowed` says that another index serves that query, so that it may have few rows.
    """

    def __init__(self, facts: Facts, eligible: Any, is_narrowed: bool) -> None:
        self._facts, self._table = facts, facts.table
        language = self._table.language or "english"
        self._index = index = facts.text_index or TextIndex("NULL", language, False, False)
        stemmer = index.language.rpartition(".")[2]
        self._analyzer = Analyzer(stemmer if stemmer in languages() else "none")
        self._words: Any = sa.literal_column(f"({index.lexemes})")
        self._is_stored = stored = index.is_stored
        self._held = _IN_TSVECTOR if stored else _IN_TEXT
        self._rows = eligible.add_columns(self._words.label("words")) if stored else eligible
        self._scoring = cache(self._write_scoring)

        lexemes = lexemes_of("query", index.language).replace(":", r"\:")
        is_few = _count(eligible, _SAMPLE) < _SAMPLE if is_narrowed else sa.false()
        self._analysis = sa.select(sa.text(_ANALYSIS.format(lexemes)), facts.hides_rows, is_few)
        holds = self._words.bool_op("@@")(sa.literal_column("CAST(term AS tsquery)"))
        rows = sa.select(self._table.key).where(holds, *map(_unindexed, self._table.scope))
        terms = sa.text("unnest(CAST(:terms AS text[])) AS term")
        self._counts = sa.select(_count(rows, _MOST_COUNTED)).select_from(terms)

    def notes(self, query: str) -> list[str]:
        """What the user should know about the answer to a query."""
        return [_UNCUT] if self._is_stored and re.search(f"[{UNSPACED}]{{3}}", query) else []

    def best(self, query: str, count: int) -> tuple[list[Any], list[float]]:
        """The best rows, and their scores."""
        exact = self._analyzer.query(query).exact
        codes = {one.text: one.importance for one in exact if is_sendable(one.text)}
        # A lookup also asks for K7 as K-7, and the reverse, since Postgres keeps those apart.
        joined = " ".join(re.sub(r"(?<=\w)[- ](?=\d)", "", c) for c in codes if codes[c] == 1)
        others = {*joined.split(), *re.sub(r"(?<=[a-z])(?=\d)", "-", joined).split()} - {*codes}
        asked = " ".join([query[:_LONGEST_QUERY], *sorted(others)]).replace("\0", " ")
        wanted = count if self._is_stored else 3 * count // 2
        rows, statistics = self._table.transact(partial(self._search, asked, codes, wanted))
        scores = [row.score for row in rows]
        if rows and not self._is_stored:
            scores = self._scores(rows, query, statistics)
        return list(compress(rows, scores)), list(filter(None, scores))

    def _search(self, query: str, codes: dict[str, float], count: int, session: Session) -> Any:
        *_, listed, hides_rows, is_few = session.execute(self._analysis, {"query": query}).one()
        plain = spelling.unaccented(spelling.normalized(query).replace("ß", " "))
        quoted = {lexeme: sql for lexeme, sql, *_ in listed or ()}
        repeats = {lexeme: times / 2 for lexeme, _, times, _ in listed or ()}
        stems = {lexeme: _start_of(bare, plain) for lexeme, *_, bare in listed or ()}
        # Postgres uses no text index under row-level security, and what one request may see must
        # not shape another's scores. So there, one pass samples and one scores.
        scans = hides_rows or not self._index.is_indexed
        statistics = self._sampled(session, stems) if scans else self._counted(session, quoted)
        total, size, holding = statistics
        weights = {one: repeats[one] * idf(n, total) for one, n in sorted(holding.items())}
        lexemes = sorted(weights, key=weights.__getitem__, reverse=True)[:_MOST_TERMS]
        shares = {quoted[lexeme]: holding[lexeme] / total for lexeme in lexemes}
        values = {
            "lexemes": lexemes,
            "stems": [stems[lexeme] for lexeme in lexemes],
            "weights": [weights[lexeme] for lexeme in lexemes],
            "a_byte": _K1 * _B / size,
            "codes": list(codes),
            "bonuses": [share * sum(weights.values()) for share in codes.values()],
            "count": count,
        }

        def best_of(tsquery: str, most: int | None, by_index: bool) -> dict[Any, Any]:
            scoring = self._scoring(by_index, bool(codes))
            rows = session.execute(scoring, values | {"tsquery": tsquery, "most": most}).all()
            return {row.key: row for row in rows if row.score or by_index}

        found, tier, budget = dict[Any, Any](), "", _ROWS_A_HIT * count / total
        any_word = _rarest(shares, math.inf)
        if shares and (scans or is_few):
            found, tier = best_of(any_word, None, not (scans or self._is_stored)), any_word
        while len(found) < count and tier != any_word:
            before, tier = tier, _rarest(shares, budget)
            if tier != before:
                # Once there are good hits, rows with only common words are not worth a long wait.
                most = 2 * _ROWS_A_HIT * count
                found |= best_of(tier, max(most, _MOST_ROWS * (len(found) < _FIRST_HITS)), True)
            budget *= 4
        return list(found.values()), statistics

    def _write_scoring(self, by_index: bool, has_codes: bool) -> Any:
        holds = self._words.bool_op("@@")(sa.text("CAST(:tsquery AS tsquery)"))
        rows = self._rows.where(holds if by_index else _unindexed(holds))
        rows = rows if by_index or self._is_stored else self._rows
        bonus = _BONUS if has_codes else "0"
        score = sa.text(f"*, {_SCORE.format(self._held)} + {bonus} AS merit")
        best = sa.select(score).select_from(rows.limit(sa.bindparam("most")).subquery())
        best = best.order_by(sa.text("merit DESC NULLS LAST, key")).limit(sa.bindparam("count"))
        return as_text(best).add_columns(sa.text(f"merit - {bonus} AS score"))

    def _counted(
        self, session: Session, quoted: dict[str, str], is_new: bool = False
    ) -> Statistics:
        """A sample that is kept for a while, with the rare lexemes counted now."""
        sample = recent(self._table, "statistics", partial(self._sample, session), patience=1000)
        a_row = max(1, sample.total / _SAMPLE)  # how many rows each of the sample stands for
        holding = {lexeme: sample.holding.get(lexeme, 0) for lexeme in quoted}
        if rare := [lexeme for lexeme, n in holding.items() if n < _COMMON * a_row]:
            counts = session.scalars(self._counts, {"terms": [quoted[t] for t in rare]}).all()
            for lexeme, n in zip(rare, counts, strict=True):
                if n > 10 * (holding[lexeme] + a_row) and not is_new:  # the table has grown
                    memo(self._table).clear()
                    return self._counted(session, quoted, is_new=True)
                holding[lexeme] = n if n < _MOST_COUNTED else max(n, holding[lexeme] + a_row)
        holding = {lexeme: n for lexeme, n in holding.items() if n}
        return Statistics(max([sample.total, *holding.values()]), sample.size, holding)

    def _sample(self, session: Session) -> Statistics:
        def some(percent: float, *columns: Any) -> Any:
            rows, query = self._table.id.table, sa.select(*columns).where(*self._table.scope)
            if self._facts.is_view or percent >= 100:  # a view has no pages to choose from
                return query.select_from(rows).where(sa.func.random() < percent / 100)
            return query.select_from(rows.tablesample(percent, seed=sa.literal(0)))

        for percent in (0.01, 0.1, 1, 10, 100):
            seen = session.scalar(some(percent, sa.func.count()))
            if seen > _SAMPLE / 20:
                break
        percent = min(100, percent * _SAMPLE / max(seen, 1))
        size = sa.func.octet_length(sa.column(self._table.text.name))
        rows = session.execute(some(percent, size, sa.func.tsvector_to_array(self._words))).all()
        return _statistics(rows, 100 / percent)

    def _sampled(self, session: Session, stems: dict[str, str]) -> Statistics:
        """The first rows that this request may see."""
        held = f"octet_length(text), ARRAY(SELECT lexeme FROM ({self._held}) h WHERE times >= 1)"
        query = sa.select(sa.text(held)).select_from(self._rows.limit(_SAMPLE).subquery())
        values = {"lexemes": list(stems), "stems": list(stems.values())}
        sample = _statistics(session.execute(query, values).all(), 1)
        return sample._replace(holding={one: sample.holding.get(one, 1) for one in stems})

    def _scores(self, rows: Sequence[Any], query: str, statistics: Statistics) -> list[float]:
        """BM25 by our own analysis, for rows that Postgres could only score roughly."""
        analyzer, (total, size, holding) = self._analyzer, statistics
        asked, texts = Counter(analyzer.query(query).terms), [words_of(row.text) for row in rows]
        words = {w: [*filter(asked.get, analyzer.terms_of(w))] for w in set().union(*texts)}
        counts = [Counter(chain.from_iterable(map(words.__getitem__, text))) for text in texts]
        # A term that is no lexeme, such as a whole code, is in few rows but these.
        holding = {**Counter(term for held in counts for term in held), **holding}
        weights = {t: asked[t] * idf(n, max(total, n)) for t, n in holding.items() if t in asked}
        norms = (_K1 * (1 - _B + _B * len(row.text.encode()) / size) for row in rows)
        return [
            sum(weights[term] * n / (n + norm) for term, n in held.items())
            for held, norm in zip(counts, norms, strict=True)
        ]


def _start_of(stem: str, query: str) -> str:
    """As much of a stem as its words share: journaux gives journal, and study gives studi."""
    start = next((stem[:end] for end in range(len(stem), 0, -1) if stem[:end] in query), stem)
    return re.sub(r"(?<=...)[ei]$", "", start) or " "


def _count(rows: Any, most: int) -> Any:
    some = rows.with_only_columns(1, maintain_column_froms=True).limit(most).subquery()
    return sa.select(sa.func.count()).select_from(some).scalar_subquery()


def _unindexed(test: Any) -> Any:
    """A test that no index can serve, so that the planner takes the index for the other."""
    return sa.Grouping(test).is_(True)


def _statistics(rows: Sequence[Any], scale: float) -> Statistics:
    counts = Counter(lexeme for _, lexemes in rows for lexeme in lexemes or ())
    holding = {lexeme: scale * n for lexeme, n in counts.items()}
    size = sum(size or 0 for size, _ in rows) / max(len(rows), 1)
    return Statistics(scale * max(len(rows), 1), size or 1, holding)


def _rarest(shares: Mapping[str, float], budget: float) -> str:
    """A tsquery for the rarest sets of words that are expected in no more than a share of rows."""
    rest, clauses = sorted(shares, key=shares.__getitem__), []
    alone = budget if sum(shares.values()) <= budget else budget / 2
    while rest and shares[rest[0]] <= alone + 1e-9:
        alone, budget = alone - shares[rest[0]], budget - shares[rest[0]]
        clauses.append(rest.pop(0))
    rest, taken = rest[:_MOST_COMBINED], list[set[str]]()
    sets = [set(words) for size in range(len(rest)) for words in combinations(rest, size + 1)]
    for words in sorted(sets, key=lambda words: math.prod(map(shares.__getitem__, words))):
        budget -= math.prod(shares[word] if word in words else 1 - shares[word] for word in rest)
        if budget < 0:
            break
        taken = [other for other in taken if not words < other] + [words]
    return " | ".join(clauses + [" & ".join(sorted(words)) for words in taken])
