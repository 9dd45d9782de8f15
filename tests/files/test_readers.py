import csv
import subprocess
import sys

import docx
import pytest
from fpdf import FPDF
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_rrf.files import documents
from hybrid_rrf.files.documents import read_chunks
from hybrid_rrf.files.formats import FileError, read_file


@pytest.fixture
def read(tmp_path):
    def read(name, content=None):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_chunks(path, read_file(path)[0], name)

    return read


def pdf(*pages, password=None):
    document = FPDF()
    document.set_font("helvetica")
    if password is not None:
        document.set_encryption("owner", password)
    for page in pages:
        document.add_page()
        document.multi_cell(0, text=page)
    return bytes(document.output())


def test_a_pdf_is_read_by_page(read):
    chunks = read("a.PDF", pdf("Kühler", "", "Clean the con-\ndenser.\nERR_NO_SEAL"))
    assert [(c.id, c.metadata["page"], c.text) for c in chunks] == [
        ("a.PDF#1", 1, "Kühler"),
        ("a.PDF#2", 3, "Clean the con-\ndenser.\nERR_NO_SEAL"),
    ]


def test_a_pdf_that_opens_without_a_password_is_read(read):
    assert read("a.pdf", pdf("gasket", password=""))[0].text == "gasket"
    with pytest.raises(FileError, match=r"a\.pdf.*password"):
        read("a.pdf", pdf("gasket", password="secret"))


@pytest.mark.parametrize("name", ["a.pdf", "a.docx"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut", b"%PDF-1.7 cut"])
def test_a_damaged_file_is_named(read, name, content):
    with pytest.raises(FileError, match=f"{name}: .*is it damaged"):
        read(name, content)


def test_html_gives_what_a_reader_sees(read):
    [chunk] = read(
        "a.html",
        """<?xml version="1.0"?><!doctype html><title>Manual</title><style>p {}</style>
        <script>hidden()</script><nav>Home</nav><!-- note --><h1>Pumps</h1>
        <form><p><b>ERR_</b>NO_SEAL &amp; <a href="/x">fan</a><img src="data:,x" alt="logo"></form>
        <table><tr><td>RT-450<td>24&nbsp;V</table>""",
    )
    assert chunk.text.startswith("Manual\n\n# Pumps\n\nERR_NO_SEAL & fan\n\n| RT-450 | 24")


def test_html_may_leave_out_end_tags_and_declare_its_encoding(read):
    chunks = read("a.htm", ('<meta charset="koi8-r">' + "<p>насос" * 1500).encode("koi8-r"))
    assert sum(chunk.text.count("насос") for chunk in chunks) == 1500


def test_a_word_document_is_split_at_its_headings(read, tmp_path):
    document = docx.Document()
    for title in ("Pumps", "Fans"):
        document.add_heading(title)
        paragraph = document.add_paragraph("Check the seal. " * 25)
        paragraph.add_run("ERR_").bold = True
        paragraph.add_run("NO_SEAL")
    document.add_table(1, 2).cell(0, 1).text = "RT-450"
    document.save(tmp_path / "a.docx")
    pumps, fans = (chunk.text for chunk in read("a.docx"))
    assert pumps.startswith("# Pumps") and pumps.endswith("ERR_NO_SEAL")
    assert fans.startswith("# Fans") and "RT-450" in fans


def test_code_is_split_between_its_functions(read):
    chunks = read("a.py", "".join(f"def step_{n}():\r\n    return {n}\r\n\r\n" for n in range(200)))
    assert len(chunks) > 3 and all(chunk.text.startswith("def step_") for chunk in chunks)


@pytest.mark.parametrize("text", ["café", "£5", "5 µm", "“Kühler” – 9 €", "perché è così"])
def test_what_excel_saves_on_windows(read, text):
    assert read("a.csv", f"id;text\r\n1;{text}\r\n".encode("cp1252"))[0].text == text


def test_excel_saves_in_the_computers_own_code_page(read, monkeypatch):
    monkeypatch.setattr("locale.getencoding", lambda: "cp1251")
    assert read("a.csv", "id;text\n1;насос\n".encode("cp1251"))[0].text == "насос"
    assert read("a.csv", "id;text\n1;насос\n")[0].text == "насос"


def cells_of(read, cells, delimiter):
    table = "".join(f'{n}{delimiter}"{cell}"\n' for n, cell in enumerate(cells))
    return [chunk.metadata["x"] for chunk in read("a.csv", f"id{delimiter}x\n{table}")]


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1,200.25", "1,200", "9.5", "n/a"], ";", [1200.25, 1200, 9.5, "n/a"]),
        (["9,50", "1.200", "1 200,25", "-3"], ";", [9.5, 1200, 1200.25, -3]),
        (["1,200.25", "9,50", "1,200"], ",", [1200.25, 9.5, "1,200"]),
        (["1,200", "1.200", "7", "1,200,000"], ";", ["1,200", "1.200", 7, 1200000]),
        (["(3.75)", "3.75-", "−3.75", "$-3.75"], ",", [-3.75] * 4),
        (["(1", "2)", "1-2", "2026-03"], ",", None),
        (["1,200", "1.200"], ",", [1200, 1.2]),
        (["$1,200.25", "-£5", "1.2E+03", "9,50 €"], ",", [1200.25, -5, 1200, 9.5]),
        (["007", "192.168.100.200", "555 123 456", "1E5", "1,2,3", "1" * 16], ";", None),
    ],
)
def test_numbers(read, cells, delimiter, values):
    assert cells_of(read, cells, delimiter) == (values or cells)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1 - 10**11, 10**11 - 1), min_size=1), st.sampled_from([",.", ".,", " ,"])
)
def test_prices_come_back_as_they_were_written(read, cents, marks):
    cells = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    assert cells_of(read, cells, ";") == [n / 100 for n in cents]


def test_reading_changes_nothing_in_the_process(read):
    limit = csv.field_size_limit()
    assert len(read("a.csv", "id,text\n1," + "x" * 2 * limit)[0].text) == 2 * limit
    assert csv.field_size_limit() == limit
    check = "import csv; n = csv.field_size_limit(); import hybrid_rrf.files.folder; "
    subprocess.run([sys.executable, "-c", check + "assert csv.field_size_limit() == n"], check=True)


@pytest.mark.parametrize("unit", ["pump seal ", "x", "水泵", "pump\n"])
def test_the_splitter_gets_bounded_blocks_of_a_huge_line(unit):
    text = unit * (2_000_000 // len(unit))
    blocks = [block for _, block in documents._blocks(text)]
    assert "".join(blocks) == text
    assert max(map(len, blocks)) <= (210_000 if "\n" in unit else 10_000)


def test_a_long_line_keeps_its_words_and_offsets(read):
    text = " ".join(f"wörd{n}" for n in range(5000))
    chunks = read("a.md", text)
    assert " ".join(chunk.text for chunk in chunks) == text
    assert all(text[c.metadata["start_index"] : c.metadata["end_index"]] == c.text for c in chunks)


def test_a_heading_is_no_chunk_of_its_own(read):
    paragraph = "Check the seal. " * 60
    chunks = read("a.md", f"# Pumps\n\n## Seals\n\n{paragraph}\n\n{paragraph}")
    assert len(chunks) == 2
    assert chunks[0].text.startswith("# Pumps")


def test_only_a_short_list_is_numbered(read):
    assert read("a.html", "<ol><li>Oil<li>Seal")[0].text == "1. Oil\n2. Seal"
    assert read("a.html", "<ol>" + "<li>Oil" * 600)[0].text.startswith("* Oil")
