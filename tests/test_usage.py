"""A mistake gets one clear line."""

import pytest

from pipeline.core.config import PACKAGED, load_config
from support import command, questions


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
        ("- a list", "must be a mapping"),
        ("", "lists no datasets"),
    ],
)
def test_a_mistake_in_the_config(project, config, said):
    project.prompts(questions(1)).config.write_text(config)
    assert_one_line(command("run", *project.flags("--dry-run")), said)


@pytest.mark.parametrize("name", ["validate", "status", "export", "report"])
def test_an_out_that_holds_nothing(tmp_path, name):
    assert_one_line(command(name, "--out", tmp_path / "nothing"), "There are no datasets in")


def test_a_dataset_overrides_only_the_generation_keys_that_it_names(project):
    project.configure({"generation": {"top_p": 0.5}}, max_tokens=9, top_p=0.7)
    generation = load_config(project.config).datasets["d"].generation
    assert (generation.max_tokens, generation.top_p) == (9, 0.5)


def test_the_shipped_config_has_88000_prompts_from_eight_licensed_sources():
    datasets = load_config(PACKAGED).datasets.values()
    assert (len(datasets), sum(dataset.count for dataset in datasets)) == (8, 88_000)
    assert "not stated" not in {dataset.licence for dataset in datasets}
