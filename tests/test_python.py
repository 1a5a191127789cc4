"""The names that `import pipeline` offers, and `main(argv)` in a notebook."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from storing import copy_of_fixture

import pipeline
from pipeline import run
from pipeline.planning.counts import count
from pipeline.store.layout import Folder
from support import Project, command, flip, meanwhile, on_prompts, questions, until


@pytest.fixture
def stored(tmp_path):
    return copy_of_fixture("format2", Project(tmp_path))


def test_importing_it_loads_nothing_heavy_and_offers_three_names():
    script = "import sys, pipeline; print(dir(pipeline), {'numpy', 'pyarrow', 'pydantic'} & set(sys.modules))"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said == "['PipelineError', '__version__', 'check_reply', 'open'] set()\n"


def test_it_reads_in_the_shapes_of_status_export_and_rejects(stored):
    out = pipeline.open(str(stored.out))
    assert out.status()["datasets"] == json.loads(stored("status", "--json").out)["datasets"]
    assert out.status().keys() == json.loads(stored("status", "--json").out).keys()
    stored("export", "--format", "messages", "--keep-superseded", "--to", stored.folder / "export")
    exported = [json.loads(line) for line in (stored.folder / "export/train.jsonl").read_text().splitlines()]
    conversations = {one["id"]: one for one in out.conversations("chat")}
    assert [conversations[one["id"]] for one in exported] == [{**one, "ending": "complete"} for one in exported]
    assert (len(exported), [one["ending"] for one in conversations.values()].count("truncated")) == (4, 2)
    (with_tools,) = out.conversations("tools")
    assert with_tools["tools"][0]["function"]["name"] == "get_weather"
    lines = (stored.out / "chat/rejects.jsonl").read_text().splitlines()
    assert list(out.rejects()) == [{"dataset": "chat", **json.loads(line)} for line in lines]


def test_a_wrong_folder_a_wrong_name_and_a_damaged_row_raise_pipeline_error(stored):
    with pytest.raises(pipeline.PipelineError, match="no datasets"):
        pipeline.open(stored.folder / "nothing")
    with pytest.raises(pipeline.PipelineError, match="Did you mean chat"):
        pipeline.open(stored.out).conversations("chta")
    shard = next(stored.out.glob("chat/shards/*.arrow"))
    flip(shard, shard.read_bytes().index(b"Question"))
    with pytest.raises(pipeline.PipelineError, match="is damaged"):
        list(pipeline.open(stored.out).conversations())


def call(arguments):
    return [{"type": "function", "function": {"name": "f", "arguments": arguments}}]


@pytest.mark.parametrize(
    ("reasoning", "content", "more", "reason"),
    [
        ("Two and three.", "Five.", {}, None),
        (None, "Two and three.</think>Five.", {}, "unsplit_reasoning"),
        (None, "Five.", {"thinking": False}, None),
        ("Two and", None, {}, "empty_answer"),
        ("Two and", None, {"finish_reason": "length"}, None),
        ("Two and three.", "Five.", {"finish_reason": "abort"}, "aborted"),
        ("Ask.", None, {"tool_calls": call("{}")}, None),
        ("Ask.", None, {"tool_calls": call("{")}, "bad_tool_arguments"),
        ("Copy it.", "\ufffd" * 9, {}, "garbage"),
        ("Copy it.", "\ufffd" * 9, {"prompt": "Copy " + "\ufffd" * 9}, None),
    ],
)
def test_check_reply_gives_the_name_of_the_broken_rule(reasoning, content, more, reason):
    assert repr(pipeline.check_reply(reasoning, content, **more)) == repr(reason)


def test_other_commands_with_a_loop_of_their_own_work_inside_a_running_loop(server):
    async def notebook():
        return command("doctor", "--base-url", server.url)

    assert asyncio.run(notebook()).code == 0


def test_main_works_inside_a_running_loop_and_ctrl_c_stops_only_the_run(project, server, capsys):
    server.faults_of = on_prompts(lambda number: number == 0, "hold")
    flags = list(map(str, project.prompts(questions(3)).flags("--grace", 0)))

    def interrupt():
        until(lambda: count(Folder(project.out, "d")).done == 2)  # `status` would take over the run's log handler
        signal.raise_signal(signal.SIGINT)

    async def notebook():
        loop, task, background = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
        loop.call_soon(background.set)
        with meanwhile(interrupt):
            codes = [run.main(flags)]
        assert "Stopping: requests in flight" in capsys.readouterr().err  # the run wound down, and was not cancelled
        server.faults_of = lambda _: ()
        codes.append(run.main(flags))
        await background.wait()
        assert (asyncio.get_running_loop(), asyncio.current_task()) == (loop, task)
        return codes

    assert asyncio.run(notebook()) == [130, 0]
    project.assert_complete(3)
