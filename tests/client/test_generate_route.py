"""Exact ids through /generate, on real SGLang."""

import json
import shutil

import pytest

from lab import real
from support import Project, command, weather

pytestmark = pytest.mark.slow
ROWS = [
    {"prompt": "What is 2 plus 3?"},
    {"turns": ["Say cat.", "What is 1 plus 1?"]},
    weather("Oslo", then="Say dog."),
    weather("Paris", "Lima"),
    {"prompt": "What is 1 plus 2?", "tools": [{"parameters": {"type": "dict"}, "name": "é", "description": "<b>"}]},
]
SAME = ("input_ids", "loss_mask", "reasoning", "content", "tool_calls", "finish_reason", "reasoning_tokens")


def stored(folder, url, *flags, **generation):
    folder.mkdir()
    project = Project(folder, url).configure(temperature=0, max_tokens=96, **generation).prompts(ROWS)
    said = project.run("--concurrency", 1, *flags).err
    return said, {row["id"]: [row[name] for name in SAME] for row in project.rows()}


@pytest.mark.parametrize("reasoning", ["required", "none"])
def test_at_temperature_0_generate_and_chat_store_the_same_rows(tmp_path, sglang, reasoning):
    _, chat = stored(tmp_path / "chat", sglang, "--stream", "off", reasoning=reasoning)
    flags = ("--ids-from", "generate", "--tokenizer", real.toy_model())
    said, generated = stored(tmp_path / "generate", sglang, *flags, reasoning=reasoning)
    assert "token ids from /generate" in said
    assert generated == chat
    assert sum(bool(row[SAME.index("tool_calls")]) for row in chat.values()) == 2


def test_behind_sglang_router_the_probe_chooses_generate(tmp_path, sglang):
    with real.router("sglang-router", sglang) as url:
        said, routed = stored(tmp_path / "routed", url)
    assert "token ids from /generate" in said
    assert routed == stored(tmp_path / "chat", sglang, "--stream", "off")[1]


def doctor(sglang, tokenizer, *flags):
    return command("doctor", "--base-url", sglang, "--ids-from", "generate", "--tokenizer", tokenizer, *flags)


def test_a_tokenizer_that_renders_differently_is_refused(tmp_path, sglang):
    copy = shutil.copytree(real.toy_model(), tmp_path / "copy")
    (copy / "chat_template.jinja").write_text("Hello" + (copy / "chat_template.jinja").read_text())
    result = doctor(sglang, copy)
    assert (result.code, "pass --tokenizer with the tokenizer and the chat template" in result.out) == (3, True)
    assert "cannot be loaded here" in doctor(sglang, tmp_path / "missing").out


def test_a_tokenizer_that_gives_other_ids_of_the_same_length_is_refused(tmp_path, sglang):
    copy = shutil.copytree(real.toy_model(), tmp_path / "copy")
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["?"], vocabulary["."] = vocabulary["."], vocabulary["?"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "as other ids than the server" in doctor(sglang, copy).out
    with real.router("sglang-router", sglang) as url:  # its chat gives only counts
        assert "reads the server's token ids as other text" in doctor(url, copy).out


def test_a_tokenizers_own_code_runs_only_with_the_flag(tmp_path, sglang):
    copy, mark = shutil.copytree(real.toy_model(), tmp_path / "copy"), tmp_path / "ran"
    (copy / "config.json").unlink()
    own = f"import transformers as t\nopen({str(mark)!r}, 'w').close()\nclass Own(t.PreTrainedTokenizerFast): pass\n"
    (copy / "own.py").write_text(own)
    settings = json.loads((copy / "tokenizer_config.json").read_text())
    settings.update(tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    (copy / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "pass --trust-remote-code" in doctor(sglang, copy).out
    assert not mark.exists()
    assert doctor(sglang, copy, "--trust-remote-code").code == 0
    assert mark.exists()
