"""What the capture hook costs a real SGLang server, and how exact the states are, with SmolLM2-135M on the CPU."""

import json
import shutil
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from secrets import token_hex

from lab import real
from lab.capturing import export_of_sessions, served
from lab.commands import with_trainers
from pipeline.capture.capturing import IN_FLIGHT, capture
from pipeline.capture.needs import Needs, Prefill
from pipeline.core.event_loop import run_coroutine

ROUNDS = 3
SESSIONS = [1, 1, 1, 2, 2, 3, 5]
WINDOWS = ("--drafter-kind", "dflash", "--max-length", 256, "--long-rows", "window")
CHUNKS = ("--chunked-prefill-size", 512)


def _prefill(url: str, prefill: Prefill) -> None:
    body = {
        "input_ids": prefill.token_ids.tolist(),
        "extra_key": token_hex(8),
        "sampling_params": {"max_new_tokens": 1},
    }
    request = urllib.request.Request(f"{url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()


def capture_speed(scratch: Path) -> Iterator[str]:
    """Two servers take turns with the same rows. One has the hook, and the other has no flag for capturing at all."""
    model = real.hub_model()
    needs = Needs.of(export_of_sessions(scratch, model, SESSIONS, *WINDOWS))
    plain_seconds, hook_seconds = [], []
    with ExitStack() as stack:
        plain = stack.enter_context(served(scratch / "plain", "--model", model, *CHUNKS))
        hooked = stack.enter_context(served(scratch / "hook", "--model", model, *CHUNKS, "--capture", needs.export))
        for _ in range(ROUNDS):
            shutil.rmtree(needs.folder, ignore_errors=True)
            started = time.perf_counter()
            with ThreadPoolExecutor(IN_FLIGHT) as clients:
                list(clients.map(partial(_prefill, plain), needs.prefills()))
            plain_seconds.append((between := time.perf_counter()) - started)
            run_coroutine(capture(needs, hooked))
            hook_seconds.append(time.perf_counter() - between)
    with_hook, without = (ROUNDS * needs.states.prefill_tokens / sum(one) for one in (hook_seconds, plain_seconds))
    yield f"capture: {with_hook:.0f} tokens/s, which is {with_hook / without:.0%} of the {without:.0f} with no hook"
    yield _error(model, needs, "0.5.23", "float32")


def capture_error(scratch: Path) -> Iterator[str]:
    model = real.hub_model()
    needs = Needs.of(export_of_sessions(scratch, model, SESSIONS, *WINDOWS))
    for version, dtype in (("0.5.23", "bfloat16"), ("1.0.1", "float32"), ("1.0.1", "bfloat16")):
        shutil.rmtree(needs.folder, ignore_errors=True)
        with served(scratch, "--model", model, *CHUNKS, "--capture", needs.export, version=version, dtype=dtype) as url:
            run_coroutine(capture(needs, url))
        yield _error(model, needs, version, dtype)


def _error(model: Path, needs: Needs, version: str, dtype: str) -> str:
    found = with_trainers("-m", "lab.reference_states", model, needs.export)
    errors = f"{found['mean_error']:.1e} on average and {found['largest_error']:.1e} at most"
    return f"capture on SGLang {version} in {dtype}: in {found['rows']} rows, a state's relative error is {errors}"


PARTS = (capture_speed, capture_error)
