"""The command's arguments and exit status. Nothing heavy is imported before they are read."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from hybrid_rrf import __version__
from hybrid_rrf.utils.rendering import printable

FAILED, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a regression, or 2 for an error."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a narrow terminal encoding must not end the run
    try:
        if not arguments.path.exists():
            raise ValueError(f"{arguments.path} does not exist. Give a folder, a file or an index.")
        from hybrid_rrf.cli import commands

        return int(getattr(commands, arguments.command)(arguments) or 0)
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # the reader, such as head, has had enough
        return 0
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        print(f"hybrid-rrf: {printable(error)}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    purpose = "Search by exact terms and by meaning, fused by rank."
    parser = argparse.ArgumentParser("hybrid-rrf", description=purpose)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    corpus = argparse.ArgumentParser(add_help=False)
    corpus.add_argument("path", type=Path, help="a folder, a file, or an index")
    corpus.add_argument("--model", help='a fastembed model, or "none" (default: all-MiniLM-L6-v2)')
    corpus.add_argument("--language", help="the stemmer for Latin text (default: english)")

    ranking = argparse.ArgumentParser(add_help=False)
    ranking.add_argument("-k", type=int, help="how many results (default: 10)")
    ranking.add_argument("-c", type=float, help="use plain rank fusion with this constant")
    ranking.add_argument("--filter", metavar="JSON", help='such as \'{"source": "faq.md"}\'')
    ranking.add_argument("--settings", type=Path, metavar="TOML", help="as tune saves them")
    ranking.add_argument("--json", action="store_true", help="print JSON")

    def add(name: str, purpose: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, parents=parents)

    search = add("search", "search files or an index", corpus, ranking)
    search.add_argument("query")

    index = add("index", "build an index from files, or bring it up to date", corpus)
    index.add_argument("index", type=Path, help="the index's folder")
    index.add_argument("--reembed", action="store_true", help="change the index to --model")
    index.add_argument("--replace", action="store_true", help="accept a moved or an empty folder")

    queries = "JSON Lines, CSV or a BEIR folder (default: PATH's own, or generated from its codes)"
    evaluate = add("evaluate", "score each leg and the fusion by query type", corpus, ranking)
    evaluate.add_argument("queries", type=Path, nargs="?", help=queries)
    evaluate.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    evaluate.add_argument("--trec", type=Path, metavar="FOLDER", help="write TREC runs and qrels")
    evaluate.add_argument(
        "--fail-on-regression", action="store_true", help="exit with 1 if fusion loses to a leg"
    )

    tune = add("tune", "look for better settings, by cross-validation", corpus, ranking)
    tune.add_argument("queries", type=Path, nargs="?", help="JSON Lines, CSV or a BEIR folder")
    tune.add_argument("--save", type=Path, metavar="TOML", help="write the settings")

    copy = add("copy", "copy an index to OpenSearch without re-embedding", corpus)
    copy.add_argument("url", help="set OPENSEARCH_USER and OPENSEARCH_PASSWORD to sign in")
    copy.add_argument("name", help="the index on the cluster")
    copy.add_argument("--shards", type=int, default=1)
    copy.add_argument("--replicas", type=int, default=1)
    copy.add_argument("--ca-certs", metavar="FILE", help="the cluster's certificate authority")
    return parser
