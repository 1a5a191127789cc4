"""The files that users bring."""

import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from pipeline.config import Config
from pipeline.errors import UsageError
from pipeline.prompts import readers
from pipeline.prompts.loading import Census, load_prompts

TEXTS = ["One, two; three", 'Say "é"\nand\u2028more', "2024-01-01"]
ROWS = [{"prompt": text} for text in TEXTS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES).encode()
CELLS = ['"' + text.replace('"', '""') + '"' for text in TEXTS]


def load(source):
    census = Census()
    return list(load_prompts(Config().for_input(str(source)), census)), census


def texts_in(source):
    return [prompt.exchanges[0].messages[-1]["content"] for prompt in load(source)[0]]


def written(write):
    sink = pa.BufferOutputStream()
    write(sink, pa.Table.from_pylist(ROWS))
    return sink.getvalue().to_pybytes()


def arrow(new):
    def write(sink, table):
        with new(sink, table.schema) as writer:
            writer.write_table(table)

    return written(write)


FILES = {
    "plain.jsonl": JSONL,
    "windows.JSONL": b"\xef\xbb\xbf" + b"\r\n\r\n".join(line.encode() for line in LINES) + b"\r\n",
    "keys.jsonl": JSONL.replace(b"prompt", b"Question"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": b"\n" + json.dumps(ROWS, indent=2).encode(),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "a.jsonl.zst": zstandard.compress(JSONL),
    "a.parquet": written(lambda sink, table: pq.write_table(table, sink)),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "comma.csv": "\n".join(["id,prompt", *(f"1,{cell}" for cell in CELLS)]).encode(),
    "excel.csv": "\n".join(["My prompts;;", "", "ID; Prompt ;", *(f"1;{cell};" for cell in CELLS), ";;"])
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "one column.csv": "\n".join(["prompt", TEXTS[0], *CELLS[1:]]).encode(),
    "typed.csv": "\n".join(['id, "prompt"', *(f"1, {cell}" for cell in CELLS)]).encode(),
    "tabs.tsv": "\n".join(["id\tprompt", *(f"1\t{cell}" for cell in CELLS)]).encode(),
    "odd [name] $(x)::y.jsonl": JSONL,
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_in(tmp_path / name) == TEXTS
    assert not load(tmp_path / name)[1].skipped


def test_a_folder_or_a_glob_is_read_whole(tmp_path):
    (tmp_path / "deep").mkdir()
    for name, line in zip(("a.jsonl", "b.json", "deep/c.jsonl"), LINES, strict=True):
        (tmp_path / name).write_text(line)
    (tmp_path / "README.md").write_text("not data")
    assert texts_in(tmp_path) == TEXTS
    assert texts_in(tmp_path / "**/*.jsonl") == TEXTS[::2]


def test_a_local_copy_of_a_hub_data_set_gives_only_its_split(tmp_path):
    for name, line in zip(("train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"), LINES, strict=False):
        (tmp_path / name).write_text(line)
    assert texts_in(tmp_path) == TEXTS[:1]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_large_file_is_read_across_its_blocks(tmp_path, indent):
    rows = [{"prompt": f"{n} " + "é]{" * (n % 900)} for n in range(3000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert texts_in(tmp_path / "a.json") == texts_in(tmp_path / "a.jsonl") == [row["prompt"] for row in rows]


def test_a_bad_row_is_skipped_with_its_line_and_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROW", 100_000)
    deep = json.loads("[" * 100 + "]" * 100)
    bad = {
        "not valid JSON": '{"prompt": "cut',
        "not an object": "5",
        "no known column": '{"other": "x"}',
        "no user message": '{"prompt": "  "}',
        "content is not text (image_url)": json.dumps(
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
        ),
        "unknown role 'narrator'": json.dumps({"messages": [{"role": "narrator", "content": "x"}]}),
        "not valid Unicode": '{"prompt": "\\ud83d"}',
        "nested more than 64": json.dumps({"prompt": "x", "tools": [{"name": "f", "parameters": deep}]}),
        "longer than": json.dumps({"prompt": "x" * 300_000}),
    }
    (tmp_path / "a.jsonl").write_text("\n".join([LINES[0], *bad.values(), LINES[2]]))
    prompts, census = load(tmp_path / "a.jsonl")
    assert len(prompts) == 2
    for number, (reason, line) in enumerate(zip(bad, census.lines(), strict=True), 2):
        assert reason in line
        assert line.endswith(f"(line {number})")


def test_a_csv_row_with_a_stray_comma_is_skipped_and_not_cut(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt\n1,One\n2,Two, please\n3,Three\n")
    assert texts_in(tmp_path / "a.csv") == ["One", "Three"]
    assert "(line 3)" in load(tmp_path / "a.csv")[1].lines()[0]


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.jsonl", b'{"title": "x", "body": "y"}', "Its columns are: 'title', 'body'"),
        ("a.csv", b"title;body\nx;y", "Its columns are: 'title', 'body'"),
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl", JSONL.decode().encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", "prompt\nHello".encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", "prompt\nCafé".encode("cp1252"), "not UTF-8"),
        ("a.json", b'[\n{"prompt": "x"},\n{"prompt": oops}]', "starts at line 3"),
        ("a.json", b'[{"prompt": "x"},', "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-20], "Check that it is whole"),
        ("a.parquet", b"not parquet", "is what its name says"),
        ("a.xlsx", b"PK", "Save it as .jsonl"),
    ],
)
def test_a_file_with_nothing_usable_names_the_cause(tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError) as error:
        load(tmp_path / name)
    assert said in str(error.value)


def test_no_reader_alters_a_tool_schema(tmp_path):
    tools = [
        {"name": "f", "parameters": {"a": {"default": "2024-01-01"}}},
        {"name": "g", "parameters": {"b": {"max": 3}}},
    ]
    rows = [{"prompt": "x", "tools": [tool]} for tool in tools]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [json.loads(prompt.tools)[0]["function"] for prompt in load(tmp_path / "a.parquet")[0]] == tools
    Path(tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "x", "tools": [{"name": "f", "max": 2**70}]}))
    assert str(2**70) in load(tmp_path / "a.jsonl")[0][0].tools
