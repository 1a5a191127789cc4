"""`measure`, against a mock that answers with replies recorded from SGLang. test_proof.py uses a real server."""

import asyncio
import itertools
import json
import shutil
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from types import SimpleNamespace
from unittest.mock import AsyncMock

import block_checkpoints
import pytest
from checkpoints import map_of, trained_with, write_checkpoint, write_served, write_target
from exporting import by_hand, export

from lab.traffic import Log, prose
from pipeline.client.request import Request
from pipeline.core.config import Generation
from pipeline.core.records import Failure, Reason
from pipeline.export_files import trained
from pipeline.measure.acceptance import AcceptedDrafts, acceptance, difference
from pipeline.measure.servers import Drafting, MeasuredServer
from support import FIXTURES, WEATHER, Project, command, last_text, questions, write_jsonl

CHAT = "/v1/chat/completions"


def recorded(name, server="sglang-0.5.23-eagle3"):
    return json.loads((FIXTURES / "wire" / server / f"{name}.json").read_text())["body"]


def chat(passes=5, accepted=11, prompt_tokens=14, ids=False, **message):
    """The recorded reply has 15 tokens, of which 9 are reasoning."""
    reply = recorded("chat_spec_details")
    reply["sglext"]["spec_tokens_details"].update(spec_verify_ct=passes, spec_num_correct_drafts=accepted)
    reply["usage"]["prompt_tokens"] = prompt_tokens
    reply["choices"][0]["message"].update(message)
    if ids:
        output_ids = recorded("generate_spec")["output_ids"]
        reply["choices"][0].update(prompt_token_ids=[7] * prompt_tokens, response_token_ids=output_ids)
    return reply


def looping():
    return chat(1000, 3000, content="I will say it again. " * 400)


class Mock(ThreadingHTTPServer):
    """`answer` takes the body of a question, and gives a reply or (status, reply). Probes get the `usual` reply."""

    request_queue_size = 64

    def __init__(self, answer=None, usual="chat_spec_details", **paths):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.usual = answer or (lambda _: recorded(usual)), usual
        self.paths = {"/v1/models": {"data": [{"id": "tiny-think"}]}, **paths}
        self.asked, self.generated = [], []

    def respond(self, path, body):
        if path == CHAT and not last_text(body).startswith("Question"):
            return recorded(self.usual)
        if path == CHAT:
            self.asked.append(body)
            return self.answer(body)
        if path == "/generate":
            self.generated.append(body)
        return self.paths.get(path, (404, {"detail": "Not Found"}))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        reply = self.server.respond(self.path, body)
        status, reply = reply if isinstance(reply, tuple) else (200, reply)
        data = json.dumps(reply).encode()
        with suppress(ConnectionError):  # the command has given up on this request
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    def start(*arguments, **paths):
        mock = stack.enter_context(Mock(*arguments, **paths))
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(mock.shutdown)
        return mock

    with ExitStack() as stack:
        yield start


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.measure.servers.BACK_OFF", (0, 0))

    def run(mock, rows, *flags):
        prompts = write_jsonl(tmp_path / "mine.jsonl", rows)
        return command("measure", "--base-url", mock.url, "--prompts", prompts, *flags)

    return run


def figures(result):
    assert result.code == 0, result.text
    return json.loads(result.out)


def held_out(dataset, count, **generation):
    settings = {"temperature": 0.6, "top_p": 0.9, "max_tokens": 99, "extra_body": {}, "reasoning": "required"}
    line = {"dataset": dataset, "generation": {**settings, **generation}}
    return [
        {"id": str(n), "messages": [{"role": "user", "content": f"Question {n} of {dataset}"}], **line}
        for n in range(count)
    ]


def test_the_prefills_token_is_not_counted_as_accepted(serve, measure):
    """SGLang's own spec_accept_length for this reply is 15 / 13."""
    found = figures(measure(serve(usual="chat_spec_random_drafter"), questions(3), "--json"))
    assert found["accept_length"] == pytest.approx(1 + 1 / 13)


def test_acceptance_is_a_ratio_of_sums_overall_by_dataset_and_by_prompt_length(serve, measure):
    mock = serve(
        lambda body: chat(30, 15, 2000) if "code" in last_text(body) else chat(10, 20),
        **{"/get_server_info": recorded("server_info_spec")},
    )
    rows = held_out("chat", 4) + held_out("code", 4)
    found = figures(measure(mock, rows, "--json"))
    assert (found["accept_length"], found["replies"], found["draft_tokens"]) == (1 + 35 / 40, 8, 4)
    assert found["interval"][0] < found["accept_length"] < found["interval"][1]
    assert {name: group["accept_length"] for name, group in found["datasets"].items()} == {"chat": 3, "code": 1.5}
    lengths = [(name, group["accept_length"]) for name, group in found["prompt_lengths"].items()]
    assert lengths == [("under 256", 3), ("1,024 to 4,095", 1.5)]
    assert found["weakest"] == ["code"]
    said = measure(mock, rows).out
    assert said.splitlines()[-1] == "Weakest: code (1.50). Generate more data of that kind first."
    assert "mis-converted" not in said


def test_held_out_prompts_are_sent_as_the_job_sent_them(serve, measure, tmp_path):
    mock = serve(lambda _: chat(reasoning_content=None))
    (row,) = held_out("d", 1, reasoning="none", extra_body={"top_k": 20})
    row["tools"] = [{"type": "function", "function": WEATHER}]
    write_jsonl(tmp_path / "holdout.jsonl", [row])
    assert command("measure", "--base-url", mock.url, "--prompts", tmp_path).code == 0
    assert measure(mock, [row], "--temperature", 0).code == 0
    first, second = mock.asked
    assert [first[key] for key in ("temperature", "top_p", "max_tokens", "top_k")] == [0.6, 0.9, 99, 20]
    assert (first["messages"], first["tools"]) == (row["messages"], row["tools"])
    assert first["chat_template_kwargs"]["thinking"] is False
    assert second == {**first, "temperature": 0}


def test_mt_bench_is_asked_turn_by_turn_with_the_configs_sampling(serve, measure, tmp_path):
    (tmp_path / "job.yaml").write_text("generation: {temperature: 0.3}")
    mock = serve()
    rows = [{"question_id": n, "category": "math", "turns": [f"Question {n}a", f"Question {n}b"]} for n in range(3)]
    found = figures(measure(mock, rows, "--config", tmp_path / "job.yaml", "--limit", 2, "--json"))
    assert (found["replies"], list(found["datasets"])) == (4, ["mine"])
    assert (
        sorted((len(body["messages"]), body["temperature"]) for body in mock.asked) == [(1, 0.3)] * 2 + [(3, 0.3)] * 2
    )


def test_a_loop_does_not_inflate_acceptance(serve, measure, tmp_path):
    mock = serve(lambda body: looping() if last_text(body) == "Question 1" else chat(10, 5))
    found = figures(measure(mock, questions(4), "--json", "--write-replies", tmp_path / "replies.jsonl"))
    assert (found["accept_length"], found["replies"], found["left_out"]) == (1.5, 3, {"loop": 1})
    replies = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    assert sorted((r["verify_passes"], r["left_out"]) for r in replies) == [(10, None)] * 3 + [(1000, "loop")]


def test_a_wrong_thinking_mode_ends_the_measurement_early(serve, measure):
    mock = serve(lambda _: chat(reasoning_content=None))
    result = measure(mock, questions(200))
    assert (result.code, "empty_reasoning" in result.err, "--reasoning" in result.err) == (1, True, True)
    assert len(mock.asked) < 50


def test_a_one_token_reply_is_not_taken_for_a_missing_drafter(serve, measure):
    mock = serve(lambda body: recorded("chat_spec_one_token") if last_text(body) == "Question 0" else chat())
    assert figures(measure(mock, questions(3), "--json"))["replies"] == 2
    assert "longer than one token" in measure(mock, questions(1)).err


@pytest.mark.parametrize(("tokens", "passes", "accepted"), [(6, 1, 3), (4, 0.6, 1.8)])
def test_reasoning_is_the_reply_less_its_answer(serve, measure, tokens, passes, accepted):
    """The answer had 6 tokens. A second one that ends sooner, at the same acceptance, gives the same figures."""
    meta = {"completion_tokens": tokens, "spec_verify_ct": round(passes * 10), "spec_num_correct_drafts": accepted * 10}
    mock = serve(lambda _: chat(50, 70, ids=True), **{"/generate": {"text": "It is 5.", "meta_info": meta}})
    parts = figures(measure(mock, questions(2), "--json"))["parts"]
    assert {name: part["accept_length"] for name, part in parts.items()} == pytest.approx({"reasoning": 2, "answer": 4})
    assert mock.generated[0]["input_ids"] == [7] * 14 + recorded("generate_spec")["output_ids"][:9]
    assert figures(measure(mock, questions(2), "--json", "--no-split"))["parts"] == {}
    assert len(mock.generated) == 2


def test_a_server_without_generate_costs_only_the_split(serve, measure):
    result = measure(serve(lambda _: chat(ids=True)), questions(2), "--json")
    assert (figures(result)["parts"], "/generate failed" in result.err) == ({}, True)


def test_the_speed_up_is_against_the_baselines_tokens_per_second(serve, measure):
    def long_reply(_):
        reply = chat()
        reply["usage"]["completion_tokens"] = 15_000_000  # so many that a busy machine cannot close the gap
        return reply

    mock, baseline = serve(long_reply), serve(usual="chat_spec_no_drafter")
    found = figures(measure(mock, questions(3), "--baseline", baseline.url, "--json"))
    assert found["speed_up"] == found["tokens_per_second"] / found["baseline_tokens_per_second"] > 100
    assert sorted(baseline.asked, key=last_text) == sorted(mock.asked, key=last_text)
    assert "Speed-up" in measure(mock, questions(1), "--baseline", baseline.url).out


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_near_one_the_conversion_is_suspected(serve, measure, flags):
    result = measure(serve(usual="chat_spec_random_drafter"), questions(2), *flags)
    assert (result.code, "probably mis-converted" in result.text, "layer ids" in result.text) == (0, True, True)


def test_an_unfit_server_is_exit_3_before_any_question_is_sent(serve, measure, dead_url):
    good, plain = serve(), serve(usual="chat_spec_no_drafter")
    old = serve(usual="chat_spec_no_drafter", **{"/get_server_info": recorded("server_info_spec")})
    cases = [
        (plain, (), "--speculative-algorithm EAGLE3 --speculative-draft-model-path DIR"),
        (old, (), "has a drafter, but its replies have no counters"),
        (serve(**{"/v1/models": (401, {"error": "Unauthorized"})}), (), "OPENAI_API_KEY"),
        (good, ("--baseline", good.url), "has a drafter too"),
        (good, ("--baseline", dead_url), "does not answer"),
    ]
    for mock, flags, said in cases:
        result = measure(mock, questions(2), *flags)
        assert (result.code, said in result.err, mock.asked) == (3, True, []), result.text


def test_a_failed_request_gets_the_eight_tries_that_run_gives_it_and_then_is_exit_3(serve, measure):
    failures = [(500, {"error": "out of memory"})] * (8 + 7)
    mock = serve(lambda _: failures.pop() if failures else chat())
    result = measure(mock, questions(1))
    assert (result.code, "out of memory" in result.err, result.out) == (3, True, "")
    assert figures(measure(mock, questions(1), "--json"))["replies"] == 1


def test_a_retry_waits_as_long_as_a_busy_server_asks(monkeypatch):
    route = SimpleNamespace(
        model="m", streams=False, send=AsyncMock(side_effect=Failure(Reason.BUSY, "HTTP 429", retry_after=30))
    )
    monkeypatch.setattr(asyncio, "sleep", AsyncMock())
    with pytest.raises(Failure):
        asyncio.run(MeasuredServer(route, "m", Drafting()).send(Request([], None, Generation(), 8)))
    assert [call.args for call in asyncio.sleep.await_args_list] == [(30,)] * 7


def test_max_tokens_is_fitted_to_the_context_and_a_prompt_that_cannot_fit_is_left_out(serve, measure):
    def answer(body):
        if last_text(body) == "Question 0":
            return 400, recorded("err_prompt_too_long", "sglang-0.5.23")
        return (400, recorded("err_prompt_plus_max_tokens", "sglang-0.5.23")) if body["max_tokens"] > 498 else chat()

    found = figures(measure(serve(answer), questions(3), "--json"))
    assert (found["replies"], found["left_out"]) == (2, {"prompt_too_long": 1})


def test_bad_input_is_exit_2_before_any_question_is_sent(serve, measure, tmp_path):
    mock = serve()
    cases = [
        ([], (), "has no rows"),
        ([*held_out("d", 1), *held_out("e", 1, top_p=7)], (), "line 2: generation.top_p"),
        (questions(1), ("--temperature", "nan"), "--temperature"),
        (questions(1), ("--write-replies", tmp_path / "mine.jsonl"), "must be a new file"),
        (questions(1), ("--baseline", "localhost"), "is not a server URL"),
        (questions(1), ("--prompts", tmp_path / "absent.jsonl"), "absent.jsonl"),
    ]
    for rows, flags, said in cases:
        result = measure(mock, rows, *flags)
        assert (result.code, said in result.err, mock.asked) == (2, True, []), result.text


def simulated(random, prompts, rate):
    """Prompts differ in length and in difficulty, and the turns of one prompt are alike."""
    tallies = []
    for prompt in range(prompts):
        passes, own_rate = random.randint(20, 200), random.uniform(rate - 0.5, rate + 0.5)
        tallies += [AcceptedDrafts(prompt, passes, own_rate * passes)] * 3
    return tallies


@pytest.mark.parametrize("prompts", [5, *(pytest.param(count, marks=pytest.mark.slow) for count in (10, 40))])
def test_the_interval_holds_the_true_value_95_times_in_100(prompts):
    random = Random(0)
    intervals = [acceptance(simulated(random, prompts, 1.5)).interval for _ in range(1000)]
    assert 915 <= sum(low <= 2.5 <= high for low, high in intervals) <= 975


def test_the_interval_stays_within_what_a_pass_can_give():
    assert acceptance([AcceptedDrafts("a", 10, 0), AcceptedDrafts("b", 10, 30)], most=4).interval == (1, 4)
    assert acceptance([AcceptedDrafts("a", 10, 0), AcceptedDrafts("a", 10, 30)]).interval is None


def test_no_figure_of_a_part_lies_outside_what_a_pass_can_give(serve, measure):
    """A second answer that is drafted worse than the first leaves the reasoning more drafts than it has passes for."""
    meta = {"completion_tokens": 6, "spec_verify_ct": 4, "spec_num_correct_drafts": 1}
    paths = {"/generate": {"text": "It is 5.", "meta_info": meta}, "/get_server_info": recorded("server_info_spec")}
    reasoning = figures(measure(serve(lambda _: chat(ids=True), **paths), questions(2), "--json"))["parts"]["reasoning"]
    assert (reasoning["accept_length"], reasoning["interval"]) == (4, [4, 4])


def test_two_drafters_are_compared_prompt_by_prompt():
    first = simulated(Random(0), 20, 1.5)
    second = [AcceptedDrafts(t.prompt, t.verify_passes, t.accepted_drafts - 0.01 * t.verify_passes) for t in first]
    assert difference(list(zip(first, second, strict=True))).interval == pytest.approx((0.01, 0.01))
    low, high = difference(list(zip(first, simulated(Random(1), 20, 1.5), strict=True))).interval
    assert high - low > 0.2


def drafting(**changes):
    return {"/get_server_info": {**recorded("server_info_spec"), **changes}}


def test_against_gives_the_paired_difference_overall_and_by_dataset(serve, measure, tmp_path):
    def gaining(gain):
        """Prompts differ by far more than the drafters do, and the second drafter's first reply is a loop."""

        def answer(body):
            number, is_code = int(last_text(body).split()[1]), "code" in last_text(body)
            return looping() if gain and (number, is_code) == (0, False) else chat(10, 4 * number + gain * is_code)

        return serve(answer, **drafting())

    rows = held_out("chat", 6) + held_out("code", 5)
    (tmp_path / "first.json").write_text(measure(gaining(0), rows, "--json").out)
    result = measure(gaining(2), rows, "--against", tmp_path / "first.json", "--json")
    against = figures(result)["against"]
    assert (against["difference"], against["prompts"]) == (pytest.approx(0.1), 10)
    assert 0 < against["interval"][0] < 0.1 < against["interval"][1]
    assert against["datasets"]["code"]["interval"] == pytest.approx([0.2, 0.2])
    assert ("code: +0.200" in result.err, "no clear difference" in result.err) == (True, True)
    assert (against["decided_by"], against["verdict"]) == ("accept_length", "better")


def test_unlike_things_are_not_compared_and_no_question_is_sent(serve, measure, tmp_path):
    rows = held_out("d", 2)
    (tmp_path / "first.json").write_text(measure(serve(**drafting()), rows, "--json").out)
    (tmp_path / "old.json").write_text('{"accept_length": 2.5}')
    reworded = [rows[0], {**rows[1], "messages": [{"role": "user", "content": "Question 9"}]}]
    cases = [
        (drafting(), reworded, (), "the prompts differ"),
        (drafting(), rows, ("--temperature", 0), "the sampling differs"),
        (drafting(model_path="/models/other"), rows, (), "the models differ"),
        (
            {**drafting(model_path=None), "/v1/models": {"data": [{"id": "other"}]}},
            rows,
            (),
            "the models differ",
        ),
        (drafting(), rows, ("--against", tmp_path / "old.json"), "earlier version"),
    ]
    for paths, prompts, flags, said in cases:
        mock = serve(**paths)
        result = measure(mock, prompts, "--against", tmp_path / "first.json", *flags)
        assert (result.code, said in result.err, mock.asked) == (2, True, []), result.text


def with_histogram(*histogram, **keys):
    reply = chat(sum(histogram), sum(drafts * passes for drafts, passes in enumerate(histogram)), ids=True, **keys)
    reply["sglext"]["spec_tokens_details"]["spec_correct_drafts_histogram"] = histogram
    return reply


def test_acceptance_is_shown_by_draft_position_and_by_context(serve, measure):
    mock = serve(lambda _: with_histogram(5, 4, 1, prompt_tokens=250), **drafting())
    found = figures(measure(mock, questions(2), "--json", "--no-split"))
    assert [tuple(position.values()) for position in found["positions"]] == [(0.5, 0.5), (0.1, 0.2), (0, 0)]
    assert (list(found["prompt_lengths"]), list(found["contexts"])) == (["under 256"], ["256 to 1,023"])


SIZES = {"rows": 9, "tokens": 90, "loss_tokens": 50, "longest_row": 1000, "longest_stored_row": 1000}
SPOKEN = sorted(set(recorded("generate_spec")["output_ids"]))


@pytest.mark.parametrize(
    ("causes", "tokens", "accuracy", "sizes"),
    [
        (set(), SPOKEN, 0.6, {}),
        ({"vocabulary_coverage"}, SPOKEN[:4], 0.6, {}),
        ({"vocabulary_map"}, SPOKEN[::-1], None, {}),
        ({"long_contexts"}, SPOKEN, 0.6, {"longest_row": 100}),
        ({"thinking_mode"}, SPOKEN, 0.6, {"reasoning": ["none"]}),
        ({"below_validation"}, SPOKEN, 0.95, {}),
    ],
)
def test_a_cause_is_named_only_where_there_is_evidence(serve, measure, tmp_path, causes, tokens, accuracy, sizes):
    training = {"accuracy": accuracy, "export": {**SIZES, "reasoning": ["required"], **sizes}}
    keys = {"vocab_size": 1000, "draft_vocab_size": len(tokens), "eagle3_pipeline": {"training": training}}
    drafter = write_served(tmp_path / "drafter", {**map_of(tokens), "t2d": None}, **keys)

    def answer(body):
        return with_histogram(9, 1, prompt_tokens=500) if last_text(body) < "Question 2" else with_histogram(2, 8)

    mock = serve(answer, **drafting(speculative_draft_model_path=str(drafter)))
    result = measure(mock, questions(4), "--json", "--no-split")
    found = figures(result)
    assert found["causes"].keys() == causes
    assert all(cause in result.err for cause in found["causes"].values())
    assert (found["drafter"]["hidden_state_bytes"], found["drafter"]["training"]["export"]["loss_tokens"]) == (64, 50)


def test_a_drafter_on_another_machine_is_read_from_a_copy(serve, measure, tmp_path):
    mock = serve(**drafting())
    without = measure(mock, questions(1), "--json")
    assert (figures(without)["drafter"]["digest"], "--drafter DIR" in without.err) == (None, True)
    assert figures(measure(mock, questions(1), "--json", "--drafter", write_served(tmp_path / "d")))["drafter"][
        "digest"
    ]


BLOCK_DRAFTER = {"speculative_algorithm": "DFLASH", "speculative_num_steps": 1, "speculative_num_draft_tokens": 16}


def test_the_ceiling_is_the_number_of_draft_tokens_and_not_of_steps(serve, measure):
    result = measure(serve(lambda _: chat(10, 50), **drafting(**BLOCK_DRAFTER)), questions(3))
    assert "Acceptance length 6.00 of at most 16" in result.out


def test_a_figure_past_the_ceiling_is_an_error_unless_the_depth_adapts(serve, measure):
    result = measure(serve(lambda _: chat(10, 50), **drafting()), questions(3), "--json")
    assert (result.code, "6.00" in result.err, "at most 4" in result.err, result.out) == (1, True, True, "")
    adapting = serve(lambda _: chat(10, 50), **drafting(speculative_adaptive=True))
    assert figures(measure(adapting, questions(3), "--json"))["accept_length"] == 6


def test_an_unknown_algorithm_is_measured_from_its_counters_with_no_ceiling(serve, measure):
    fork = drafting(speculative_algorithm="DDTREE", speculative_num_steps=1, speculative_num_draft_tokens=4)
    found = figures(measure(serve(lambda _: chat(10, 50), **fork), questions(3), "--json"))
    assert (found["accept_length"], found["draft_tokens"], found["algorithm"]) == (6, None, "DDTREE")


def saved(result, path, seconds_a_reply):
    """Save a result as if each reply had taken about this long."""
    found = figures(result)
    for of_dataset in found["time_by_prompt"].values():
        of_dataset.update({prompt: (seconds_a_reply * (1 + n / 100), 15) for n, prompt in enumerate(of_dataset)})
    path.write_text(json.dumps({**found, "tokens_per_second": 15 / seconds_a_reply}))
    return path


@pytest.fixture
def steady(monkeypatch):
    """Make each request take one second by the clock of `measure`, if only one is in flight."""
    monkeypatch.setattr("pipeline.measure.counters.time", SimpleNamespace(monotonic=itertools.count().__next__))
    return ("--concurrency", 1, "--json")


@pytest.mark.parametrize(("seconds", "verdict"), [(0.5, "worse"), (2, "better")])
def test_between_drafters_of_different_depths_the_speed_decides(serve, measure, steady, tmp_path, seconds, verdict):
    shallow = saved(measure(serve(**drafting()), questions(6), *steady), tmp_path / "shallow.json", seconds)
    deep = serve(lambda _: chat(10, 50), **drafting(**BLOCK_DRAFTER))
    result = measure(deep, questions(6), "--against", shallow, *steady)
    against = figures(result)["against"]
    assert against["difference"] > 2
    assert (against["speed_up"], against["decided_by"], against["verdict"]) == (seconds, "speed_up", verdict)
    assert against["speed_up_interval"][0] < seconds < against["speed_up_interval"][1]
    assert f"{verdict.capitalize()}. The speed decides" in result.err

    elsewhere = measure(deep, questions(6), "--against", shallow, "--concurrency", 2, "--json")
    against = figures(elsewhere)["against"]
    assert (against["speed_up"], against["verdict"], "No verdict" in elsewhere.err) == (None, "unclear", True)


def test_a_saved_result_with_no_drafter_gives_the_speed_up(serve, measure, steady, tmp_path):
    plain = serve(
        usual="chat_spec_no_drafter", **drafting(speculative_algorithm=None, speculative_num_draft_tokens=None)
    )
    result = measure(plain, questions(6), *steady)
    assert (figures(result)["accept_length"], "mis-converted" in result.err, "no drafter" in result.err) == (
        1,
        False,
        True,
    )
    without = saved(result, tmp_path / "plain.json", 3)
    found = figures(measure(serve(**drafting()), questions(6), "--against", without, *steady))
    assert (found["speed_up"], found["against"]["speed_up"], found["against"]["verdict"]) == (3, 3, "better")
    assert measure(plain, questions(6), "--against", without, *steady).code == 3, "the drafter was forgotten"
    assert measure(serve(usual="chat_spec_no_drafter"), questions(6), *steady).code == 3, "it may hide its counters"


def test_the_causes_of_a_low_result_are_those_of_the_drafters_kind(serve, measure, tmp_path):
    drafter = block_checkpoints.write_served(tmp_path / "d", tensors={"hidden_norm.weight": None})
    paths = drafting(**BLOCK_DRAFTER, speculative_draft_model_path=str(drafter))
    result = measure(serve(lambda _: chat(20, 1), **paths), questions(3), "--json")
    assert "hidden_norm.weight is missing" in figures(result)["causes"]["weights"]
    assert ("mask token" in result.err, "vocabulary map" in result.err) == (True, False)


@pytest.mark.parametrize("tree", [{}, {"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}])
def test_a_result_of_the_previous_release_can_still_be_compared_with(serve, measure, tmp_path, tree):
    """That release stored steps + 1 as draft_tokens, and had no draft_steps, model_path or data_path."""
    mock = serve(**drafting(**tree))
    old = {**figures(measure(mock, questions(3), "--json")), "draft_tokens": 4}
    del old["draft_steps"], old["model_path"], old["drafter"]["training"]["data_path"]
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert figures(measure(mock, questions(3), "--json", "--against", tmp_path / "old.json"))["against"]["prompts"] == 3


@pytest.mark.parametrize(
    ("name", "path", "flags", "code"),
    [
        ("other", None, (), 2),
        ("other", None, ("--model", "tiny-think"), 2),
        ("tiny-think", "/models/Kimi-K2.6", (), 2),
        ("another-name", "moonshotai/Kimi-K2.5", (), 0),
    ],
)
def test_a_baseline_with_another_model_is_exit_2(serve, measure, name, path, flags, code):
    mock = serve(**drafting(model_path="/models/Kimi-K2.5"))
    pages = {"/v1/models": {"data": [{"id": name}]}, "/get_server_info": {"model_path": path}}
    result = measure(mock, questions(1), "--baseline", serve(usual="chat_spec_no_drafter", **pages).url, *flags)
    assert (result.code, "Speed-up" in result.out, bool(mock.asked)) == (code, not code, not code), result.text


@pytest.mark.parametrize(
    ("kind", "name"),
    [("messages", ""), ("messages", "train.jsonl"), pytest.param("speculators", "", marks=pytest.mark.slow)],
)
def test_an_exports_training_rows_are_not_measured_on(serve, tmp_path, kind, name):
    export(by_hand(tmp_path, "org/model"), "set", "--format", kind)
    mock = serve()
    result = command("measure", "--base-url", mock.url, "--prompts", tmp_path / "set" / name)
    assert (result.code, "--holdout" in result.err, mock.asked) == (2, True, []), result.text


def drafter_trained_on(data, *flags):
    """Convert a checkpoint whose training command names this export."""
    checkpoint = trained_with(write_checkpoint(data.with_name(f"{data.name}-saved")), "--data-path", data, *flags)
    drafter = data.with_name(f"{data.name}-drafter")
    assert command("convert", checkpoint, "--to", drafter).code == 0
    return drafter


def serving(serve, drafter):
    return serve(**drafting(speculative_draft_model_path=str(drafter)))


def test_prompts_that_the_drafter_was_trained_on_are_refused_even_after_its_export_is_gone(serve, measure, tmp_path):
    export(by_hand(tmp_path, "org/model"), "set", "--holdout", 2)
    mock = serving(serve, drafter_trained_on(tmp_path / "set"))
    assert command("measure", "--base-url", mock.url, "--prompts", tmp_path / "set").code == 0
    mock.asked.clear()
    shutil.rmtree(tmp_path / "set")
    result = measure(mock, [{"prompt": f"Question  {number}?"} for number in range(7)])
    assert (result.code, "trained on 4 of these 7" in result.err, mock.asked) == (2, True, []), result.text
    assert "Question" not in result.text


def test_a_held_out_line_is_judged_by_its_stored_key_which_covers_its_later_turns(serve, measure, tmp_path):
    export(by_hand(tmp_path, "org/model"), "set")
    mock = serving(serve, drafter_trained_on(tmp_path / "set"))
    (line,) = held_out("d", 1)
    line.update(id="new", messages=[{"role": "user", "content": "Question 0"}])
    assert measure(mock, [line]).code == 2
    assert measure(mock, [{**line, "conversation_key": "of a longer conversation"}]).code == 0


def test_a_fine_tuned_drafter_remembers_what_the_drafter_before_it_was_trained_on(serve, measure, tmp_path):
    write_target(tmp_path / "model")
    export(by_hand(tmp_path, tmp_path / "model"), "first")
    (tmp_path / "later").mkdir()
    later = by_hand(tmp_path / "later", tmp_path / "model", prompts=2)
    export(later, tmp_path / "second", "--from-drafter", drafter_trained_on(tmp_path / "first"))
    tuned = drafter_trained_on(tmp_path / "second", "--from-pretrained", tmp_path / "second/drafter")
    assert "trained on 6 of these 7" in measure(serving(serve, tuned), questions(7)).err


@pytest.mark.parametrize("converted_by", [pytest.param("this release", marks=pytest.mark.slow), "the previous release"])
def test_an_export_of_the_previous_release_is_read_for_its_prompt_ids(serve, tmp_path, converted_by):
    project = by_hand(tmp_path, "org/model")
    export(project, "old")
    (tmp_path / "old" / trained.FILE).unlink()
    drafter = drafter_trained_on(tmp_path / "old")
    if converted_by == "the previous release":
        (drafter / trained.FILE).unlink()
        (drafter / "config.json").write_text((drafter / "config.json").read_text().replace("data_path", "unknown"))
    export(project, "new", "--holdout", 2)
    result = command("measure", "--base-url", serving(serve, drafter).url, "--prompts", tmp_path / "new")
    assert (result.code, "trained on 2 of these 2" in result.err) == (2, True), result.text


def test_a_prompt_with_a_secret_is_not_sent(serve, measure):
    mock, secret = serve(), {"prompt": "Question: why is ghp_" + "a8Kq2ZxT7mWv4Rb9LcY1sDf6Hj3Np5Ue0GiO" + " refused?"}
    result = measure(mock, [*questions(2), secret])
    assert (result.code, len(mock.asked), "skipped 1" in result.err, "ghp_" in result.text) == (0, 2, True, False)
    assert (measure(mock, [secret]).code, len(mock.asked)) == (2, 2)


def test_a_servers_message_that_quotes_the_prompt_is_not_logged(serve, measure):
    mock = serve(lambda body: (500, {"error": f"Cannot handle {last_text(body)[9:]!r}"}))
    result = measure(mock, [{"prompt": "Question about the biopsy of my neighbour"}])
    assert (result.code, "HTTP 500" in result.err, "biopsy" in result.text) == (3, True, False)


def test_a_column_that_may_be_part_of_the_prompt_is_refused_unless_it_is_ignored(serve, measure):
    mock, rows = serve(), [{"prompt": "Question 0", "passage": "Rye dough needs a long rest before it is baked."}]
    refused = measure(mock, rows)
    assert (refused.code, "--ignore-column" in refused.err, mock.asked) == (2, True, [])
    assert measure(mock, rows, "--ignore-column", "passage").code == 0
    assert [last_text(body) for body in mock.asked] == ["Question 0"]


def test_a_held_out_session_is_replayed_at_all_depths_on_its_recorded_history(serve, tmp_path):
    log, history, made = Log(), [], []
    for turn in range(40):
        reply = {"role": "assistant", "content": prose(Random(turn), 12), "reasoning_content": "I add."}
        made.append(log.exchange([*history, {"role": "user", "content": f"Question {turn}"}], reply))
        history = [*made[-1].chat["messages"], reply]
    other = log.exchange([{"role": "user", "content": "Question 99"}], reply)
    (path := tmp_path / "server.log").write_text("".join(log.lines(*made, other)))
    project = Project(tmp_path)
    assert project("ingest", path, "--model", "m").code == 0
    for seed in itertools.count():  # until the long session is the one that is held out
        export(project, f"set{seed}", "--holdout", 1, "--new-holdout", "--seed", seed)
        if "later_steps" in (holdout := tmp_path / f"set{seed}/holdout.jsonl").read_text():
            break
    mock = serve(lambda body: chat(prompt_tokens=1000 * len(body["messages"])))
    found = figures(command("measure", "--base-url", mock.url, "--prompts", holdout, "--json"))
    depths = [[one.chat["messages"] for one in made].index(body["messages"]) for body in mock.asked]
    assert (len(depths), depths[0], depths[-1]) == (16, 0, 39)
    assert max(later - earlier for earlier, later in itertools.pairwise(depths)) == 3
    assert list(found["prompt_lengths"])[-2:] == ["32,768 to 65,535", "65,536 to 131,071"]
