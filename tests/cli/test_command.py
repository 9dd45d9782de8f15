import json
import os
import subprocess
import sys

import pytest
from fpdf import FPDF

from hybrid_rrf import NOTICE, HybridIndex, Settings
from hybrid_rrf.cli.main import main
from hybrid_rrf.files.documents import digest
from hybrid_rrf.files.folder import FILE_KEY

PAGE = "# Pumps\n\nReplace the gasket: ERR_NO_SEAL.\n"
TABLE = 'id,text,year\nr1,"Oil the gasket, twice",2020\nr2,Fan belt,2024\n'


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def search(run):
    return lambda *arguments: json.loads(run("search", *arguments, "--json", "--model", "none").out)


def found(hits):
    return sorted(hit["id"] for hit in hits)


def test_the_table(docs, run):
    (docs / "pumps.md").write_text(PAGE + "[red]x[/] \x1b[2J")
    out = run("search", docs, "gaskets zebra").out
    for shown in ("pumps.md#1", "lexical", "semantic", "matched: gaskets", NOTICE, "[red]x[/]"):
        assert shown in out
    assert "\x1b" not in out


def test_the_index_follows_the_files_and_stays_out_of_them(docs, search):
    for name in ("a.md", "b.txt", "c.RST", ".hidden.md", "d.png"):
        (docs / name).write_text(PAGE)
    assert found(search(docs, "gasket")) == ["a.md#1", "b.txt#1", "c.RST#1"]
    (docs / "a.md").write_text("Fan belt")
    (docs / "b.txt").rename(docs / "e.txt")
    assert found(search(docs, "gasket")) == ["c.RST#1", "e.txt#1"]
    assert found(search(docs / "a.md", "belt")) == ["a.md#1"]
    assert len(list(docs.iterdir())) == 5


def test_chunks_keep_their_place(docs, search):
    text = "\n\n".join(f"## Pump {n}\n\n" + "Größe 水泵 of the pump. " * 20 for n in range(6))
    (docs / "long.md").write_text(text, encoding="utf-8")
    hits = search(docs, "pump")
    assert len(hits) == 6
    for hit in hits:
        place = hit["metadata"]
        assert hit.keys() == {"id", "text", "score", "metadata"}
        assert text[place["start_index"] : place["end_index"]] == hit["text"]
        assert (place["source"], len(place["version"])) == ("long.md", 12)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_encodings_and_line_ends(docs, search, encoding):
    files = {
        "a.md": PAGE,
        "b.csv": TABLE,
        "c.jsonl": '{"_id": "j", "title": "Gasket", "text": "x"}\n',
    }
    for name, text in files.items():
        (docs / name).write_text(text)
    clean = search(docs, "gasket")
    (other := docs.with_name("other")).mkdir()
    for name, text in files.items():
        (other / name).write_text(text, encoding, newline="\r\n")
    assert found(clean) == ["a.md#1", "j", "r1"]
    assert search(other, "gasket") == clean


def test_tables(docs, search):
    (docs / "a.csv").write_text(TABLE)
    (docs / "b.csv").write_text("Parts list\n\nID;Text;Year\nr1;Spare gasket;2021\n;;\n")
    (docs / "faq.csv").write_text("question,answer\nWhich gasket?,The red one\n")
    assert found(search(docs, "gasket")) == ["b.csv#r1", "faq.csv#1", "r1"]
    assert found(search(docs, "gasket belt", "--filter", '{"year": {"$gt": 2022}}')) == ["r2"]


@pytest.mark.parametrize(
    "table",
    [
        "Question,Answer,Category\nA gasket?,Yes,Parts\nAnother gasket?,No,Content\n",
        "Parts, March\n\nname,notes,year\ngasket,red,2020\ngasket,blue,2021\n",
        "Exported on,2024-01-01\ntext,team\ngasket,red\ngasket,blue\n",
        "My export\nname,notes\ngasket,\ngasket,\n",
        "word\ngasket\ngaskets\ntitle\n",
        "Report,Parts\nExported on,Monday\n\ntitle,text\ngasket,red\ngasket,blue\n",
        "name,notes,extra\ngasket,one\ngasket,two\n",
        "sentence\na gasket; or two\nno gasket\nthird\n",
        "question;answer\nA gasket, a seal, or both?;Yes, both\nWhich gasket, then?;Red, or blue\n",
    ],
)
def test_no_row_of_data_is_taken_for_the_header(docs, search, table):
    (docs / "a.csv").write_text(table)
    assert found(search(docs, "gasket")) == ["a.csv#1", "a.csv#2"]


def test_two_rows_that_could_be_the_header_are_named(docs, run):
    (docs / "a.md").write_text(PAGE)
    (docs / "a.csv").write_text("field,kind\ngasket,part\ntitle,text\nbelt,part\n")
    warning = run("search", docs, "gasket", "--model", "none").err
    assert "a.csv: row 1 or row 3 could be the header" in warning


def test_the_fence_around_a_pasted_table_is_no_record(docs, run, tmp_path):
    (docs / "a.csv").write_text(f"```csv\n{TABLE}```\n")
    run("index", docs, tmp_path / "index", "--model", "none")
    assert sorted(chunk.id for chunk in HybridIndex(tmp_path / "index")) == ["r1", "r2"]


def test_cells(docs, run, search):
    (docs / "a.csv").write_text("text,Price,version,team\ngasket,9.90,1.10,red\n,1,2,gasket\n")
    [hit] = search(docs, "gasket")
    assert (hit["metadata"]["Price"], hit["metadata"]["version"]) == (9.9, "1.10")
    warning = run("search", docs, "gasket", "--model", "none", "--filter", '{"price": 1}').err
    assert "No chunk has the filter's key 'price'. They have ['Price'" in warning


def test_ids_do_not_depend_on_earlier_runs(docs, search):
    (docs / "b.jsonl").write_text('{"id": "1", "text": "gasket b"}')
    assert found(search(docs, "gasket")) == ["1"]
    (docs / "a.jsonl").write_text('{"id": "1", "text": "gasket"}')
    assert found(search(docs, "gasket")) == ["1", "b.jsonl#1"]
    (docs / "a.jsonl").unlink()
    assert found(search(docs, "gasket")) == ["1"]


def test_an_empty_folder_empties_an_index_only_on_request(docs, run, search, tmp_path):
    (docs / "a.md").write_text(PAGE)
    run("index", docs, tmp_path / "index", "--model", "none")
    query, size = PAGE.split()[-1], len(HybridIndex(tmp_path / "index"))
    assert search(docs, query)
    (docs / "a.md").unlink()
    assert "--replace" in run("index", docs, tmp_path / "index", status=2).err
    (docs / "placeholder.md").touch()
    assert "--replace" in run("index", docs, tmp_path / "index", status=2).err
    assert len(HybridIndex(tmp_path / "index")) == size > 0
    assert search(docs, query) == []
    assert "0 chunks" in run("index", docs, tmp_path / "index", "--replace").out
    assert len(HybridIndex(tmp_path / "index")) == 0


def test_a_folder_that_cannot_be_listed_keeps_its_chunks(docs, run, tmp_path, monkeypatch):
    (docs / "part").mkdir()
    for name in ("a.md", "part/b.md"):
        (docs / name).write_text(PAGE)
    run("index", docs, tmp_path / "index", "--model", "none")

    def refusing(path, scandir=os.scandir):  # permissions do not bind a test that runs as root
        if str(path) == str(docs / "part"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert "keeps any chunks" in run("index", docs, tmp_path / "index").err
    assert HybridIndex(tmp_path / "index").get(filter={"source": "part/b.md"})


def test_a_bad_row_loses_nothing_and_fails_the_run(docs, run, search, tmp_path):
    index = tmp_path / "index"
    (docs / "a.csv").write_text(TABLE)
    run("index", docs, index, "--model", "none")
    (docs / "a.csv").write_text(TABLE + "r3,too,many,cells\n")
    (docs / "b.csv").write_text("id,text\nr1,Spare gasket\n")
    error = run("index", docs, index, status=2).err
    assert "a.csv, line 4" in error and "keeps any chunks" in error
    assert found(search(index, "gasket belt")) == ["b.csv#r1", "r1", "r2"]
    (docs / "a.csv").write_text("id,text\nr3,New belt\n")
    run("index", docs, index)
    assert found(search(index, "gasket belt")) == ["r1", "r3"]


def test_files_that_an_older_reader_indexed_are_read_again(docs, run, search, tmp_path):
    text = 'text,price\ngasket,"1,200.25"\n'
    (docs / "a.csv").write_text(text)
    tag = f"{digest(str(docs.resolve()))}/a.csv@{digest(text)}"
    old = {"id": "a.csv#1", "text": "gasket", "metadata": {"price": "1,200.25", FILE_KEY: tag}}
    HybridIndex(tmp_path / "index", None).upsert([old])
    run("index", docs, tmp_path / "index")
    assert [hit["metadata"]["price"] for hit in search(tmp_path / "index", "gasket")] == [1200.25]


def test_a_hit_shows_its_file_and_the_rest_is_counted(docs, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    manual = FPDF()
    scan = FPDF()
    scan.add_page()
    scan.output(docs / "scan.pdf")
    manual.set_font("helvetica")
    for text in ("Contents", "Oil the gasket"):
        manual.add_page()
        manual.cell(text=text)
    manual.output(docs / "manual.pdf")
    (docs / "page.html").write_text("<p>A gasket")
    (docs / "pump.py").write_text("\n\ndef gasket(): ...")
    (docs / "parts.csv").write_text("id,text\nr1,gasket\n")
    for name in ("a.png", "b.PNG", "c.xlsx", "NOTES", "~$open.docx"):
        (docs / name).write_text("gasket")
    out, err = run("search", docs, "gasket", "--model", "none")
    for place in ("manual.pdf#2, page 2", "page.html#1", "pump.py#1", "r1, parts.csv"):
        assert place in out
    assert "4 in all: 2 .png, 1 without a suffix, 1 .xlsx\n" in err
    assert "scan.pdf has no text" in err


@pytest.mark.parametrize(
    "table",
    [
        'id,text,price\na,pump café,"1,200.25"\nb,pump,"9,50"\nc,pump,3\n',
        "id;text;price\na;pump café;1.200,25 €\nb;pump;9,50 €\nc;pump;3,00 €\n",
    ],
)
def test_prices_as_excel_saves_them(docs, run, search, table):
    (docs / "a.csv").write_bytes(table.encode("cp1252"))
    assert "as cp1252" in run("search", docs, "café", "--model", "none").err
    assert found(search(docs, "pump", "--filter", '{"price": {"$gte": 9.5}}')) == ["a", "b"]


@pytest.mark.parametrize(
    ("cell", "bound"), [("1,200", 5), ("on request", 5), ("03/04/2026", "2026-01-01")]
)
def test_a_value_that_a_range_cannot_test_is_named(docs, run, cell, bound):
    (docs / "a.csv").write_text(f"text;x\npump;{bound}\n")
    arguments = "search", docs, "pump", "--model", "none", "--filter"
    assert not run(*arguments, json.dumps({"x": {"$gte": bound}})).err
    (docs / "a.csv").write_text(f"text;x\npump;{bound}\npump;{cell}\n")
    assert (
        f"cannot compare x {cell!r} in a.csv#2"
        in run(*arguments, json.dumps({"x": {"$gte": bound}})).err
    )


def test_a_mistyped_model_is_not_remembered(docs, run, tmp_path):
    (docs / "a.md").write_text(PAGE)
    error = run("index", docs, tmp_path / "index", "--model", "all-minilm", status=2).err
    assert "all-MiniLM-L6-v2" in error
    run("index", docs, tmp_path / "index", "--model", "none")


def test_queries_are_not_indexed_and_unknown_labels_do_not_pass(docs, run):
    (docs / "a.md").write_text(PAGE)
    (docs / "q.csv").write_text("query,relevant\ngasket,q.csv\n")
    arguments = "evaluate", docs, docs / "q.csv", "--model", "none", "--fail-on-regression"
    out, err = run(*arguments, status=2)
    assert "such as 'q.csv') match no chunk" in out
    assert "No leg found any label" in err


def test_an_unreadable_file_is_named_and_stops_nothing(docs, run):
    (docs / "good.md").write_text(PAGE)
    (docs / "binary.txt").write_bytes(b"gasket\0")
    (docs / "broken.jsonl").write_text('{"text": "x"}\n{')
    (docs / "cut.pdf").write_text("%PDF-1.7")
    (docs / "link.md").symlink_to("nowhere")
    out, err = run("search", docs, "gasket", "--model", "none")
    assert "good.md" in out
    assert all(name in err for name in ("binary.txt", "broken.jsonl, line 2", "cut.pdf", "link.md"))


def test_a_named_index(docs, run, search, tmp_path):
    (docs / "a.md").write_text(PAGE)
    HybridIndex(tmp_path / "index", None).upsert([{"id": "mine", "text": "gasket"}])
    run("index", docs, tmp_path / "index")
    assert found(search(tmp_path / "index", "gasket")) == ["a.md#1", "mine"]
    (docs / "a.md").rename(docs / "b.md")
    moved = docs.rename(tmp_path / "moved")
    assert "--replace" in run("index", moved, tmp_path / "index", status=2).err
    run("index", moved, tmp_path / "index", "--replace")
    assert found(search(tmp_path / "index", "gasket")) == ["b.md#1", "mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no readable file"),
        (["--filter", "{team: red}"], "not JSON"),
        (["--filter", "null"], "JSON object"),
        (["--filter", '{"a": {"$like": 1}}'], "$like"),
        (["-k", "0"], "k must be"),
        (["--settings", "missing.toml"], "missing.toml"),
    ],
)
def test_errors(docs, run, options, message):
    assert message in run("search", docs, "q", *options, status=2).err


def test_evaluate_and_tune_on_a_beir_folder(docs, run, search, tmp_path):
    def write(name, rows):
        (docs / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    write("corpus.jsonl", [{"_id": str(n), "title": f"E_{n}00", "text": "pump"} for n in range(12)])
    write(
        "queries.jsonl",
        [{"_id": str(n), "text": f"E_{n}00", "metadata": {"type": "code"}} for n in range(13)],
    )
    (docs / "qrels").mkdir()
    (docs / "qrels" / "test.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"{n}\t{n}\t1\n" for n in range(12))
    )
    page, saved = tmp_path / "report.html", tmp_path / "tuned.toml"
    report = json.loads(run("evaluate", docs, "--json", "--html", page, "--fail-on-regression").out)
    assert (report["types"]["code"]["queries"], report["scores"]["code"]["fused"]["ndcg"]) == (
        12,
        1,
    )
    assert "<svg" in page.read_text()
    assert "Settings kept" in run("tune", docs, "--save", saved).out
    assert Settings.load(saved).auto
    assert len(search(docs, "pump", "--settings", saved, "-k", 2)) == 2
    assert "generated" in run("evaluate", docs / "corpus.jsonl").out


def test_a_regression_sets_the_exit_status(docs, run, tmp_path):
    (docs / "a.md").write_text("Invoices are sent monthly.")
    (docs / "c.md").write_text("Horses graze on the savanna.")
    queries = tmp_path / "queries.csv"
    queries.write_text(
        "id,query,relevant\n"
        + "".join(f"{n},wild equine with stripes and an invoice,a.md\n" for n in range(6))
    )
    (docs / "b.md").write_text("A black and white horse of the African savanna.")
    Settings(weights={"lexical": 0.001}).save(tmp_path / "bad.toml")
    arguments = ["evaluate", docs, queries, "--settings", tmp_path / "bad.toml"]
    assert "worse than the leg 'lexical'" in run(*arguments).out
    run(*arguments, "--fail-on-regression", status=1)


def test_the_module_runs_as_a_command():
    assert b"evaluate" in subprocess.check_output([sys.executable, "-m", "hybrid_rrf", "--help"])
