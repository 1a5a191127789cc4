"""What `Client` makes of a request and its reply, on a route that needs no server."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from pipeline.core.config import Generation
from pipeline.core.records import Unfinished
from pipeline.server.client import Client
from pipeline.server.request import Request


def test_a_reply_is_continued_only_in_the_thinking_mode_that_began_it():
    client, ids = Client(SimpleNamespace(continues=True), "m", weights="w"), np.arange(5, dtype=np.int32)
    start = Unfinished("c", 0, ids, ids, client.signature(Generation()))

    def is_continued(start, **settings):
        return client.adapt(Request([], None, Generation(**settings), 64, start)).start is not None

    assert is_continued(start)
    assert not is_continued(start, reasoning="none")
    without_the_mode = "b3030da20464028c1bffa6cd4d6ef7b79e6b28a282509220"  # as earlier releases stored it
    assert is_continued(replace(start, made_by=without_the_mode))
