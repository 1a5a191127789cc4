"""A crash at each write, rename and delete of the store in turn."""

from collections import Counter

import pytest

from support import asked, dialogues, flip

CRASHED = 99
pytestmark = pytest.mark.slow


def test_a_run_that_crashes_anywhere_pays_again_only_for_the_request_in_flight(project, server, crash_points):
    project.prompts(dialogues(3)).run("--plan-only")
    for number in crash_points("run", *project.flags("--shard-rows", 2, "--concurrency", 1)):
        assert project("validate").code == 0, number
        project.run()
        project.assert_complete(6)
        assert sum(times - 1 for times in Counter(asked(server)).values()) <= 2, number


@pytest.mark.parametrize("by", ["run", "validate"])
def test_a_quarantine_that_crashes_anywhere_keeps_the_intact_conversations(project, server, crash_points, by):
    project.prompts(dialogues(4)).run("--shard-rows", 4)
    shard = project.shards()[0]
    flip(shard, shard.read_bytes().index(b"Okay"))
    damaged = shard.read_bytes()
    arguments = (
        ("run", *project.flags("--plan-only")) if by == "run" else ("validate", "--out", project.out, "--quarantine")
    )
    for number in crash_points(*arguments):
        project.run()
        project.assert_complete(8)
        assert len(asked(server)) == 2, number
        assert (project.out / "d/quarantine" / shard.name).read_bytes() == damaged
