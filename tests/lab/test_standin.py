"""The stand-in's books and the bad week's judge, since the benchmark's figures come from them."""

from http.client import HTTPException

import pytest
from raw_http import chat, events, generate, post, posted, prompt_ids

from lab.benchmarks import bad_week, week
from lab.benchmarks.week import PROMPTS, Trouble, healthy_reply
from lab.standin import language
from lab.standin.engine import Hardware
from lab.standin.server import CHAT, StandIn
from support import until


def test_the_books_count_an_aborted_reply_up_to_its_abort():
    with StandIn(Hardware(speed=100)) as server:
        whole = post(server.url, CHAT, chat("Say cat.", max_tokens=5))["usage"]["completion_tokens"]
        with posted(server.url, "/generate", generate(prompt_ids(server.url, "Think forever."), max_new_tokens=16000)):
            until(lambda: server.generated > 15)
        until(lambda: "Think forever." in server.generated_by_prompt)
        assert (server.aborted, server.engine.running) == (1, {})
        assert 10 <= server.generated_by_prompt["Think forever."] == server.generated - whole < 16000


def test_a_crash_drops_the_request_and_keeps_the_books():
    with StandIn(restart_seconds=0, faults_of=lambda body: ["crash"] * (body["max_tokens"] == 1)) as server:
        post(server.url, CHAT, chat("Say cat.", max_tokens=5))
        with pytest.raises((HTTPException, ConnectionError)):
            post(server.url, CHAT, chat("Say cat.", max_tokens=1))
        until(lambda: server.crashes and server.is_up)
        post(server.url, CHAT, chat("Say cat.", max_tokens=5))
        assert (server.crashes, server.generated) == (1, 10)


@pytest.mark.slow
def test_a_proxy_cuts_a_silent_request_and_lets_a_longer_stream_through():
    with StandIn(Hardware(speed=100), idle_timeout=1) as server:
        with posted(server.url, CHAT, chat("Think forever.", max_tokens=16000)) as response:
            assert response.status == 504
        last = events(server.url, CHAT, chat("Think forever.", max_tokens=150, stream=True))[-1]
        assert last["choices"][0]["finish_reason"] == "length"


def test_every_week_has_every_trouble_and_follows_its_seed():
    troubles = [[event.trouble for event in week.bad_week(seed, 2).events] for seed in (1, 1, 2)]
    assert troubles[0] == troubles[1] != troubles[2]
    assert sorted(troubles[0]) == sorted([*Trouble, Trouble.SIGTERM])


def test_the_three_real_weeks_together_have_every_trouble():
    assert {event.trouble for seed in (1, 2, 3) for event in week.real_week(seed).events} == set(Trouble)


def test_the_judge_tells_good_rows_from_cut_doubled_and_missing_ones():
    schedule = week.bad_week(1, 1)
    first, second = [prompt for prompt in schedule.prompts if prompt != schedule.poison][:2]
    good, other = (language.render(chat(prompt), "", True) + healthy_reply(prompt) for prompt in (first, second))
    stored = bad_week.judge(schedule, iter([good, good, other[:-1]]))
    assert stored == bad_week.Stored(good_tokens=len(healthy_reply(first)), bad_rows=2, lost=PROMPTS - 3)
