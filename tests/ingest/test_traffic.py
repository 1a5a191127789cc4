"""`ingest` on SGLang's request log."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random

import openai
import pytest
from exporting import KEY, arrow_rows, export, jsonl_rows
from openai.lib.streaming.chat import ChatCompletionStreamState

from lab import real
from lab.traffic import TOOLS, Log, prose
from pipeline.sources.request_log import FLAGS
from support import FIXTURES, WEATHER, Project, snapshot, write_jsonl

RECORDED = FIXTURES / "wire/sglang-0.5.23-request-log"
SYSTEM = prose(Random(0), 300)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "logs").mkdir()
    return Project(tmp_path)


def write(project, lines, name="server_0.log"):
    with (project.folder / "logs" / name).open("a") as file:
        file.writelines(lines)


def ingest(project, *flags, code=0):
    result = project("ingest", project.folder / "logs", "--model", "kimi", "--config", project.config, *flags)
    assert result.code == code, result.text
    return result


def sessions(project):
    """Return the token ids of each stored conversation's rows, in order."""
    found = {}
    for row in sorted(project.rows(), key=lambda row: row["turn"]):
        found.setdefault(row["prompt_id"], []).append(row["input_ids"])
    return sorted(found.values())


def ids_of(*loops):
    return sorted([request.ids for request in loop] for loop in loops)


def loops(log, count, steps=4, seed=1):
    random = Random(seed)
    return [list(log.tool_loop(random, steps, SYSTEM)) for _ in range(count)]


def in_turns(log, made):
    """Return the lines of sessions that take turns."""
    return [line for step in zip(*made, strict=True) for line in log.lines(*step)]


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def answer(seed):
    random = Random(seed)
    return said("assistant", prose(random, 30), reasoning_content=prose(random, 30))


def chat(log, question, seed=0):
    return log.exchange([said("user", question)], answer(seed))


def test_a_recorded_log_gives_the_servers_own_ids_with_reasoning_answers_and_calls(project):
    shutil.copy(RECORDED / "level3.log.gz", project.folder / "logs")
    result = ingest(project)
    lines = gzip.decompress((RECORDED / "level3.log.gz").read_bytes()).splitlines()
    records = [json.loads(line[line.index(b"{") :]) for line in lines]
    finished = [one for one in records if one["event"] == "request.finished" and "HEALTH" not in one["rid"]]
    made = [one["obj"]["input_ids"] + one["out"]["output_ids"] for one in finished if one["obj"]["input_ids"]]
    rows = project.rows()
    assert sorted(row["input_ids"] for row in rows) == sorted(made)
    assert (len(rows), len(sessions(project))) == (10, 4)
    assert {row["origin"] for row in rows} == {"logged"}
    assert [bool(row["reasoning"]) for row in rows] == [row["thinking"] for row in rows]
    assert {row["thinking"] for row in rows} == {True, False}
    assert {row["finish_reason"] for row in rows} == {"stop", "tool_calls", "length"}
    assert not any("<|" in row["content"] or "think>" in row["content"] for row in rows)
    assert "1 never finished" in result.out
    assert project("validate").code == 0


def test_a_log_of_level_2_is_refused_with_the_flags_to_set(project):
    shutil.copy(RECORDED / "level2.log.gz", project.folder / "logs")
    assert FLAGS in ingest(project, code=2).err
    assert project.rows() == []


def test_a_log_needs_the_models_name(project):
    write(project, Log().lines(chat(Log(), "Why?")))
    result = project("ingest", project.folder / "logs")
    assert (result.code, "Pass --model" in result.err) == (2, True)


def test_sessions_that_interleave_and_share_a_system_prompt_are_linked_across_rotated_files(project):
    made = loops(log := Log(), 3)
    lines = in_turns(log, made)
    write(project, lines[:17], "server_0.log.2026-03-04_00")  # in the middle of a request's three lines
    write(project, lines[17:])
    assert "12 requests" in ingest(project).out
    assert sessions(project) == ids_of(*made)
    assert (project.status("traffic")["logged"], project("validate").code) == (12, 0)
    calls = [json.loads(row["tool_calls"])[0] for row in project.rows() if row["turn"] == 1]
    assert {(call["id"], call["function"]["name"]) for call in calls} == {("functions.shell:1", "shell")}


def test_requests_whose_lines_cross_keep_their_own_messages(project):
    log = Log()
    requests = [chat(log, f"Question {number}", number) for number in range(4)]
    write(project, [log.line("received.openai", one) for one in requests])
    write(project, [log.line(event, one) for event in ("received", "finished") for one in reversed(requests)])
    ingest(project)
    stored = {tuple(row["input_ids"]): json.loads(row["new_messages"]) for row in project.rows()}
    assert stored == {tuple(one.ids): one.chat["messages"] for one in requests}


def test_a_session_is_linked_although_a_line_of_its_system_prompt_changes(project):
    log, history, made = Log(), [], []
    for turn in range(3):
        history.append(said("user", f"Question {turn}"))
        made.append(log.exchange([said("system", f"It is 12:0{turn}.\n{SYSTEM}"), *history], answer(turn)))
        history.append(said("assistant", answer(turn)["content"]))
    write(project, log.lines(*made))
    ingest(project)
    assert sessions(project) == ids_of(made)
    export(project, "text", "--format", "messages", "--force")
    assert [line["generated"] for line in jsonl_rows(project.folder / "text")] == [[2, 4, 6]]


def test_requests_without_chat_lines_are_linked_too(project):
    made = loops(log := Log(), 2)
    write(project, [line for line in in_turns(log, made) if "received.openai" not in line])
    ingest(project)
    assert sessions(project) == ids_of(*made)


def test_two_users_who_ask_the_same_question_are_two_conversations(project):
    log = Log()
    write(project, log.lines(chat(log, "Why?", 1), chat(log, "Why?", 2)))
    ingest(project)
    assert len(sessions(project)) == 2


def test_a_session_that_forks_is_one_conversation_and_its_shared_steps_are_trained_on_once(project):
    (made,) = loops(log := Log(), 1)
    made.append(log.exchange(made[2].chat["messages"], answer(7), TOOLS))  # the user had step 2 generated again
    write(project, log.lines(*made))
    ingest(project)
    assert sessions(project) == ids_of(made)
    export(project, "set")
    rows = arrow_rows(project.folder / "set")
    assert sorted(row["input_ids"] for row in rows) == sorted([made[3].ids, made[4].ids])
    assert sum(sum(row["loss_mask"]) for row in rows) == sum(len(one.given["output_ids"]) for one in made)


def test_the_same_command_adds_only_what_is_new_to_the_sessions_that_are_stored(project):
    made = loops(log := Log(), 3)
    text = "".join(in_turns(log, made))
    cut = text.index('"event": "request.finished"', len(text) // 2) + 500
    write(project, text[:cut])
    assert "1 torn last lines" in ingest(project).out
    export(project, "early", "--holdout", 1)
    write(project, text[cut:])
    assert "begin 0 conversations, and continue 3" in ingest(project).out
    assert sessions(project) == ids_of(*made)
    before = snapshot(project.out)
    assert "Ingested 0 requests" in ingest(project).out
    assert snapshot(project.out) == before
    export(project, "late")
    (held,) = jsonl_rows(project.folder / "late", "holdout.jsonl")
    assert (held["id"], len(held["later_steps"])) == (jsonl_rows(project.folder / "early", "holdout.jsonl")[0]["id"], 3)
    assert held["id"] not in {row["prompt_id"] for row in arrow_rows(project.folder / "late")}


def test_sessions_are_the_same_when_a_log_is_stored_in_several_batches(project, monkeypatch):
    monkeypatch.setattr("pipeline.ingest.traffic.BATCH_REQUESTS", 5)
    made = loops(log := Log(), 3)
    write(project, in_turns(log, made))
    ingest(project)
    assert sessions(project) == ids_of(*made)


@pytest.mark.slow
def test_an_ingest_that_is_killed_anywhere_and_repeated_gives_the_same_rows(project, crash_points):
    made = loops(log := Log(), 3)
    lines = in_turns(log, made)
    write(project, lines[:6])
    ingest(project)
    write(project, lines[6:])
    unbroken = Project(shutil.copytree(project.folder / "logs", project.folder / "unbroken/logs").parent)
    ingest(unbroken)
    for number in crash_points("ingest", project.folder / "logs", "--model", "kimi", "--out", project.out):
        ingest(project)
        assert sorted(project.rows(), key=str) == sorted(unbroken.rows(), key=str), number
        assert project("validate").code == 0, number


def test_what_is_left_out_is_counted(project):
    log = Log()
    good, health, abort, image, cut, hung_up, no_reasoning = (chat(log, f"Question {n}", n) for n in range(7))
    health.asked["rid"] = "HEALTH_CHECK_1"
    abort.given["meta_info"]["finish_reason"] = {"type": "abort"}
    image.asked["image_data"] = ["data:image/png;base64,AAAA"]
    cut.given["output_ids"][3] = "..."
    no_reasoning = log.exchange(no_reasoning.chat["messages"], said("assistant", "Five.", reasoning_content=""))
    write(project, [*log.lines(good, health, abort, image, cut, no_reasoning), *log.lines(hung_up)[:2]])
    result = ingest(project)
    assert sessions(project) == ids_of([good])
    for counted in ("health checks", "aborted", "held an image", "were cut", "never finished", "empty_reasoning"):
        assert f"  1 {counted}" in result.out, result.out


def test_a_streamed_reply_of_which_only_the_last_chunk_was_logged_is_left_out(project):
    request = chat(log := Log(), "Why?")
    del request.given["output_ids"][:-3]
    write(project, log.lines(request))
    assert "--incremental-streaming-output" in ingest(project, code=1).out


def test_a_session_with_a_secret_or_an_excluded_question_is_left_out(project):
    question = "Which river runs through the old town of the northern capital, and how long is that river in miles?"
    write_jsonl(project.folder / "eval.jsonl", [{"prompt": question}])
    project.config.write_text("exclude: [eval.jsonl]\n" + project.config.read_text())
    log = Log()
    good = chat(log, "Why?")
    write(project, log.lines(good, chat(log, f"My token is {KEY}", 1), chat(log, question, 2)))
    result = ingest(project)
    assert sessions(project) == ids_of([good])
    assert result.out.count("1 requests, with their whole sessions") == 2
    assert not any(KEY.encode() in data for data in snapshot(project.out).values())


def test_an_erased_session_does_not_come_back_with_its_later_steps(project):
    kept, erased = loops(log := Log(), 2)
    write(project, log.lines(*kept, *erased[:2]), "server_0.log.2026-03-04_00")
    ingest(project)
    name = next(row["prompt_id"] for row in project.rows() if row["input_ids"] == erased[0].ids)
    assert project("remove", name, "--yes").code == 0
    write(project, log.lines(*erased[2:]))
    for _ in ("with the log of its first steps", "without"):
        ingest(project)
        assert sessions(project) == ids_of(kept)
        (project.folder / "logs/server_0.log.2026-03-04_00").unlink(missing_ok=True)


def test_requests_of_other_weights_or_another_model_do_not_mix_unless_the_user_says_so(project):
    log = Log()
    old, new = chat(log, "Why?"), chat(log, "How?", 1)
    new.given["meta_info"]["weight_version"] = "v2"
    write(project, log.lines(old, new))
    assert "another weight version" in ingest(project, code=2).err
    assert sessions(project) == ids_of([old])
    assert "holds rows of kimi" in ingest(project, "--model", "qwen", code=2).err
    ingest(project, "--accept-changes")
    assert sessions(project) == ids_of([old], [new])


@pytest.mark.parametrize("lines", [["[2026-03-04 00:00:00] Receive: obj=GenerateReqInput(rid='1')\n"], ["Started.\n"]])
def test_a_log_in_another_format_is_refused_with_the_flags_to_set(project, lines):
    write(project, lines)
    assert FLAGS in ingest(project, code=2).err


def test_a_compressed_log_that_ends_early_is_refused(project):
    (project.folder / "logs/a.log.gz").write_bytes((RECORDED / "level3.log.gz").read_bytes()[:3000])
    assert "Cannot read" in ingest(project, code=2).err


def test_show_prints_a_session_as_one_conversation(project):
    (made,) = loops(log := Log(), 1)
    write(project, log.lines(*made))
    ingest(project)
    shown = project("show").out
    assert shown.count(made[0].chat["messages"][1]["content"][:40]) == 1
    assert made[-1].chat["messages"][-1]["content"][:40] in shown


@pytest.mark.slow
def test_streamed_tool_loops_on_real_sglang_give_exactly_the_ids_that_the_server_made(project):
    with real.sglang(*real.PARSERS, *FLAGS.replace("FOLDER", str(project.folder / "live")).split()) as url:
        check_streamed_tool_loops(project, url)


def check_streamed_tool_loops(project, url):
    """Be an agent, and ingest the log. Greedy replies repeat, so the server is then asked again for each one's ids."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    settings = {"model": "m", "temperature": 0, "tools": [{"type": "function", "function": WEATHER}]}

    def session(city):
        messages, requests = [said("user", f"Weather in {city}?")], []
        while len(requests) < 4:
            requests.append(list(messages))
            state = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(messages=messages, **settings, stream=True):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot.choices[0].message.model_dump(exclude_none=True)
            messages.append(reply)
            results = [said("tool", "4", tool_call_id=call["id"]) for call in reply.get("tool_calls", ())]
            messages += results or [said("user", "Weather in Lima?")]
        return requests

    with ThreadPoolExecutor() as clients:
        asked = list(clients.map(session, ["Oslo", "Paris", "Paris and Lima"]))
    shutil.copytree(project.folder / "live", project.folder / "logs", dirs_exist_ok=True)

    def ids(messages):
        reply = client.chat.completions.create(messages=messages, **settings, extra_body={"return_token_ids": True})
        return reply.choices[0].prompt_token_ids + reply.choices[0].response_token_ids

    ingest(project)
    assert sessions(project) == sorted([ids(messages) for messages in requests] for requests in asked)
    assert sum(bool(row["tool_calls"]) for row in project.rows()) >= 3
    export(project, "set")
    assert len(arrow_rows(project.folder / "set")) < len(project.rows())
