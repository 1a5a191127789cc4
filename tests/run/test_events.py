"""--on-event: the command gets each change of state on stdin, and can do the run no harm."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime

import psutil
import pytest

from pipeline.core.errors import UsageError
from pipeline.core.records import State
from pipeline.run import events
from pipeline.run.events import Announcer
from pipeline.store.heartbeat import read_beats
from support import asked, on_prompts, questions, until


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(events.log, "warning", lambda text, *values: said.append(text % values))
    return said


def announce(out, command, *states, message="Why."):
    async def run():
        async with Announcer(out, command) as announcer:
            await announcer.start_heartbeat(lambda: 0)
            for state in states:
                announcer.set_state(state, message)

    asyncio.run(run())


def received(out):
    return [json.loads(line) for line in (out.parent / "events").read_text().splitlines()]


def test_each_change_of_state_is_one_event_and_they_keep_their_order(out):
    slow_at_first = "test -e events || sleep 0.2; cat >> events"
    states = [State.RUNNING, State.PAUSED, State.PAUSED, State.RUNNING, State.STALLED, State.RUNNING, State.FINISHED]
    announce(out, slow_at_first, *states)
    assert [event["event"] for event in received(out)] == ["paused", "resumed", "stalled", "resumed", "finished"]
    first = received(out)[0]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(first.pop("time"))).total_seconds()) < 120
    assert first == {"event": "paused", "message": "Why.", "out": str(out)}


def test_a_message_stays_text(out):
    message = "'; touch one; $(touch two) `touch three` \"\n\x1b[2J é \udcff" + "x" * 200_000
    announce(out, "cat > events", State.STOPPED, message=message)
    assert received(out)[0]["message"] == message
    assert sorted(path.name for path in out.parent.iterdir()) == ["events", "out"]


def test_the_api_key_reaches_no_event_no_command_and_no_heartbeat(out, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    async def run():
        async with Announcer(out, "cat >> events; env > environment") as announcer:
            await announcer.start_heartbeat(lambda: 0)
            announcer.set_state(State.PAUSED, "\udcff: bad key sk-secret")
            await asyncio.to_thread(until, lambda: any(beat.state == State.PAUSED for beat in read_beats(out)))
            return read_beats(out)[0].message

    assert asyncio.run(run()).endswith("bad key [key]")
    assert received(out)[0]["message"].endswith("bad key [key]")
    assert "sk-secret" not in (out.parent / "environment").read_text()


@pytest.mark.parametrize(("command", "said"), [("exit 7", "exited with 7"), ("./missing hooks/secret", "with 127")])
def test_a_failing_command_is_reported_and_gets_the_next_event_too(out, warnings, command, said):
    announce(out, command, State.PAUSED, State.FINISHED, message="x" * 200_000)
    assert [said in warning and "secret" not in warning for warning in warnings] == [True, True]


def test_a_command_that_hangs_is_killed_with_its_children(out, warnings, monkeypatch):
    monkeypatch.setattr(events, "COMMAND_SECONDS", 1)
    announce(out, "sleep 1000 & echo $! > child; wait", State.FINISHED)
    child = int((out.parent / "child").read_text())
    with suppress(psutil.NoSuchProcess):
        until(lambda: psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
    assert "was killed" in warnings[0]


@pytest.mark.slow
def test_the_last_event_is_sent_although_earlier_ones_hang(out, warnings, monkeypatch):
    monkeypatch.setattr(events, "EXIT_SECONDS", 2)
    monkeypatch.setattr(events, "COMMAND_SECONDS", 1000)
    announce(out, "grep finished >> events || sleep 1000", *[State.PAUSED, State.RUNNING] * 20, State.FINISHED)
    assert [event["event"] for event in received(out)] == ["finished"]
    assert len(warnings) == 1


def test_a_run_that_ends_in_an_error_says_stopped(out):
    async def run():
        async with Announcer(out, "cat >> events"):
            raise OSError("No space left")

    with pytest.raises(OSError, match="No space left"):
        asyncio.run(run())
    assert [(event["event"], event["message"]) for event in received(out)] == [("stopped", "No space left")]
    assert not list(out.iterdir())


@pytest.mark.parametrize(("kind", "said"), [(KeyError, "an unexpected KeyError"), (UsageError, "the input is wrong")])
def test_an_error_that_may_quote_a_prompt_is_only_named_in_the_event(out, kind, said):
    async def run():
        async with Announcer(out, "cat >> events"):
            raise kind("a private prompt")

    with pytest.raises(kind):
        asyncio.run(run())
    assert (said in received(out)[0]["message"], "private" in received(out)[0]["message"]) == (True, False)


def test_a_heartbeat_that_cannot_be_written_does_not_end_the_run(out, warnings, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left")

    async def run():
        async with Announcer(out, "cat >> events") as announcer:
            await announcer.start_heartbeat(lambda: 0)
            await asyncio.to_thread(until, lambda: warnings)
            announcer.set_state(State.FINISHED, "Done.")

    monkeypatch.setattr("pipeline.core.files.write_json", disk_full)
    asyncio.run(run())
    assert (len(warnings), received(out)[0]["event"]) == (1, "finished")


@pytest.mark.parametrize("prompts", [3, 40], ids=["all stay pending", "the reject limit trips"])
def test_no_event_heartbeat_or_message_quotes_a_prompt(project, server, prompts):
    told = project.folder / "events.jsonl"
    server.faults_of = on_prompts(lambda number: True, "skips_thinking")
    result = project.prompts(questions(prompts)).run("--on-event", f"cat >> {told}", code=1)
    assert "Example: the prompt with the id" in json.loads(told.read_text().splitlines()[-1])["message"]
    assert "Question" not in told.read_text() + result.text + repr(read_beats(project.out))


@pytest.mark.slow
def test_a_hang_is_told_by_an_event_and_by_status(project, server):
    told = project.folder / "events.jsonl"
    server.faults_of = lambda body: {"hold"} if len(asked(server)) > 5 else ()
    child = project.prompts(questions(30)).start("--silence", 1, "--on-event", f"cat >> {told}")
    try:
        until(lambda: told.exists() and '"stalled"' in told.read_text())
        until(lambda: project("status", "--check").code == 1)
        until(lambda: [each["phase"] for each in json.loads(project("status", "--json").out)["servers"]] == ["silent"])
        server.faults_of = lambda body: ()
        assert child.wait(100) == 0
    finally:
        child.kill()
    assert json.loads(told.read_text().splitlines()[-1])["event"] == "finished"
    assert project("status", "--check").code == 0
    project.assert_complete(30)
