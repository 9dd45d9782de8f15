"""The command on PDF and HTML folders, small and ten times as large: files.py BEIR_FOLDER

No model runs, since embedding takes far longer than reading and does not depend on the format.
"""

import html
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from itertools import cycle, islice
from pathlib import Path

import data
from fpdf import FPDF
from timing import apart, peak_megabytes, seconds

from hybrid_rrf import HybridIndex
from hybrid_rrf.cli.main import main

SIZES, PAGES, PAGE_LENGTH, LINE_LENGTH = (20, 200), 10, 3000, 100


def write_pdf(path, pages):
    document = FPDF()
    document.set_font("helvetica", size=9)
    for page in pages:
        document.add_page()
        for number, start in enumerate(range(0, len(page), LINE_LENGTH)):
            document.text(10, 10 + 5 * number, page[start : start + LINE_LENGTH])
    document.output(path)


def write_html(path, pages):
    sections = (
        f"<h2>Section {number}</h2><p>" + html.escape(page).replace(". ", ".</p>\n<p>") + "</p>"
        for number, page in enumerate(pages, 1)
    )
    path.write_text(f"<!doctype html><title>{path.stem}</title>{''.join(sections)}")


WRITERS = {"pdf": write_pdf, "html": write_html}


def pages_of(folder):
    rows = data.read_lines(Path(folder, "corpus.jsonl"))
    text = (
        " ".join(" ".join(row["text"] for row in rows).split()).encode("ascii", "ignore").decode()
    )
    return cycle(text[at : at + PAGE_LENGTH] for at in range(0, len(text), PAGE_LENGTH))


def measure(folder, kind):
    """Seconds for the first run, for a run with nothing to do, and after one file is added."""
    index = folder.with_name("index")

    def run():
        with redirect_stdout(StringIO()):
            assert main(["index", str(folder), str(index), "--model", "none"]) == 0

    times = [seconds(run), seconds(run)]
    peak, chunks = peak_megabytes(), len(HybridIndex(index))
    (folder / f"copy.{kind}").write_bytes((folder / f"0.{kind}").read_bytes())
    return chunks, [*times, seconds(run)], peak


if __name__ == "__main__":
    pages = pages_of(sys.argv[1])
    print("| folder | chunks | first run, s | unchanged, s | one new file, s | peak MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for kind, write in WRITERS.items():
        for size in SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(scratch, "files")).mkdir()
                for number in range(size):
                    write(folder / f"{number}.{kind}", islice(pages, PAGES))
                chunks, times, peak = apart(measure, folder, kind)
            cells = [f"{size} {kind.upper()} files of {PAGES} pages", f"{chunks:,}"]
            print("|", " | ".join([*cells, *(f"{t:.2f}" for t in times), f"{peak:.0f}"]), "|")
