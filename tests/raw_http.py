"""Requests to a server in plain HTTP, without the pipeline's client."""

import json
from contextlib import contextmanager
from http.client import HTTPConnection


@contextmanager
def posted(url, path, body):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=200)
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response
    finally:
        connection.close()


def post(url, path, body, status=200):
    with posted(url, path, body) as response:
        assert response.status == status
        return json.load(response)


def events(url, path, body):
    with posted(url, path, body) as response:
        assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
        *lines, done = [line.removeprefix(b"data: ") for line in response.read().split(b"\n\n") if line]
    assert done == b"[DONE]"
    return [json.loads(line) for line in lines]


def chat(text, **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 400, **more}


def prompt_ids(url, text, **more):
    return post(url, "/tokenize", {"model": "m", "messages": chat(text)["messages"], **more})["tokens"]


def generate(ids, stream=True, **sampling):
    return {
        "input_ids": ids,
        "stream": stream,
        "sampling_params": {"temperature": 0, "max_new_tokens": 400, **sampling},
    }
