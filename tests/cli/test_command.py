import json
import subprocess
import sys

import pytest

from hybrid_rrf import NOTICE, HybridIndex, Settings
from hybrid_rrf.cli.main import main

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


def test_a_folder_that_turns_up_empty_does_not_empty_the_index(docs, run, tmp_path):
    (docs / "a.md").write_text(PAGE)
    run("index", docs, tmp_path / "index", "--model", "none")
    (docs / "a.md").unlink()
    run("index", docs, tmp_path / "index", status=2)
    assert len(HybridIndex(tmp_path / "index")) == 1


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
    assert "such as 'q.csv', are neither" in out
    assert "No leg found any label" in err


def test_an_unreadable_file_is_named_and_stops_nothing(docs, run):
    (docs / "good.md").write_text(PAGE)
    (docs / "legacy.txt").write_bytes("gasket café".encode("cp1252"))
    (docs / "broken.jsonl").write_text('{"text": "x"}\n{')
    (docs / "half.jsonl").write_text('{"text": "\\ud800"}')
    (docs / "link.md").symlink_to("nowhere")
    out, err = run("search", docs, "gasket", "--model", "none")
    assert "good.md" in out
    assert all(
        name in err for name in ("legacy.txt", "broken.jsonl, line 2", "half.jsonl", "link.md")
    )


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
