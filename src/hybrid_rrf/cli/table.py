"""A search result as a terminal table."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hybrid_rrf.core.results import Hit, SearchResult
from hybrid_rrf.lexical.analysis import Analyzer
from hybrid_rrf.utils.rendering import printable

_EXCERPT, _LEAD_IN, _MOST_MATCHES = 200, 6, 8
_PUNCTUATION = ".,;:!?()[]{}<>\"'`*"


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
