"""A mistake gets one clear line."""

import json

import pytest

from pipeline.core.config import PACKAGED, load_config
from support import Project, command, questions

SET_BY_LOADER = ("name", "base", "config")


def assert_one_line(result, said):
    assert (result.code, len(result.text.splitlines())) == (2, 1), result.text
    assert said in result.err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--dataset", "B1_glave"], "Did you mean B1_glaive?"),
        (["--base-url", "localhost:30000"], "Write it as http://HOST:PORT"),
        (["--base-url", "http://127.0.0.1:3000o"], "is not a server URL"),
        (["--base-url", "http://me:secret@127.0.0.1"], "Put the key in OPENAI_API_KEY"),
        (["--limit", "0"], "whole number of 1 or more"),
        (["--concurrency", "many"], "whole number"),
        (["--rank", "1"], "go together"),
        (["--rank", "2", "--world-size", "2"], "count from 0"),
        (["--config", "missing.yaml"], "Cannot read the config"),
        (["--input", "missing.jsonl"], "does not exist"),
        (["--input", "x.jsonl", "--dataset", "../up"], "cannot name a dataset's folder"),
        (["--max-tokens", "1048577"], "--max-tokens may be 1,048,576 at most"),
        (["--datset", "x"], "unrecognized arguments"),
    ],
)
def test_a_mistyped_flag(tmp_path, monkeypatch, flags, said):
    monkeypatch.chdir(tmp_path)
    assert_one_line(command("run", "--dry-run", *flags), said)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("generation: {max_token: 5}", "unknown key generation.max_token. Did you mean max_tokens?"),
        ("datasets: {d: {sorce: x}}", "Did you mean source?"),
        ("datasets: {d: {count: 5}}", "datasets.d.source is missing"),
        ("datasets: {d: {source: x, turns: some}}", "'all', 'first', 'last' or 'random'"),
        ("datasets: {d: {source: d.jsonl, format: glave}}", "Did you mean glaive?"),
        ("datasets:\n  d: {source: x}\n  d: {source: y}", "line 3: d is given twice"),
        ("generation: {max_tokens: lots}", "but it is 'lots'"),
        ("generation: {extra_body: {stream: true}}", "the pipeline sets stream itself"),
        ("generation: {extra_body: {chat_template_kwargs: {thinking: false}}}", "contradicts"),
        ("server:\n\tbase_url: x", "line 2"),
        ("generation: {max_tokens: 1000000000}", "less than or equal to 1048576"),
        ("datasets: {d: {source: d.jsonl, samples: 1000000000}}", "more than 10,000,000 conversations"),
        ("datasets: {d: {source: d.jsonl, count: 100000000000000000000}}", "should be less than"),
        ("datasets: {d: {source: d.jsonl, system: ' '}}", "set `drop_system: true`"),
        ('datasets: {d: {source: d.jsonl, system: "\\ud83d"}}', "datasets.d.system"),
        ("server:\n  base_url:\N{NO-BREAK SPACE}x\n  stream: auto", "no-break spaces"),
        ("path: x", "unknown key path. Choose from: server,"),
        *((f"datasets: {{d: {{source: x, {key}: x}}}}", f"unknown key datasets.d.{key}.") for key in SET_BY_LOADER),
        ("datasets: {server: {source: x, cont: 1}}", "Did you mean count?"),
        ("generation: {max_tokens:100}", "Put a space after each colon"),
        ("generation: {temperature: 0,7}", "write numbers without commas"),
        ("datasets: {d: {source: d.jsonl, count: 10,000}}", "write numbers without commas"),
        ("generation: {temperature: off}", "expected a number"),
        ("datasets: {d: {source: x, subset: no}}", "Put it in quotes"),
        ("variants: {share: 1}", "must be a list"),
        ("generation: {extra_body: {seed: 99999999999999999999999}}", "can be sent as JSON"),
        ("datasets: {d: {source: d.jsonl, seed: 99999999999999999999999}}", "datasets.d.seed"),
        ('datasets: {d: {source: d.jsonl, licence: "\\ud83d"}}', "datasets.d.licence"),
        pytest.param("samples: 0x" + "f" * 5000, "far too large", id="thousands of digits"),
        ("{exclude: ~no-such-user/x, datasets: {d: {source: d.jsonl}}}", "does not exist"),
        ("samples: !!bool maybe", "is not YAML"),
        ("- a list", "must be a mapping"),
        ("", "lists no datasets"),
    ],
)
def test_a_mistake_in_the_config(tmp_path, config, said):
    project = Project(tmp_path, "http://127.0.0.1:30000")  # a dry run does not connect to it
    project.prompts(questions(1)).config.write_text(config)
    assert_one_line(command("run", *project.flags("--dry-run")), said)


def nested(level):
    """Nine levels, each of which holds the one before it nine times."""
    lines = (f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 10))
    return "\n".join(["a0: &a0 {k: v}", *lines])


SHARED = "generation: {extra_body: {a: &a %s, b: [%s]}}\n" % ("x" * 1000, "*a," * 100)  # noqa: UP031
TOO_LARGE = {
    "aliases": nested("[{}]"),
    "merges": nested("{{<<: [{}]}}"),
    "a cycle": "generation: {extra_body: {a: &a [*a]}}",
    "inherited": SHARED + f"datasets: {json.dumps({f'd{n}': {'source': 'x'} for n in range(20)})}",
    "a data file": '{"prompt": "Question"}\n' * 50_000,
}


@pytest.mark.slow
@pytest.mark.parametrize("config", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_config_that_is_too_large_once_written_out_is_refused(tmp_path, config):
    (tmp_path / "c.yaml").write_text(config)
    assert_one_line(command("run", "--dry-run", "--config", tmp_path / "c.yaml"), "may have 1,000,000 characters")


def test_aliases_and_merges_of_an_ordinary_size_work(tmp_path):
    (tmp_path / "c.yaml").write_text("datasets:\n  a: &a {source: x, count: 5}\n  b: {<<: *a, source: y}")
    assert [(one.source, one.count) for one in load_config(tmp_path / "c.yaml").select(None)] == [("x", 5), ("y", 5)]


def test_a_datasets_text_stays_as_typed_and_an_empty_key_gets_its_default(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "datasets: {d: {source: x, revision: 0123456, subset: 1.10, count: , split: 2024-01-01}}"
    )
    dataset = load_config(tmp_path / "c.yaml").datasets["d"]
    assert (dataset.revision, dataset.subset, dataset.split, dataset.count) == ("0123456", "1.10", "2024-01-01", None)


@pytest.mark.parametrize("samples", [10**9, pytest.param(10**6, marks=pytest.mark.slow)])
def test_too_many_samples_are_refused_and_not_recorded(project, server, samples):
    said = project.prompts(questions(11)).run("--samples", samples, code=2).err
    assert ("more than 10,000,000 conversations" in said, server.bodies) == (True, [])
    assert project.status().get("pending", 0) == 0


@pytest.mark.parametrize("name", ["validate", "status", "export", "report"])
def test_an_out_that_holds_nothing(tmp_path, name):
    assert_one_line(command(name, "--out", tmp_path / "nothing"), "There are no datasets in")


def test_a_dataset_overrides_only_the_generation_keys_that_it_names(project):
    project.configure({"generation": {"top_p": 0.5}}, max_tokens=9, top_p=0.7)
    generation = load_config(project.config).datasets["d"].generation
    assert (generation.max_tokens, generation.top_p) == (9, 0.5)


def test_a_dataset_adds_its_own_exclude_to_the_top_level_one(tmp_path):
    (tmp_path / "c.yaml").write_text("exclude: a.jsonl\ndatasets: {d: {source: x, exclude: [b.jsonl]}}")
    excluded = load_config(tmp_path / "c.yaml").datasets["d"].exclude
    assert excluded == (str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl"))


def test_the_shipped_config_has_88000_prompts_from_eight_licensed_sources():
    datasets = load_config(PACKAGED).datasets.values()
    assert (len(datasets), sum(dataset.count for dataset in datasets)) == (8, 88_000)
    assert "not stated" not in {dataset.licence for dataset in datasets}


@pytest.mark.parametrize(
    "words", [("run", "--input"), ("run", "--exclude"), ("run", "--out"), ("export", "--out"), ("export", "--to")]
)
def test_a_symlink_loop_is_refused_by_name(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.jsonl").symlink_to("loop.jsonl")
    result = command(*words, "loop.jsonl")
    assert (result.code, "loop.jsonl" in result.err, "link" in result.err) == (2, True, True)
