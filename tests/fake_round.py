"""Stand-ins for SGLang and for the trainer in a round of `finetune`. As a program, this file is the Python of both.

The program notes what it does in the file that $EVENTS names, and hangs at the event that $HANG_AT names. The fake
trainer writes $QUALITY into the weights, and the fake server accepts about that many drafts in each pass.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import block_checkpoints
import numpy as np
from checkpoints import HIDDEN, ONE_IN_BFLOAT16
from safetensors.numpy import save_file

from lab.environments import ROOT
from lab.processes import executable
from pipeline.capture.hook.hidden_state_hook import states_file
from pipeline.drafters.weights import read_tensors

REPLY = ROOT / "tests/fixtures/wire/sglang-0.5.23-eagle3/chat_spec_details.json"


def fake_python(folder):
    return executable(folder / "fake-python", f'PYTHONPATH={ROOT}:{ROOT}/tests exec {sys.executable} {__file__} "$@"')


def note(event):
    if "EVENTS" in os.environ:
        with Path(os.environ["EVENTS"]).open("a") as file:
            print(event, file=file)
    if os.environ.get("HANG_AT") == event:
        time.sleep(300)


class FakeSglang(ThreadingHTTPServer):
    """Takes SGLang's flags. `spoil` may change the tensors and the metadata of a row's file before it is written."""

    request_queue_size = 128

    def __init__(self, words):
        self.flags = dict(pairwise(words))
        super().__init__(("127.0.0.1", int(self.flags["--port"])), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.drafter = self.flags.get("--speculative-draft-model-path")
        self.info = {
            "model_path": self.flags["--model-path"],
            "forward_hooks": json.loads(self.flags.get("--forward-hooks", "null")),
            "speculative_algorithm": self.drafter and self.flags["--speculative-algorithm"],
            "speculative_draft_model_path": self.drafter,
            "speculative_num_draft_tokens": self.drafter and 8,
        }
        self.prefilled, self.spoil = [], lambda row, tensors, metadata: None

    def respond(self, path, body):
        if path == "/generate":
            return self.capture(body)
        if path == "/v1/chat/completions":
            return self.chat(body)
        return {"/v1/models": {"data": [{"id": "m"}]}, "/get_server_info": self.info}.get(path, {})

    def capture(self, body):
        config = self.info["forward_hooks"][-1]["config"]
        self.prefilled.append(body)
        for window in body["rid"].split("_")[1:-1]:
            row, start, end = map(int, window.split("-"))
            note(f"capture {row}")
            states = np.ones((end - start, len(config["layer_ids"]) + 1, HIDDEN), np.float16)
            tensors = {"token_ids": np.array(body["input_ids"][start:end], np.int64), "hidden_states": states}
            metadata = {"start": str(start), "layer_ids": str(config["layer_ids"])}
            self.spoil(row, tensors, metadata)
            if tensors:
                save_file(tensors, states_file(Path(config["folder"]), row), metadata)
        return {}

    def chat(self, body):
        reply = json.loads(REPLY.read_text())["body"]
        if body["max_tokens"] > 10:  # and so not the probe
            note("measure with a capture server" if self.info["forward_hooks"] else "measure")
        if not self.drafter:
            time.sleep(0.2)
            return {**reply, "sglext": None}
        norm = read_tensors([Path(self.drafter, "model.safetensors")])["norm.weight"].read()
        accepted = int(4 * norm[0]) + len(body["messages"][-1]["content"]) % 2
        reply["sglext"]["spec_tokens_details"].update(spec_verify_ct=4, spec_num_correct_drafts=accepted)
        return reply


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        data = json.dumps(self.server.respond(self.path, body)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def of_quality(quality):
    """Return the tensor from which the fake server reads how many drafts a pass accepts: 1, 2 or 4. 0 gives NaN."""
    bits = ONE_IN_BFLOAT16 + 128 * [1, 2, 4].index(quality) if quality else 0x7FC0
    return {"norm.weight": np.full(HIDDEN, bits, "<u2")}


def train(words):
    flags = dict(pairwise(words))
    if "--no-such-flag" in words:
        sys.exit("unrecognized arguments: --no-such-flag")
    if "--dry-run" in words:
        return note("check the trainer")
    note(f"train as rank {os.environ.get('RANK')} of {os.environ.get('WORLD_SIZE')}")
    if "--too-large" in words:
        sys.exit("CUDA out of memory")
    rows = json.loads(Path(flags["--data-path"], "export.json").read_text())["rows"]
    assert len(list(Path(flags["--data-path"]).glob("hidden_states/hs_*"))) == rows
    # Like speculators, this resumes after the highest folder, whatever it holds.
    first = max((int(path.name) + 1 for path in Path(flags["--save-path"]).glob("*")), default=0)
    for epoch in range(first, int(flags["--epochs"]) if os.environ.get("RANK", "0") == "0" else 0):
        folder, tensors = Path(flags["--save-path"], str(epoch)), of_quality(int(os.environ.get("QUALITY", 4)))
        block_checkpoints.write_trained(folder, path=flags["--verifier-name-or-path"], tensors=tensors)
        note(f"epoch {epoch}")
        (folder / "training_state.json").write_text(json.dumps({"epoch": epoch, "local_step": 0}))
    return None


if __name__ == "__main__":
    if sys.argv[1] == "-c":
        print({"sglang": os.environ.get("SGLANG", "0.5.23"), "speculators": "0.9.0"}.get(sys.argv[-1], 8))
    elif sys.argv[2] == "speculators.train":
        train(sys.argv)
    else:
        note("load")
        FakeSglang(sys.argv).serve_forever()
