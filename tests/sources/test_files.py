"""The files that users bring."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import zstandard

from pipeline.core.config import Config
from pipeline.core.errors import UsageError
from pipeline.sources import size_limits
from pipeline.sources.census import Census
from pipeline.sources.loading import load_prompts
from support import questions

TEXTS = ["One, two; three", 'Say "é"\nand\u2028more', "2024-01-01"]
ROWS = [{"prompt": text} for text in TEXTS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES).encode()
CELLS = ['"' + text.replace('"', '""') + '"' for text in TEXTS]


def load(source, **keys):
    census = Census()
    return list(load_prompts(Config().for_input(str(source)).model_copy(update=keys), census)), census


def texts_in(source, **keys):
    return [prompt.exchanges[0].messages[-1]["content"] for prompt in load(source, **keys)[0]]


def written(write):
    sink = pa.BufferOutputStream()
    write(sink, pa.Table.from_pylist(ROWS))
    return sink.getvalue().to_pybytes()


def arrow(new):
    def write(sink, table):
        with new(sink, table.schema) as writer:
            writer.write_table(table)

    return written(write)


def zipped(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return sink.getvalue()


FILES = {
    "a.jsonl.zip": zipped({"a/": b"", "a/a.jsonl": JSONL, "__MACOSX/._a.jsonl": b"\0"}),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "two frames.jsonl.zst": zstandard.compress(JSONL[:30]) + zstandard.compress(JSONL[30:]),
    "array.txt": json.dumps(ROWS).encode(),
    "lines.txt": JSONL,
    "title that is a key.csv": "\n".join(["Prompt,", "id,prompt", *(f"1,{cell}" for cell in CELLS)]).encode(),
    "fenced.csv": "\n".join(["```csv", "prompt", *CELLS, "```"]).encode(),
    "dated.csv": "\n".join(["Exported by,Ann", "", "id,prompt", *(f"1,{cell}" for cell in CELLS)]).encode(),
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


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 1])
def test_a_large_file_is_read_across_its_blocks(tmp_path, indent):
    rows = [{"prompt": f"{n} " + "é]{" * (n % 900)} for n in range(3000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert texts_in(tmp_path / "a.json") == texts_in(tmp_path / "a.jsonl") == [row["prompt"] for row in rows]


def test_a_bad_row_is_skipped_with_its_line_and_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_ROW", 100_000)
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
        ("a.json", b'// exported\n[\n  "x",\n  "y"\n]', "line 2 has other text above it"),
        ("a.json", b'[{"prompt": "x"},', "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL, mtime=0)[:-20], "Check that it is whole"),
        ("a.jsonl.zip", zipped({}), "it is empty"),
        ("a.jsonl.zip", zipped({"a.jsonl": JSONL, "b.jsonl": JSONL}), "holds 2 files (['a.jsonl', 'b.jsonl']). Unpack"),
        ("a.jsonl", JSONL + b'\n{"prompt": "Caf\xe9"}', "not UTF-8"),
        ("a.csv", b'id,prompt\n1,One\n2,"Two\n3,Three\n4,Four', "a quote in the row at line 3 is not closed"),
        ("a.parquet", b"not parquet", "is what its name says"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.docx", b"PK", "Convert it to JSONL"),
    ],
)
def test_a_file_with_nothing_usable_names_the_cause(tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError) as error:
        load(tmp_path / name)
    assert said in str(error.value)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.jsonl.zst", "a.jsonl.zip"])
def test_an_archive_that_is_cut_anywhere_is_refused(tmp_path, name):
    for length in range(1, len(FILES[name]), 7):
        (tmp_path / name).write_bytes(FILES[name][:length])
        with pytest.raises(UsageError, match="Check that it is whole"):
            load(tmp_path / name)


@pytest.mark.parametrize("name", ["more.xlsx", "more.zip", "more.feather", "a.jsonl.1"])
def test_a_data_file_in_a_folder_that_cannot_be_read_is_named(tmp_path, name):
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    (tmp_path / name).write_bytes(b"PK")
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(UsageError, match=f"{name} is not a kind of file that can be read"):
            load(source)


def test_a_spreadsheet_is_no_obstacle_once_it_is_saved_as_csv(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(b"PK")
    (tmp_path / "a.csv").write_bytes(FILES["comma.csv"])
    assert texts_in(tmp_path) == TEXTS


@pytest.mark.parametrize("source", ["in/loop.jsonl", "in", "in/*"])
def test_a_symlink_loop_is_named(project, source):
    (project.folder / "in").mkdir()
    (project.folder / "in/a.jsonl").write_bytes(JSONL)
    (project.folder / "in/loop.jsonl").symlink_to("loop.jsonl")
    said = project.configure({"source": source}).run("--dry-run", code=2).err
    assert "loop.jsonl is a link that leads to no file" in said


def test_a_folder_leaves_out_an_out_and_a_measurement_inside_it(tmp_path):
    (tmp_path / "out/d").mkdir(parents=True)
    (tmp_path / "out/d/.dataset").touch()
    (tmp_path / "out/d/rejects.jsonl").write_text('{"prompt": "Ours"}')
    (tmp_path / "before.json").write_text('{"accept_length": 2.5, "prompt": "Ours"}')
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    assert texts_in(tmp_path) == TEXTS


def test_a_source_under_an_unknown_users_home_is_reported_as_missing():
    with pytest.raises(UsageError, match="does not exist"):
        texts_in("~nosuchuser/a.jsonl")


@pytest.mark.slow
def test_a_folder_or_a_glob_leaves_out_what_the_pipeline_wrote_there(project):
    data = project.folder / "data"
    project.out = data / "out"
    (data / "planned/d").mkdir(parents=True)  # an OUT that no server has written to yet
    (data / "planned/d/.dataset").touch()
    (data / "planned/exclusions.json").write_text('{"sets": []}')
    project.prompts(questions(6)).run()
    assert project("export", "--to", data / "train", "--holdout", 2).code == 0
    assert project("export", "--to", data / "chats", "--format", "messages", "--force").code == 0
    (data / "chats/export.json").unlink()  # as an earlier release left it
    (data / "drafter").mkdir()
    (data / "drafter/config.json").write_text('{"architectures": ["LlamaForCausalLMEagle3"]}')
    (data / "before.json").write_text('{"accept_length": 2.5, "prompts": {"count": 2}}')
    (data / "mine").mkdir()
    (data / "mine/README.md").write_text("# My prompts")
    (data / "mine/a.jsonl").write_bytes(JSONL)
    for source in (data, data / "*", data / "**/*.json*"):
        assert texts_in(source) == TEXTS
        assert not load(source)[1].skipped
    assert len(texts_in(data / "train/holdout.jsonl")) == 2
    assert len(texts_in(data / "chats/train*.jsonl")) == 4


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


@pytest.fixture
def hub_copy(tmp_path):
    for name in ("math/train", "math/test", "code/train", "code/test"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}-00000-of-00001.jsonl").write_text(json.dumps({"prompt": name}))
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "texts"),
    [
        ({"subset": "math"}, ["math/train"]),
        ({"subset": "default", "split": "test"}, ["code/test", "math/test"]),
        ({"data_files": ("code/*", "math/test-00000-of-00001.jsonl")}, ["code/test", "code/train", "math/test"]),
    ],
)
def test_subset_split_and_data_files_choose_among_a_folders_files(hub_copy, keys, texts):
    assert texts_in(hub_copy, **keys) == texts


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"split": "trian"}, "no split named trian. Did you mean train?"),
        ({"subset": "maths"}, "no subset named maths. Did you mean math?"),
        ({"data_files": "math/train.jsonl"}, "Did you mean math/train-00000-of-00001.jsonl?"),
    ],
)
def test_a_wrong_split_or_subset_of_a_folder_is_refused_with_the_names_that_exist(project, hub_copy, keys, said):
    assert said in project.configure({"source": str(hub_copy), **keys}).run(code=2).err


def test_the_default_split_never_means_several_other_splits(tmp_path):
    for name in ("train_sft", "test_sft"):
        (tmp_path / f"{name}-00000-of-00001.jsonl").write_bytes(JSONL)
    with pytest.raises(UsageError, match=r"no split named train\. Did you mean train_sft"):
        load(tmp_path)


def test_text_files_in_a_folder_are_prompts_only_where_it_has_no_other_data(tmp_path):
    (tmp_path / "notes.txt").write_text("One")
    assert texts_in(tmp_path) == ["One"]
    (tmp_path / "a.jsonl").write_bytes(JSONL)
    assert texts_in(tmp_path) == TEXTS


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), [text])


def in_one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


KB = 1 << 10
POOLS = []  # a memory pool must outlive its buffers
EXPANDING = {
    "one long text": lambda: pa.array(["x" * 8000 * KB]),
    "a repeated text": lambda: repeated("x" * 60 * KB, 250),
    "many rows": lambda: repeated("x", 500_000),
    "a long list": lambda: in_one_list(pa.array(np.zeros(500_000, np.int8))),
    "a repeated text in a list": lambda: in_one_list(repeated("x" * 60 * KB, 250)),
    "a repeated text in a struct": lambda: in_one_list(pa.StructArray.from_arrays([repeated("x" * 60 * KB, 250)], "t")),
}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(size_limits, "ALWAYS_ALLOWED", 1000 * KB)
    monkeypatch.setattr(size_limits, "MAX_EXPANSION", 50)


def assert_refused_before_it_expands(path):
    pool, default = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"expands to more than .* which is the limit"):
            load(path)
        assert pool.max_memory() + tracemalloc.get_traced_memory()[1] < 6000 * KB
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)


@pytest.mark.parametrize("kind", ["parquet", "stream.arrow", "file.arrow"])
@pytest.mark.parametrize("content", EXPANDING)
def test_a_small_file_that_expands_hugely_is_refused(tmp_path, small_limits, kind, content):
    table, path = pa.table({"prompt": EXPANDING[content]()}), tmp_path / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(table, path, compression="zstd", store_schema=False)
    else:
        new = pa.ipc.new_stream if kind == "stream.arrow" else pa.ipc.new_file
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
    assert_refused_before_it_expands(path)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst", "a.txt.zst"])
def test_compressed_text_that_expands_hugely_is_refused(tmp_path, small_limits, name):
    (tmp_path / name).write_bytes(zstandard.compress(b"[" * (name == "a.json.zst") + b"\n" * 20_000 * KB))
    assert_refused_before_it_expands(tmp_path / name)


def test_a_parquet_row_past_the_limit_is_skipped_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_ROW", 10_000)
    pq.write_table(pa.table({"prompt": ["One", "x" * 20_000, "Two"]}), tmp_path / "a.parquet")
    assert texts_in(tmp_path / "a.parquet") == ["One", "Two"]
    assert load(tmp_path / "a.parquet")[1].lines()[0].endswith("characters (row 2)")


def test_every_arrow_type_is_read(tmp_path):
    columns = {
        "prompt": pa.array(TEXTS, pa.string_view()),
        "runs": pc.run_end_encode(pa.array(["a", "a", "b"])),
        "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "fixed": pa.array([[1], [2], None], pa.list_(pa.int8(), 1)),
        "views": pa.array([[1], [2], None], pa.list_view(pa.int8())),
        "json": pa.array(["{}", "[]", None], pa.json_()),
        "numbers": pa.array([1, None, 1]).dictionary_encode(),
        "nothing": pa.nulls(3),
    }
    with pa.ipc.new_file(tmp_path / "a.arrow", pa.table(columns).schema) as writer:
        writer.write_table(pa.table(columns))
    (text, *_) = texts_in(tmp_path / "a.arrow", template="|".join(f"{{{name}}}" for name in columns))
    assert text == f"{TEXTS[0]}|a|('a', 1)|1|1|{{}}|1|"
