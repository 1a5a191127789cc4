"""Every route samples as the server's chat endpoint does, and each row records how."""

import json

import pytest

from support import number_of, questions

pytestmark = pytest.mark.simulated


@pytest.fixture
def model(tmp_path, server):
    """The folder of a model whose generation_config.json the server's chat endpoint applies. It is not made yet."""
    server.model_path, server.sampling_defaults = str(tmp_path / "model"), "model"
    return tmp_path / "model"


def save(folder, name="generation_config.json", text='{"top_k": 20, "temperature": 0.6}'):
    folder.mkdir()
    (folder / name).write_text(text)
    return folder


def used(project, server, *flags):
    """The path and the top_k of a one-prompt job's last request, and what its row records of the model's defaults."""
    project.prompts(questions(1)).run(*flags)
    body = [body for body in server.bodies if number_of(body) == 0][-1]
    return body["path"], body.get("top_k"), json.loads(project.rows()[0]["sampling"]).get("model_defaults")


@pytest.mark.parametrize(("route", "request_"), [("auto", ("/generate", 20)), ("chat", ("/v1/chat/completions", None))])
def test_the_models_top_k_is_used_and_recorded_on_either_route(project, server, model, route, request_):
    save(model)
    assert used(project, server, "--ids-from", route) == (*request_, {"top_k": 20})


@pytest.mark.parametrize(
    "trouble",
    [
        "not JSON",
        "behind a router",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("on another machine", "--tokenizer lacks it")),
    ],
)
def test_chat_is_used_where_the_file_cannot_be_read(project, server, model, tmp_path, trouble):
    flags, recorded = (), "applied by the server"
    if trouble == "not JSON":
        save(model, text="{")
    elif trouble == "--tokenizer lacks it":
        flags = ("--tokenizer", save(tmp_path / "tokenizer", "tokenizer.json"))
    elif trouble == "behind a router":
        server.faults, recorded = {"no_info"}, None
    assert used(project, server, *flags) == ("/v1/chat/completions", None, recorded)


def test_a_copy_of_the_file_in_the_tokenizers_folder_serves(project, server, model, tmp_path):
    assert used(project, server, "--tokenizer", save(tmp_path / "copy")) == ("/generate", 20, {"top_k": 20})


def test_a_server_that_ignores_the_file_is_not_sent_its_values(project, server, model):
    save(model)
    server.sampling_defaults = "openai"
    assert used(project, server) == ("/generate", None, None)


def test_the_servers_preferred_sampling_which_chat_overrides_is_overridden(project, server):
    server.preferred_sampling = {"top_k": 3}
    assert used(project, server) == ("/generate", -1, None)


@pytest.mark.slow  # The probe imports transformers to try a local tokenizer.
def test_generate_is_refused_without_the_file_until_the_config_sets_its_values(project, server, model):
    said = project.prompts(questions(1)).run("--ids-from", "generate", code=3).err
    assert "generation_config.json cannot be read here" in said
    project.configure(extra_body={"top_k": 5, "min_p": 0, "repetition_penalty": 1})
    assert used(project, server, "--ids-from", "generate") == ("/generate", 5, None)


def test_a_truncated_row_that_records_the_models_defaults_is_continued(project, server, model):
    save(model)
    server.mean_tokens, server.spread = 300, 0
    used(project, server, "--max-tokens", 100)
    used(project, server, "--redo", "truncated")
    assert [len(body["continued"]) for body in server.bodies if number_of(body) == 0] == [0, 100]
