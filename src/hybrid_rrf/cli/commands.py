"""What each command does, and how it prints a search result."""

import json
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import platformdirs
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import hybrid_rrf
from hybrid_rrf.core import pipeline
from hybrid_rrf.core.plan import Options, Plan
from hybrid_rrf.core.results import Hit, SearchResult
from hybrid_rrf.core.settings import Settings, unpack_settings
from hybrid_rrf.errors import FilterError, require
from hybrid_rrf.files.documents import digest
from hybrid_rrf.files.folder import FILE_KEY, is_beir, sync
from hybrid_rrf.filters.syntax import parse_filter
from hybrid_rrf.filters.tree import COMPARISONS, Filter, conditions_of, look_up
from hybrid_rrf.index.embedding.embedder import Embedder
from hybrid_rrf.index.embedding.local_model import DEFAULT_MODEL
from hybrid_rrf.index.hybrid_index import HybridIndex
from hybrid_rrf.index.stores.folder.database import is_index
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.utils.rendering import printable

_RANKING = ("k", "c", "settings")
_EXCERPT, _LEAD_IN, _MOST_MATCHES = 200, 6, 8
_PUNCTUATION = ".,;:!?()[]{}<>\"'`*"


def search(arguments: Namespace) -> None:
    """Print the best chunks for a query."""
    pipeline.checked_query(arguments.query)
    options = _options(arguments)
    corpus = _open(arguments)
    _check_filter(corpus, options.filter)
    result = pipeline.search(Plan(corpus.legs, options), arguments.query)
    for hit in result:
        hit.metadata.pop(FILE_KEY, None)
    if arguments.json:
        names = ("id", "text", "score", "metadata")
        print(json.dumps([{n: getattr(hit, n) for n in names} for hit in result], indent=2))
    else:
        from hybrid_rrf.cli.commands import print_result

        print_result(result, corpus.settings.language)


def index(arguments: Namespace) -> None:
    """Make a named index equal to some files."""
    target = _index(arguments.index, arguments, arguments.reembed)
    files, unreadable = sync(target, arguments.path, _warn, arguments.replace)
    print(printable(f"{arguments.index}: {len(target):,} chunks from {files:,} files"))
    if unreadable:
        raise ValueError(f"Could not read {unreadable:,} of the files. Mend or remove them.")


def evaluate(arguments: Namespace) -> int:
    """Print a report, and write the files that were asked for."""
    report = _report(arguments, may_generate=True)
    if arguments.html:
        report.save_html(arguments.html)
    if arguments.trec:
        report.save_trec(arguments.trec)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.fail_on_regression and not report.scores["all"]["fused"]["candidate_recall"]:
        raise ValueError("No leg found any label, so no regression could show. Check the labels.")
    return int(arguments.fail_on_regression and bool(report.regressions))


def tune(arguments: Namespace) -> None:
    """Print the outcome of tuning, and save the settings."""
    tuning = hybrid_rrf.tune(_report(arguments, may_generate=False))
    if arguments.save:
        tuning.save(arguments.save)
    print(json.dumps(tuning.to_dict(), indent=2) if arguments.json else tuning)


def copy(arguments: Namespace) -> None:
    """Copy an embedded index to a cluster."""
    connect = require("opensearchpy", "opensearch").OpenSearch
    # No text is embedded, so the model is needed only by name.
    source = HybridIndex(arguments.path, None) if is_index(arguments.path) else _open(arguments)
    settings: dict[str, Any] = vars(source.settings) | {"check_model": False}
    model = settings.pop("model")
    user, password = os.environ.get("OPENSEARCH_USER"), os.environ.get("OPENSEARCH_PASSWORD", "")
    options: dict[str, Any] = {"http_auth": (user, password)} if user else {}
    client = connect(arguments.url, ca_certs=arguments.ca_certs, timeout=60, **options)
    shape = {"shards": arguments.shards, "replicas": arguments.replicas}
    embedding = model and Embedder(model, _cannot_embed, _cannot_embed)
    target = HybridIndex.from_opensearch(client, arguments.name, embedding, **shape, **settings)
    print(printable(f"Copied {source.copy_to(target):,} chunks to {arguments.name}"))


def _cannot_embed(texts: list[str]) -> None:
    raise ValueError("A chunk of the index has no vector to copy.")


def _report(arguments: Namespace, may_generate: bool) -> Any:
    from hybrid_rrf.evaluation.queries import load_queries

    options = _options(arguments)
    labelled = arguments.queries or (arguments.path if is_beir(arguments.path) else None)
    if not (labelled or may_generate):
        raise ValueError("Tuning needs labelled queries. Give a JSON Lines or CSV file of them.")
    queries = labelled and load_queries(labelled)  # a bad row is reported before any embedding
    corpus = _open(arguments)
    _check_filter(corpus, options.filter)
    queries = queries or hybrid_rrf.identifier_queries(corpus)
    report = hybrid_rrf.evaluate(Plan(corpus.legs, options), queries, options.k)
    report.about["corpus"] = f"{arguments.path}, {len(corpus):,} chunks"
    return report


def _options(arguments: Namespace) -> Options:
    """A search's options, checked before the slow work of indexing."""
    given = {n: v for n, v in vars(arguments).items() if n in _RANKING and v is not None}
    try:
        where = None if arguments.filter is None else json.loads(arguments.filter)
    except (ValueError, RecursionError) as error:
        raise FilterError(f'--filter is not JSON such as \'{{"team": "red"}}\': {error}') from None
    if arguments.filter is not None and not isinstance(where, dict):
        raise FilterError('--filter must be a JSON object, such as \'{"team": "red"}\'.')
    return Options(**vars(Settings(**unpack_settings(given))), filter=parse_filter(where))


def _index(folder: Path, arguments: Namespace, reembed: bool = False) -> HybridIndex:
    model = {None: ..., "none": None}.get(arguments.model, arguments.model)
    return HybridIndex(folder, model, language=arguments.language, reembed=reembed)


def _open(arguments: Namespace) -> HybridIndex:
    """The index at a path, or else our own for the files there, kept in the user's cache."""
    path: Path = arguments.path
    if is_index(path):
        if arguments.language:
            raise ValueError("An index keeps its language. Change it with hybrid-rrf index.")
        return _index(path, arguments)
    name = digest(repr((str(path.resolve()), arguments.model or DEFAULT_MODEL, arguments.language)))
    folder = platformdirs.user_cache_path("hybrid-rrf") / "indexes" / name
    folder.mkdir(0o700, parents=True, exist_ok=True)  # the files' text may be private
    corpus = _index(folder, arguments)
    # Queries and reports hold the queries' very words, so they would be the best hits.
    own_files = [vars(arguments).get(name) for name in ("queries", "html", "settings", "save")]
    sync(corpus, path, _warn, take_over=True, without=[file for file in own_files if file])
    return corpus


def _check_filter(corpus: HybridIndex, where: Filter | None) -> None:
    """A misspelt key, or text under a range of numbers, would look like a lack of matches."""
    conditions = conditions_of(where) if where else []
    missing, seen = {condition.key for condition in conditions}, set[str]()
    bounds = {c.key: c.operand[1] for c in conditions if c.op in COMPARISONS}
    for chunk in corpus if where else ():
        seen.update(chunk.fields)
        missing = {key for key in missing if look_up(chunk.fields, key) is None}
        for key, bound in list(bounds.items()):
            value = look_up(chunk.fields, key)
            if isinstance(value, str | int | float) and _form(value) != _form(bound):
                shown = f"{key} {value!r:.40} in {chunk.id}"
                _warn(f"The filter cannot compare {shown} with {bound!r}.")
                del bounds[key]
        if not (missing or bounds):
            return
    known = sorted(seen - {FILE_KEY})
    for key in sorted(missing):
        _warn(f"No chunk has the filter's key {key!r}. They have {known!s:.300}.")


def _form(value: str | float) -> str:
    if not isinstance(value, str):
        return "number"
    return "ISO date" if re.match(r"\d{4}(-\d\d|$)", value) else "text"


def _warn(warning: str) -> None:
    print(printable(warning), file=sys.stderr)


def print_result(result: SearchResult, language: str) -> None:
    """Each hit with each leg's rank and the words that matched, then the notice."""
    console, analyzer = Console(highlight=False), Analyzer(language)
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("#", "score", *result.legs)]
    table = Table(*numbers, Column("chunk", overflow="fold"), box=box.HORIZONTALS, show_lines=True)
    terms = set(analyzer.query(result.query).terms)
    for hit in result:
        votes = hit.metadata["rrf_legs"]
        ranks = [str(votes[leg]["rank"]) if leg in votes else "-" for leg in result.legs]
        chunk = _describe(hit, result.query, terms, analyzer)
        table.add_row(str(hit.rank), f"{hit.score:.4f}", *ranks, chunk)
    console.print(table if result else "Nothing was found.")
    weights = ", ".join(f"{name} {weight:g}" for name, weight in result.fusion.weights.items())
    console.print(Text(f"This is a {result.notice}.", "bold"))
    console.print(Text(f"score = {result.rule}: {weights}", "dim"))
    for note in result.all_notes():
        console.print(Text(printable(f"Note: {note}")))


def _describe(hit: Hit, query: str, terms: set[str], analyzer: Analyzer) -> Text:
    words = printable(hit.text).split()
    shared = [terms.intersection(analyzer.terms(word)) for word in words]
    best = max(range(len(words)), key=lambda at: len(shared[at]), default=0)
    start = 0 if len(" ".join(words[: best + 1])) < _EXCERPT else max(best - _LEAD_IN, 0)
    excerpt = Text(" ").join(
        Text(word, "bold yellow" if found else "")
        for word, found in list(zip(words, shared, strict=True))[start : start + _EXCERPT]
    )
    excerpt.truncate(_EXCERPT, overflow="ellipsis")
    source, page = str(hit.metadata.get("source", "")), hit.metadata.get("page")
    place = hit.id if hit.id.startswith(source) else f"{hit.id}, {source}"
    heading = printable(place if page is None else f"{place}, page {page}")
    cell = Text.assemble((heading, "bold cyan"), "\n", "…" if start else "", excerpt)
    held = set().union(*shared)
    asked = (word for word in query.split() if held.intersection(analyzer.terms(word)))
    if matched := list(dict.fromkeys(word.strip(_PUNCTUATION) for word in asked)):
        cell.append(printable(f"\nmatched: {', '.join(matched[:_MOST_MATCHES])}"), "dim")
    return cell
