"""The text index that we make for a table. It needs no new column, so it locks no writer out."""

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from hybrid_rrf.backends.postgres.catalog import Facts
from hybrid_rrf.errors import StoreError

_HAN = r"\u3400-\u9fff"
UNSPACED = rf"{_HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\uac00-\ud7a3"
_PUNCTUATION = r"!-/:-@\[-`{-~\u00a0-\u00bf\u060c\u061f\u2000-\u206f\u3000-\u303f"
_BETWEEN_PARTS = rf"[{_PUNCTUATION}]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)|(?<=\d)(?=[A-Za-z])"
_LONGEST_TEXT = 100_000  # a tsvector holds 1 MB, and an index must never make a write fail
_LOCK = "hashtext('hybrid-rrf text index')"


def unaccented(text: str) -> str:
    """SQL for a text without Latin accents, ligatures or wide letters."""
    bare = _replaced(f"normalize({text}, NFKD)", r"[\u0300-\u036f]", "")
    needs_it = rf"{text} ~ E'[\u00c0-\u024f\u1e00-\u1eff\ufb00-\ufb06\uff01-\uff5e]'"
    return f"CASE WHEN {needs_it} THEN normalize({bare}) ELSE {text} END"


def lexemes_of(text: str, language: str) -> str:
    """SQL for a text's tsvector. Postgres alone keeps fs.readFile whole, and Chinese uncut.

    So the text is also indexed by the parts of its codes, and by overlapping pairs of letters
    where its script has no spaces.
    """
    text = f"left({text}, {_LONGEST_TEXT})"
    parts = _replaced(unaccented(text), _BETWEEN_PARTS, " ")
    shifted = _replaced(text, f"(^|[^{UNSPACED}]+)[{UNSPACED}]?", " ")
    pairs = _replaced(f"{parts} || {shifted}", f"[{UNSPACED}]{{1,2}}", r" \& ")
    singles = _replaced(text, f"[^{_HAN}]*([{_HAN}]?)", r" \1")
    cut = f"CASE WHEN {text} ~ E'[{UNSPACED}]' THEN {pairs} || {singles} ELSE {parts} END"
    return f"to_tsvector('{language}', lower({cut}) || ' ' || {text})"


def create(facts: Facts, language: str, session: Session) -> None:
    """Index the tsvector column that the table has, or else its text."""
    session.close()
    run = session.connection(execution_options={"isolation_level": "AUTOCOMMIT"}).execute
    known = run(sa.text("SELECT cfgname FROM pg_ts_config ORDER BY 1")).scalars().all()
    if language not in known or not re.fullmatch(r"\w+", language):
        raise ValueError(f"Postgres has no language {language!r}. Use one of {', '.join(known)}.")
    text = facts.columns[facts.table.text.name][0]
    key = facts.text_index.lexemes if facts.text_index else lexemes_of(text, language)

    def sql(statement: str) -> Any:
        return run(sa.text(statement.replace(":", r"\:")))

    # To wait for the lock inside one statement would deadlock with the build that holds it.
    while not sql(f"SELECT pg_try_advisory_lock({_LOCK})").scalar():
        sql("SELECT pg_sleep(0.1)")
    try:
        for oid, table, is_partitioned in facts.tables:  # the partitions come first
            name, how = f"hybrid_rrf_words_{oid}", "" if is_partitioned else "CONCURRENTLY"
            for [broken] in sql(
                "SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid"
                f" WHERE relname = '{name}' AND NOT indisvalid"
            ).all():
                sql(f"DROP INDEX {how} {broken}")  # a build that was interrupted left it
            sql(f"CREATE INDEX {how} IF NOT EXISTS {name} ON {table} USING gin (({key}))")
            sql(f"ANALYZE {table}")
    except sa.exc.DBAPIError as error:
        advice = "It takes the table's owner, and no statement_timeout"
        raise StoreError(f"The index was not made: {error.orig}. {advice}.") from error
    finally:
        sql(f"SELECT pg_advisory_unlock({_LOCK})")


def _replaced(text: str, pattern: str, new: str) -> str:
    escaped = [part.replace("\\", "\\\\") for part in (pattern, new)]
    return "regexp_replace({}, E'{}', E'{}', 'g')".format(text, *escaped)
