"""Replies are checked while they are streamed, stopped when they go wrong, and continued when they are interrupted."""

import gc
import json
import signal

import pytest

from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from pipeline.client.request import Progress, token_ids
from pipeline.core.records import Failure, Reason
from pipeline.store.layout import Folder
from pipeline.store.unfinished import read_unfinished
from support import Project, asked, command, dialogues, last_text, on_prompts, output_ids, questions, until, weather

SLOW = pytest.mark.slow
LONG = {"mean_tokens": 1500, "spread": 0.01}
SAME = (
    "input_ids",
    "loss_mask",
    "reasoning",
    "content",
    "tool_calls",
    "finish_reason",
    "reasoning_tokens",
    "stop_token",
)


def stored(project):
    return {row["id"]: [row[name] for name in SAME] for row in project.rows()}


def undisturbed(folder, rows, *flags, **settings):
    (folder / "reference").mkdir()
    with StandIn(**settings) as server:
        project = Project(folder / "reference", server.url).prompts(rows)
        project.run("--stream", "off", *flags)
    return stored(project)


def unfinished_tokens(project):
    return sum(len(reply.output_ids) for reply in read_unfinished(Folder(project.out, "d")).values())


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ((), "from /generate, streamed"),
        pytest.param(("router",), "from chat, streamed", marks=SLOW),
        pytest.param(("vllm",), "from chat, streamed", marks=SLOW),
        pytest.param(("router", "no_stream_ids"), "from chat, in whole replies", marks=SLOW),
    ],
)
def test_each_kind_of_server_gets_its_best_route_and_stores_the_same_rows(project, server, kind, said):
    rows = [*dialogues(2), weather("Paris", "Lima", then="Question 9")]
    server.faults, server.mean_tokens = set(kind), 300
    assert said in project.prompts(rows).run().err
    assert stored(project) == undisturbed(project.folder, rows, mean_tokens=300)


def test_doctor_says_what_whole_replies_cost_and_stream_on_refuses_them(server):
    server.faults = {"router", "no_stream_ids"}
    assert "a loop runs to max_tokens" in command("doctor", "--base-url", server.url).out
    result = command("doctor", "--base-url", server.url, "--stream", "on")
    assert (result.code, "cannot stream replies with their token ids" in result.out) == (3, True)


def test_a_bare_off_in_the_config_turns_streaming_off(project, server):
    project.prompts(questions(1)).config.write_text("server: {stream: off}\ndatasets: {d: {source: d.jsonl}}")
    project.run()
    assert not any(body.get("stream") for body in server.bodies)


def test_tool_arguments_that_arrive_as_an_object_are_stored_as_json_text(project, server):
    server.faults = {"object_arguments", "router"}
    project.prompts([weather("Oslo")]).run("--stream", "off")
    assert json.loads(json.loads(project.rows()[0]["tool_calls"])[0]["function"]["arguments"]) == {"city": "Oslo"}


def test_a_reply_without_reasoning_is_cut_at_its_first_chunk():
    with pytest.raises(Failure) as raised:
        Progress().add("</think>The answer", token_ids([1, 2, 3]), 3)
    assert raised.value.reason == Reason.EMPTY_REASONING


def test_an_error_in_our_own_parsing_is_not_blamed_on_the_network(project, monkeypatch):
    monkeypatch.setattr("pipeline.rules.checks.finish_of", lambda *_: {}["our own mistake"])
    with pytest.raises(KeyError, match="our own mistake"):
        project.prompts(questions(1)).run()


@pytest.mark.parametrize(
    ("fault", "reason", "kind"),
    [
        pytest.param("late_loop", "loop", (), marks=SLOW),
        pytest.param("late_loop", "loop", ("router",), marks=SLOW),
        ("gibberish", "gibberish", ()),
        pytest.param("gibberish", "gibberish", ("router",), marks=SLOW),
    ],
)
@pytest.mark.simulated
def test_a_reply_that_goes_wrong_is_ended_on_the_server_within_2000_tokens(project, server, fault, reason, kind):
    server.faults, server.mean_tokens, server.spread, server.stream_interval = set(kind), 400, 0.01, 8
    server.faults_of = on_prompts(lambda number: number == 0, fault)
    first_try = project.sample([92], lambda: server.generated_by_prompt["Question 0"] / max(server.aborted, 1))
    result = project.prompts(questions(2)).run()
    assert server.fault_at < first_try[0] < server.fault_at + 2000
    assert project.status()["reasons"] == {reason: 1}
    assert project.status()["tokens_discarded"][reason] > server.fault_at
    assert (
        f"({reason} " in result.out.partition("discarded")[2] or f" {reason} " in result.out.partition("discarded")[2]
    )


@pytest.mark.simulated
def test_a_loop_is_ended_as_soon_on_a_chat_stream_that_has_many_tokens_in_a_chunk(project, server):
    server.faults, server.mean_tokens, server.spread, server.stream_interval = {"router"}, 400, 0.01, 64
    server.faults_of = on_prompts(lambda number: number == 0, "late_loop")
    first_try = project.sample([92], lambda: server.generated_by_prompt["Question 0"] / max(server.aborted, 1))
    project.prompts(questions(2)).run()
    assert server.fault_at < first_try[0] < server.fault_at + 2000


@pytest.mark.simulated
def test_at_temperature_0_the_same_reply_is_not_paid_for_three_times(project, server):
    server.faults_of = on_prompts(lambda number: number == 0, "loop")
    project.configure(temperature=0, attempts=5).prompts(questions(2)).run()
    assert asked(server).count("Question 0") == 2


@pytest.mark.parametrize(
    ("fault", "reason"), [pytest.param("stream_error", "server_error", marks=SLOW), ("stream_ends", "unreachable")]
)
@pytest.mark.simulated
def test_a_broken_stream_is_continued_from_its_ids_into_one_row(tmp_path, project, server, fault, reason):
    vars(server).update(LONG, fault_at=700)
    server.faults_of = lambda body: {fault} if last_text(body).startswith("Question") and not body["continued"] else ()
    assert f"retried      3 ({reason} 3)" in project.configure(attempts=1).prompts(questions(3)).run().out
    assert [len(body["continued"]) > 600 for body in server.bodies[-3:]] == [True] * 3
    assert stored(project) == undisturbed(tmp_path, questions(3), **LONG)


def test_a_full_queue_inside_http_200_is_no_prompts_fault(project, server):
    server.faults_of = on_prompts(lambda number: len(asked(server)) <= 3, "queue_full")
    assert "(busy 3)" in project.configure(attempts=1).prompts(questions(5)).run().out
    project.assert_complete(5)


@pytest.mark.slow
@pytest.mark.simulated
def test_a_ten_minute_reply_gets_through_a_proxy_with_an_idle_timeout(project, server):
    vars(server).update(mean_tokens=15_000, spread=0, idle_timeout=60)
    project.prompts(questions(2)).run()
    assert server.aborted == 0
    project.assert_complete(2)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_run_that_is_stopped_mid_reply_goes_on_from_the_ids_that_it_kept(tmp_path, number):
    with StandIn(Hardware(speed=500), **LONG) as server:
        project = Project(tmp_path, server.url).prompts(questions(4))
        child = project.start(
            "--grace", 0, "--silence", 6, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
        )
        until(lambda: unfinished_tokens(project) > 4 * 200)
        child.send_signal(number)
        said = child.communicate()[0]
        assert child.returncode == (-number if number == signal.SIGKILL else 130), said
    kept = unfinished_tokens(project)
    assert (project.rows(), project.status()["pending"]) == ([], 4)
    with StandIn(**LONG) as other:
        project.run("--base-url", other.url)
    assert sum(len(body["continued"]) for body in other.bodies) == kept
    assert stored(project) == undisturbed(tmp_path, questions(4), **LONG)
    assert unfinished_tokens(project) == 0


@pytest.mark.slow
def test_under_nohup_a_hangup_is_ignored(project, server):
    server.faults_of = on_prompts(lambda number: True, "hold")
    child = project.prompts(questions(2)).start(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    until(lambda: server.held)
    child.send_signal(signal.SIGHUP)
    server.faults_of = lambda body: ()
    assert "Stopping" not in child.communicate()[0]
    assert child.returncode == 0


@pytest.mark.parametrize(
    ("change", "flags"), [({"weight_version": "2"}, ()), pytest.param({}, ("--temperature", 0.5), marks=SLOW)]
)
@pytest.mark.simulated
def test_only_the_same_model_and_sampling_continue_a_reply(project, server, change, flags):
    vars(server).update(LONG)
    project.prompts(questions(2)).run("--token-budget", 600)
    kept = unfinished_tokens(project)
    vars(server).update(change)
    project.run("--accept-changes", *flags)
    assert not any(body["continued"] for body in server.bodies)
    assert project.status()["tokens_discarded"]["not_continued"] == kept > 0
    project.assert_complete(2)


@pytest.mark.parametrize("kind", [(), pytest.param(("router",), marks=SLOW)])
def test_redo_truncated_finishes_the_replies_and_then_their_conversations(project, server, kind):
    server.faults, server.mean_tokens, server.spread = set(kind), 300, 0.01
    project.prompts(dialogues(3)).run("--max-tokens", 100)
    assert project.status()["endings"] == {"truncated": 3}
    assert "Nothing was pending" in project.run("--max-tokens", 100, "--redo", "truncated").out
    server.bodies.clear()
    project.run("--redo", "truncated")
    assert sum(len(body["continued"]) for body in server.bodies) == (0 if kind else 300)
    assert stored(project) == undisturbed(project.folder, dialogues(3), mean_tokens=300, spread=0.01)
    project.assert_complete(6)


@pytest.mark.simulated
def test_a_redo_that_fails_or_is_stopped_keeps_the_old_row(project, server):
    server.mean_tokens, server.spread = 300, 0.01
    project.prompts(questions(2)).run("--max-tokens", 100)
    before = output_ids(project)
    server.faults_of = on_prompts(lambda number: number == 0, "nan")
    assert "stays truncated" in project.run("--redo", "truncated").err
    assert sorted(output_ids(project)[key] == ids for key, ids in before.items()) == [False, True]
    project.assert_complete(2)


@pytest.mark.slow
def test_on_real_sglang_200_streamed_conversations_equal_the_unstreamed_ones(tmp_path, sglang):
    rows = [*({"prompt": f"Note {number}: can you help me?"} for number in range(190))]
    rows += [weather(*cities, then=f"Say {word}.") for cities in (["Oslo"], ["Paris", "Lima"]) for word in "abcde"]

    def generate(name, prompts, *flags):
        (tmp_path / name).mkdir()
        project = Project(tmp_path / name, sglang).configure(temperature=0, max_tokens=96).prompts(prompts)
        # One at a time, since a batch changes the rounding, and so the tokens.
        return project.run("--concurrency", 1, *flags).err, stored(project)

    _, whole = generate("whole", rows, "--stream", "off")
    said, streamed = generate("streamed", rows)
    assert "from /generate, streamed" in said
    assert streamed == whole
    assert sum(bool(row[SAME.index("tool_calls")]) for row in whole.values()) >= 10
    said, by_chat = generate("chat", rows[-30:], "--ids-from", "chat")
    assert "from chat, streamed" in said
    assert by_chat == {key: whole[key] for key in by_chat}


@pytest.mark.slow
def test_on_real_sglang_a_reply_that_is_stopped_or_truncated_and_continued_is_the_same(tmp_path, sglang, monkeypatch):
    monkeypatch.setattr("pipeline.client.native.STREAM_INTERVAL", 2)  # the toy's replies are short
    rows = [{"prompt": "Note 1: can you help me?"}, weather("Paris", "Lima"), {"prompt": "Say cat."}]
    projects = [Project(folder, sglang) for folder in (tmp_path / name for name in "abc") if not folder.mkdir()]
    plain, stopped, truncated = (project.configure(temperature=0, max_tokens=96).prompts(rows) for project in projects)
    plain.run("--concurrency", 1, "--stream", "off")
    kept = []
    while stopped.run("--concurrency", 1, "--token-budget", 5) and stopped.status()["pending"]:
        kept.append(unfinished_tokens(stopped))
        assert len(kept) < 100
    assert sum(map(bool, kept)) >= 3
    truncated.run("--concurrency", 1, "--max-tokens", 5)
    truncated.run("--concurrency", 1, "--redo", "truncated")
    assert stored(stopped) == stored(truncated) == stored(plain)


@pytest.mark.simulated
@pytest.mark.slow
def test_a_stored_reply_leaves_memory_without_the_cycle_collector(project):
    def replies():
        return sum(isinstance(each, Progress) for each in gc.get_objects())

    gc.disable()
    try:
        before = replies()
        project.prompts(questions(100)).run("--concurrency", 4)
        assert replies() - before < 20
    finally:
        gc.enable()
