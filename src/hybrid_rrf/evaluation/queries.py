"""Labelled queries: read and checked, or drawn from a corpus's own rare codes."""

import json
import os
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import regex

from hybrid_rrf.core.chunks import to_chunk
from hybrid_rrf.core.pipeline import checked_query
from hybrid_rrf.core.spelling import codes_in, only_names
from hybrid_rrf.files.formats import FileError, read_file
from hybrid_rrf.files.tables import DELIMITED, TABLES, column_name, read_rows, take
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import Filter

ALL = "all"
_IDS, _TEXTS = ("id", "_id", "query_id", "qid"), ("query", "question", "text")
_CHUNKS, _RELEVANT = ("corpus_id", "doc_id"), ("relevant", "relevant_ids", "relevant_id")
_LABELS = (*_RELEVANT, *_CHUNKS, "source", "file", "file_name")
_PASSAGES = ("passages", "passage", "reference_contexts")
_TYPES, _GRADES = ("type", "query_type"), ("grade", "score", "relevance")
_GRADE, _MAX_GRADE = re.compile(r"([+-]?\d+)([.,]0{1,2})?"), 1000

Queries = str | os.PathLike[str] | Iterable[Any]
_RARE, _LENGTHS = 3, range(4, 61)
_NOT_LETTER_OR_DIGIT = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_SHORTEST_PART = 30  # a shorter chunk, such as a heading, is too little of a long passage


@dataclass
class LabelledQuery:
    """A query, and the grade of each label that answers it.

    A label is a chunk's id, a source, or a passage. `passages` has the text of those that have one.
    """

    id: str
    text: str
    relevant: dict[str, int]
    type: str
    inferred: bool = False
    generated: bool = False
    filter: Filter | None = None
    passages: dict[str, str] = field(default_factory=dict)


def load_queries(source: Queries) -> list[LabelledQuery]:
    """Read and check a query set. In a CSV file, the rows of one query add up their labels."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is None:
        rows: Iterable[tuple[int, Any]] = enumerate(_records(source), 1)
    elif path.is_dir():
        path, rows = path / "queries.jsonl", _beir_rows(path)
    else:
        rows = _rows(path)
    tabular = path is not None and path.suffix.lower() in DELIMITED

    queries: dict[Any, LabelledQuery] = {}
    lines = {}
    for line, row in rows:
        try:
            query = _read(row, tabular)
            key = query.id or (_asked(query) if tabular else line)
            first = queries.setdefault(key, query)
            if first is not query and not (tabular and _asked(first) == _asked(query)):
                raise ValueError(f"an earlier query has the id {query.id!r}.")
            first.relevant |= query.relevant
            first.passages |= query.passages
            lines[key] = line
        except (ValueError, TypeError) as error:
            raise _located(path, line, error) from None
    given = {query.id for query in queries.values()}
    for number, (key, query) in enumerate(queries.items(), 1):
        if not query.relevant:
            raise _located(path, lines[key], "no label has a grade above 0, so none can be found.")
        query.id = query.id or (f"q{number}" if f"q{number}" not in given else f"unnamed-{number}")
    if not queries:
        raise ValueError(f"There are no labelled queries in {path or 'what was given'}.")
    return list(queries.values())


def infer_type(text: str) -> str:
    """`identifier` if every word is a code, `mixed` if some are, and else `conceptual`."""
    words = text.split()
    if only_names(text) or all(map(codes_in, words)):
        return "identifier"
    capitals = not text.isupper() and any(word.isupper() and only_names(word) for word in words)
    return "mixed" if capitals or codes_in(text) else "conceptual"


def _asked(query: LabelledQuery) -> tuple[str, str, Filter | None]:
    return query.text, query.type, query.filter


def _located(path: Path | None, line: int, problem: object) -> ValueError:
    if path is None or path.suffix.lower() == ".json":
        return ValueError(f"{f'{path}, query' if path else 'Query'} {line}: {problem}")
    return FileError(path, problem, line)


def _rows(path: Path) -> Iterable[tuple[int, Any]]:
    if path.suffix.lower() not in (".json", *TABLES):
        raise FileError(path, "queries are read from .jsonl, .json, .csv, .tsv or a BEIR folder.")
    text, _ = read_file(path)
    if path.suffix.lower() in TABLES:
        return read_rows(path, text, (*_IDS, *_TEXTS, *_LABELS, *_PASSAGES, *_TYPES))
    try:
        return enumerate(_records(json.loads(text)), 1)
    except (ValueError, TypeError) as error:
        raise FileError(path, f"not a JSON file of queries. {error}") from None


def _records(queries: Any) -> Iterable[Any]:
    """Records as they are, or those of a LlamaIndex dataset or of its saved JSON."""
    fields = dict(queries) if hasattr(queries, "model_dump") else queries
    if not isinstance(fields, Mapping):
        return list(fields)
    if "examples" in fields:  # LabelledRagDataset
        return [dict(example) for example in fields["examples"]]
    if not {"queries", "corpus", "relevant_docs"} <= fields.keys():  # EmbeddingQAFinetuneDataset
        raise ValueError(f"No labels are under {list(fields)!s:.200}. Give a list of records.")
    records = []
    for id_, text in fields["queries"].items():
        nodes = fields["relevant_docs"].get(id_, [])
        # Node ids are random, and last only until the files are loaded again. The texts last.
        texts = {node: fields["corpus"].get(node) or "" for node in nodes}
        records.append({"id": id_, "query": text, "relevant": nodes, "node_texts": texts})
    return records


def _read(record: Any, tabular: bool) -> LabelledQuery:
    if isinstance(record, LabelledQuery):
        return record
    if not isinstance(record, Mapping):
        raise ValueError('a query is a record such as {"query": "...", "relevant": ["id"]}.')
    row = {name: value for name, value in record.items() if value is not None}
    names = list(row)
    id_, text = take(row, _IDS), take(row, _TEXTS)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"there is no text under 'query'. The row has {names}.")
    checked_query(text)

    passages, grade = take(row, _PASSAGES), take(row, _GRADES)
    # Beside a passage, a column such as "source" only says where the passage is from.
    labels = take(row, _RELEVANT if passages else _LABELS)
    if labels is None and passages is None:
        raise ValueError(f"there are no labels under 'relevant' or 'passages'. It has {names}.")
    metadata, where = take(row, ("metadata",)), take(row, ("filter",))
    kind = take(row, _TYPES) or (metadata.get("type") if isinstance(metadata, dict) else None)
    kind = str(kind or "").strip()
    if tabular:
        judged = "relevant" in map(column_name, names) and _GRADE.fullmatch(labels)
        if judged and grade is None and (named := take(row, _CHUNKS)):
            labels, grade = named, labels  # beside a column of ids, "relevant" says whether it is
        kind, where = kind.casefold(), where and json.loads(where)
        if labels:
            labels = json.loads(labels) if labels[0] in "[{" else re.split(r"\s*[,;|\n]\s*", labels)
        if passages and passages.startswith('["'):
            passages = json.loads(passages)
    if kind == ALL:
        raise ValueError(f"the type {ALL!r} stands for every query together. Choose another name.")

    graded_passages = _graded(passages or [], grade)
    if not all(map(comparable, graded_passages)):
        raise ValueError("a passage has no letter or digit to look for.")
    node_texts = {key: text for key, text in row.get("node_texts", {}).items() if comparable(text)}
    return LabelledQuery(
        "" if id_ is None else str(id_),
        text,
        _graded([] if labels is None else labels, grade) | graded_passages,
        kind or infer_type(text),
        inferred=not kind,
        generated=row.get("generated") is True,
        filter=parse_filter(where),
        passages=node_texts | {passage: passage for passage in graded_passages},
    )


def _graded(labels: Any, grade: Any) -> dict[str, int]:
    if not isinstance(labels, Mapping):
        ids = labels if isinstance(labels, list | tuple | set) else [labels]
        if not all(isinstance(id_, str | int | os.PathLike) for id_ in ids):
            raise ValueError(f"labels are strings, or a grade for each, not {labels!r:.80}.")
        labels = dict.fromkeys(ids, 1 if grade is None else grade)
    grades = {str(id_): _grade(value) for id_, value in labels.items() if id_ != ""}
    return {id_: value for id_, value in grades.items() if value > 0}


def _grade(value: Any) -> int:
    match = _GRADE.fullmatch(str(value))
    if not match or int(match[1]) > _MAX_GRADE:
        raise ValueError(f"the grade {value!r:.40} is not a whole number up to {_MAX_GRADE}.")
    return int(match[1])


def _beir_rows(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The queries that the test labels cover. A BEIR file holds those of other splits too."""
    qrels = folder / "qrels" / "test.tsv"
    labels: dict[str, dict[str, int]] = defaultdict(dict)
    lines = {}
    for line, row in _rows(qrels):
        query_id, corpus_id, score = take(row, _IDS), take(row, _LABELS), take(row, _GRADES)
        try:
            if None in (query_id, corpus_id, score):
                raise ValueError("a row needs query-id, corpus-id and score, under that header.")
            labels[query_id] |= _graded([corpus_id], score)
        except ValueError as error:
            raise FileError(qrels, error, line) from None
        lines[query_id] = line
    path = folder / "queries.jsonl"
    for line, row in _rows(path):
        query_id = str(take(dict(row), _IDS))
        lines.pop(query_id, None)
        if labels.get(query_id):
            yield line, row | {"relevant": labels[query_id]}
    for query_id, line in lines.items():
        raise FileError(qrels, f"the query {query_id!r} is not in {path.name}.", line)


def identifier_queries(
    index: Iterable[Any], count: int = 50, seed: int = 0
) -> list[dict[str, Any]]:
    """Draw codes that at most three chunks of an index hold, each labelled with those chunks.

    They check exact lookup, and say nothing about how people describe their problems.
    """
    labels: dict[str, list[str | None]] = defaultdict(list)
    spelling = {}
    for chunk in map(to_chunk, index):
        for key, code in {code.casefold(): code for code in codes_in(chunk.text)}.items():
            if len(labels[key]) <= _RARE:
                labels[key].append(chunk.id)
                spelling[key] = code
    rare = sorted(key for key, ids in labels.items() if len(ids) <= _RARE and len(key) in _LENGTHS)
    if not rare:
        raise ValueError("The corpus has no rare codes to ask for. Give labelled queries.")
    return [
        {"query": spelling[key], "relevant": labels[key], "type": "identifier", "generated": True}
        for key in random.Random(seed).sample(rare, min(count, len(rare)))
    ]


def comparable(text: str) -> str:
    """Letters and digits alone, because loaders change spaces, line breaks, quotes and markup."""
    return str(_NOT_LETTER_OR_DIGIT.sub("", unicodedata.normalize("NFKC", text).casefold()))


def held_by(chunk: str, passages: dict[str, str]) -> list[str]:
    """The labels of the comparable passages that overlap a chunk by half of the shorter text.

    They must agree until one of them ends. A text that differs in the middle, if only by a product
    code, is another text.
    """
    text, held = comparable(chunk) if passages else "", []
    for label, passage in passages.items():
        needed = min((len(passage) + 1) // 2, max(len(text) // 2, _SHORTEST_PART))
        if _starts_within(text, passage, needed) or _starts_within(passage, text, needed):
            held.append(label)
    return held


def _starts_within(outer: str, inner: str, needed: int) -> bool:
    opening = inner[:needed]
    at = outer.find(opening) if len(opening) == needed else -1
    while at >= 0 and not inner.startswith(outer[at : at + len(inner)]):
        at = outer.find(opening, at + 1)
    return at >= 0
