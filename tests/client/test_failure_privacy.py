"""A failure's message goes to logs and events, so it holds neither a prompt nor a reply."""

import json

import pytest

from pipeline.client.privacy import withhold_users_text
from pipeline.client.request import Request
from pipeline.core.config import Generation
from pipeline.core.records import Failure, Reason
from support import last_text, questions

PRIVATE = "My diagnosis is lupus"
HIDDEN = "[the rest may quote the prompt or the reply]"


@pytest.mark.simulated
@pytest.mark.parametrize("status", ["400", "500"])
def test_a_prompt_that_the_server_echoes_reaches_only_the_rejects(project, server, status):
    server.faults_of = lambda body: {status, "echo"} if last_text(body) == PRIVATE else ()
    said = project.prompts([*questions(3), {"prompt": PRIVATE}]).run().text
    assert f"HTTP {status}: Cannot handle {HIDDEN}" in said
    assert "lupus" not in said
    assert project.rejects()[0]["detail"] == f"HTTP {status}: Cannot handle {PRIVATE}"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("The scheduler failed.", "The scheduler failed."),
        ("Bad input diagno...", f"Bad input {HIDDEN}"),
        (f"1 validation error: {json.dumps('诊断')}", f"1 validation error{HIDDEN}"),
        ("Cannot parse Take prednisone", f"Cannot parse {HIDDEN}"),
    ],
    ids=["no echo", "cut short", "escaped", "the reply"],
)
def test_a_servers_message_is_cut_where_an_echo_may_begin(message, shown):
    failure = Failure(Reason.SERVER_ERROR, "HTTP 500", quote=message)
    request = Request([{"role": "user", "content": f"{PRIVATE} 诊断"}], None, Generation(), 9)
    withhold_users_text(failure, request, "Take prednisone daily.")
    assert failure.detail == str(failure) == f"HTTP 500: {shown}"
