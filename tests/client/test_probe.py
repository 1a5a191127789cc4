import pytest

from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from pipeline.client.probe import advice
from pipeline.core.records import Failure, Reason
from support import command, last_text, questions, snapshot


def doctor(*urls):
    return command("doctor", "--base-url", *urls)


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ({"no_parser"}, "has no reasoning parser"),
        ({"no_parser", "no_info"}, "has no reasoning parser"),
        ({"wrong_parser", "no_info"}, "has the wrong reasoning parser"),
        ({"thinking_off"}, "a proxy that drops chat_template_kwargs"),
        ({"no_tool_parser"}, "--tool-call-parser kimi_k2"),
        pytest.param({"no_ids"}, "returns no token ids", marks=pytest.mark.slow),  # The probe imports transformers.
        ({"bangs"}, "needs a restart"),
        ({"503"}, "is busy"),
        ({"400"}, "refuses a plain request"),
        ({"html"}, "the reply is not JSON"),
    ],
)
def test_doctor_names_the_problem(server, faults, said):
    server.faults = faults
    result = doctor(server.url)
    assert (result.code, said in result.out) == (3, True), result.text


@pytest.mark.slow
def test_doctor_lists_every_change_at_once_with_the_flags_of_the_model(server):
    server.faults, server.model_path = {"no_parser", "no_tool_parser", "no_ids"}, "Qwen/Qwen3-32B"
    said = doctor(server.url).out
    assert "Restart SGLang with: --reasoning-parser qwen3 --tool-call-parser qwen\n" in said
    assert "returns no token ids" in said


def test_a_model_that_does_not_reason_is_offered_reasoning_none_and_no_parser(server):
    server.faults, server.model_path = {"thinking_off", "no_parser"}, "HuggingFaceTB/SmolLM2-135M-Instruct"
    said = doctor(server.url).out
    assert ("pass --reasoning none" in said, "--reasoning-parser" in said) == (True, False)
    assert command("doctor", "--base-url", server.url, "--reasoning", "none").code == 0


def test_escape_codes_from_a_server_reach_the_terminal_as_text(project, server):
    server.model = "\x1b[2J\x1b]0;title\x07"
    said = doctor(server.url).text + project.prompts(questions(1)).run("--model", "other", code=3).text
    said += project.run().text
    assert ("\x1b" in said, "\x07" in said, said.count("\\x1b[2J")) == (False, False, 3)


def test_no_server_and_a_wrong_path_are_told_apart(server, dead_url):
    assert "does not answer (Connection refused)" in doctor(dead_url).out
    assert "does not serve the OpenAI API" in doctor(f"{server.url}/api").out


@pytest.mark.parametrize(
    "suffix", ["/v1/", "/v1/chat/completions", *(pytest.param(end, marks=pytest.mark.slow) for end in ("", "/", "/v1"))]
)
def test_the_url_may_be_written_in_any_usual_way(server, suffix):
    assert doctor(server.url + suffix).code == 0


def test_a_model_that_thinks_past_the_budget_passes(server):
    server.faults_of = lambda body: {"thinks_long"}
    assert doctor(server.url).code == 0


def test_a_model_that_skips_thinking_once_passes(server):
    server.faults_of = lambda body: {"skips_thinking"} if len(server.bodies) == 1 else ()
    assert doctor(server.url).code == 0


def test_a_tool_parser_is_needed_only_where_prompts_declare_tools(project, server):
    server.faults = {"no_tool_parser"}
    project.prompts(questions(3)).run()
    assert not any("Weather" in last_text(body) for body in server.bodies)


def test_a_model_that_the_server_does_not_serve_is_refused(project):
    assert "serves stand-in, not other" in project.prompts(questions(1)).run("--model", "other", code=3).err


def test_doctor_compares_the_models_of_several_servers(server):
    with StandIn(model="other") as other:
        result = doctor(server.url, other.url)
    assert (result.code, "the model is other, not stand-in" in result.out) == (3, True)


def test_the_key_is_sent_and_reaches_no_file_or_message(project, server, monkeypatch):
    server.key = "sk-very-secret"
    project.prompts(questions(5))
    assert "Set OPENAI_API_KEY" in project.run(code=3).err
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    server.faults_of = lambda body: {"400"} if last_text(body) == "Question 1" else ()  # its message echoes the key
    said = project.run().text + doctor(server.url).text + project("report", "--to", project.folder / "r.html").text
    assert "[key]" in project.rejects()[0]["detail"]
    assert server.key not in said
    assert not any(server.key.encode() in data for data in snapshot(project.folder).values())


@pytest.mark.parametrize(("kv_tokens", "is_limit"), [(125_000, True), (1_000_000, False)])
def test_doctor_says_how_many_replies_fit_in_the_kv_pool_and_what_enlarges_it(tmp_path, kv_tokens, is_limit):
    with StandIn(Hardware(slots=2048, kv_tokens=kv_tokens)) as server:
        said = command("doctor", "--base-url", server.url, "--out", tmp_path).out
    assert f"{kv_tokens:,} tokens: room for about {kv_tokens // 4000} replies of 4,000" in said
    assert ("2,048 (max_running_requests)" in said, "--mem-fraction-static" in said) == (True, is_limit)


def test_doctor_takes_the_length_of_a_reply_from_the_stored_rows(project, server):
    project.prompts(questions(4)).run()
    mean = sum(row["seq_len"] for row in project.rows()) // 4
    assert f"replies of {mean} (the mean of 4 rows" in project("doctor", "--base-url", server.url).out


@pytest.mark.parametrize(
    ("kind", "polled"), [((), "/model_info"), pytest.param(("old_info",), "/get_model_info", marks=pytest.mark.slow)]
)
def test_the_deprecated_info_pages_are_asked_only_where_there_are_no_others(project, server, kind, polled):
    server.faults = set(kind)
    project.prompts(questions(2)).run()
    assert (server.paths[polled] > 1, server.paths["/get_model_info"] > 0) == (True, bool(kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "interval", "stream", "route", "warns"),
    [
        ((), 1, "auto", "no, replies come whole", True),
        ((), 1, "on", "yes, and an interrupted", True),
        ((), 64, "auto", "yes, and an interrupted", False),
        (("incremental",), 1, "auto", "yes, and an interrupted", False),
    ],
)
def test_a_stream_that_repeats_the_reply_with_each_token_is_avoided(server, kind, interval, stream, route, warns):
    server.faults, server.stream_interval = {"drops_interval", *kind}, interval
    said = command("doctor", "--base-url", server.url, "--stream", stream, "--ids-from", "generate").out
    assert (route in said, "--stream-interval 64" in said) == (True, warns)


def test_a_pd_worker_is_named_and_so_is_its_cure():
    refusal = Failure(Reason.BAD_REQUEST, "HTTP 400: Disaggregated request received without bootstrap room id.")
    assert "router's URL" in advice.of_failure(refusal).cure


def test_behind_a_router_the_first_cure_for_missing_ids_is_the_workers_flags(server):
    server.faults = {"router", "no_ids"}
    said = command("doctor", "--base-url", server.url, "--ids-from", "chat").out
    assert "\nRestart each worker with --return-input-ids --return-output-ids." in said


def test_deepseek_v41_is_given_the_parsers_with_which_sglang_starts():
    assert advice.Facts(names="deepseek-ai/DeepSeek-V4.1").parsers == ("deepseek-v41", "deepseekv41")
