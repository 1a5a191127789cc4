"""What an export's card says about the origin of its rows, and what `--format messages` refuses."""

import json
import re

import pytest
import storing
from exporting import KEY, by_hand, export, generated, with_settings

from support import ROOT, command, dialogues, questions, write_jsonl


def sources(project, name="set", *flags):
    """The dataset, source, licence and number of conversations in each line of the card's table."""
    export(project, name, *flags)
    card = (project.folder / name / "README.md").read_text()
    return re.findall(r"^\| (\w+) \| (.*?) \| (.*?) \| (\d+) \|", card, re.M)


def test_each_source_keeps_its_licence_after_a_change_of_source(project):
    project.configure({"licence": "CC-BY-NC-4.0"}).prompts(questions(3)).run()
    write_jsonl(project.folder / "e.jsonl", questions(2, start=3))
    project.configure({"source": "e.jsonl", "licence": "MIT"}).run()
    both = [("d", "d.jsonl", "CC-BY-NC-4.0", "3"), ("d", "e.jsonl", "MIT", "2")]
    assert sources(project, "both", "--keep-superseded") == both
    assert sources(project, "new", "--drop-superseded") == both[1:]


def test_a_corrected_licence_covers_the_rows_that_are_still_in_the_source(project):
    project.configure({"licence": "MTI"}).prompts(questions(3)).run()
    project.configure({"licence": "MIT"}).prompts(questions(4, start=1)).run()
    expected = {("d", "d.jsonl", "MTI", "1"), ("d", "d.jsonl", "MIT", "4")}
    assert set(sources(project, "set", "--keep-superseded")) == expected


def test_an_input_file_does_not_get_the_licence_of_the_dataset_that_it_replaces(project):
    private = write_jsonl(project.folder / "private.jsonl", questions(3))
    project.configure({"licence": "Apache-2.0", "revision": "abc"}).run("--dataset", "d", "--input", private)
    assert sources(project) == [("d", "private.jsonl", "not stated", "3")]


def test_superseded_rows_of_an_earlier_release_are_not_given_the_latest_source(project):
    old = storing.copy_of_fixture("format2", project)
    assert ("chat", "not recorded", "not stated", "1") in sources(old, "set", "--keep-superseded")


@pytest.mark.parametrize("format", ["speculators", "specforge", "torchspec", "messages"])
def test_the_card_holds_no_path_of_the_machine(tmp_path, format):
    project = by_hand(tmp_path, tmp_path / "weights/my-model")
    printed = export(project, "set", "--format", format, "--target-vocab-size", 64).out
    card = (tmp_path / "set/README.md").read_text()
    assert (str(tmp_path) in printed, tmp_path.name in card, "my-model" in card) == (True, False, True)


def test_the_card_names_a_model_in_the_hubs_cache_by_its_id(tmp_path):
    export(by_hand(tmp_path, "/cache/hub/models--org--model/snapshots/0123abcd"), "set")
    assert "--verifier-name-or-path org/model " in (tmp_path / "set/README.md").read_text()


def test_the_card_masks_a_key_in_any_name(tmp_path):
    project = by_hand(tmp_path, "m")
    with with_settings(project) as settings:
        settings.identities[0]["weight_version"] = f"pulled with {KEY}"
    export(project, "set")
    assert "pulled with [secret]" in (tmp_path / "set/README.md").read_text()


KEEPS_LAST = "{% for m in messages %}{{ m.reasoning_content if loop.last }}{{ m.content }}{% endfor %}"
KEEPS_ALL = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("model", "template", "code"),
    [
        ("moonshotai/Kimi-K2.6", None, 2),
        ("toy", (ROOT / "lab/toy_template.jinja").read_text(), 2),
        ("Kimi-K2.5-with-another-template", KEEPS_ALL, 0),
        ("unknown", None, 0),
    ],
    ids=["by name", "by its template", "the template decides", "unknown"],
)
def test_messages_are_refused_if_the_template_would_drop_the_reasoning(tmp_path, model, template, code):
    if template:
        (model := tmp_path / model).mkdir()
        (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    project = by_hand(tmp_path, model)
    assert ("--force" in export(project, "set", "--format", "messages", code=code).err) == bool(code)
    export(project, "forced", "--format", "messages", "--force")


def test_a_template_that_keeps_only_the_last_reasoning_is_refused_for_dialogues_alone(tmp_path):
    (tmp_path / "chat_template.jinja").write_text(KEEPS_LAST)
    project = generated(tmp_path, {"single": questions(1), "dialogue": dialogues(1)})
    with with_settings(project) as settings:
        settings.identities[0]["model_path"] = str(tmp_path)
    export(project, "one", "--format", "messages", "--dataset", "single")
    assert "--force" in export(project, "both", "--format", "messages", code=2).err


@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "--draft-vocab-size", 10**12),
        ("export", "--format", "specforge", "--target-vocab-size", 10**12),
        ("export", "--max-length", 10**400),
        ("report", "--max-length", 10**20),
    ],
    ids=lambda arguments: " ".join(arguments[:-1]),
)
def test_an_absurd_number_is_refused_with_its_range(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    result = command(*arguments, "--out", by_hand(tmp_path, "m").out)
    assert (result.code, "is not a whole number from" in result.err) == (2, True)


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    project, page = by_hand(tmp_path, "m"), tmp_path / "report.html"
    assert project("report", "--to", page).code == project("report", "--to", page).code == 0
    page.write_text("<title>Coverage</title>")
    result = project("report", "--to", page)
    assert (result.code, "not a report of this pipeline" in result.err) == (2, True)
    assert page.read_text() == "<title>Coverage</title>"
