"""Send an export's rows to a capture server, and check each file that the server writes.

The files are the only record of progress. So a second run checks them all, and asks again for any that is not right.
"""

import asyncio
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from tqdm import tqdm

from pipeline.capture.hook.hidden_state_hook import pending_file, request_id, states_file
from pipeline.capture.needs import Needs, Prefill
from pipeline.capture.state_files import MISSING, fault_of
from pipeline.client.connection import Connection, parse
from pipeline.core.errors import NoServerError, PipelineError, UsageError
from pipeline.core.identity import names_match
from pipeline.core.records import Failure, Reason
from pipeline.core.text import one_line
from pipeline.core.workers import for_each
from pipeline.export_files.manifest import check_export

IN_FLIGHT = 64  # enough short rows to fill the server's batches while earlier files are written and checked
POLL_SECONDS, POLLS_PER_CHECK = 0.02, 250  # While a file is being written, the server is checked every five seconds.
UNSET_VERSION = "default"  # what SGLang reports unless it is given --weight-version
RESUMES = "The stored files are kept. Run the same command again to resume."


class _Hook(BaseModel):
    config: dict[str, Any] | None = None


class _Server(BaseModel):
    model_path: str = ""
    weight_version: str | None = None
    dtype: str = "auto"
    forward_hooks: list[_Hook] | None = None


@dataclass(frozen=True)
class Captured:
    rows: int  # how many rows this run stored
    size: int  # the bytes of all the export's files


async def capture(needs: Needs, url: str) -> Captured:
    if damaged := [verdict.path for verdict in check_export(needs.export) if verdict.problems]:
        raise PipelineError(f"{one_line(damaged[0])} is damaged. Copy the export again, or export again.")
    needs.folder.mkdir(exist_ok=True)
    for leftover in needs.folder.glob(".hs_[0-9]*"):  # from a server that was killed while it wrote
        leftover.unlink(missing_ok=True)
    if prefills := list(_unfinished(needs)):
        connection = Connection(url)
        try:
            server = parse(_Server, await connection.get("/get_server_info"), "the server's settings")
            _require_fit(server, needs, url)
            _require_room(needs, prefills, server)
            await _send_all(connection, needs, prefills)
        except Failure as failure:
            raise _explained(failure, url) from None
        finally:
            await connection.close()
        os.sync()
    size = sum(states_file(needs.folder, row).stat().st_size for row in range(needs.manifest.rows))
    return Captured(sum(len(prefill.windows) for prefill in prefills), size)


def _unfinished(needs: Needs) -> Iterator[Prefill]:
    """Yield the requests for the rows whose files are missing or wrong."""
    with tqdm(total=needs.manifest.rows, desc="checking files", unit=" rows", disable=None, leave=False) as bar:
        for prefill in needs.prefills():
            ids = prefill.token_ids
            if windows := tuple(window for window in prefill.windows if fault_of(needs, window, ids)):
                yield replace(prefill, windows=windows)
            bar.update(len(prefill.windows))


def _require_fit(server: _Server, needs: Needs, url: str) -> None:
    wanted, cure = needs.states, f"python -m pipeline.serve --capture {one_line(needs.export)} --model PATH"
    if not any(hook.config == needs.hook_config for hook in server.forward_hooks or ()):
        raise NoServerError(
            f"{url} was not started to capture the layers {wanted.layer_ids} into {one_line(needs.folder)}. Start "
            f"SGLang on this machine with: {cure}"
        )
    if not names_match(wanted.model, server.model_path):
        raise NoServerError(
            f"{url} has the model {one_line(server.model_path)}, and the rows are from {one_line(wanted.model)}. A "
            f"drafter must learn from the hidden states of that model. Start SGLang with: {cure}"
        )
    known = set(wanted.weight_versions) - {UNSET_VERSION}
    if known and server.weight_version not in (*known, UNSET_VERSION, None):
        raise NoServerError(
            f"{url} has the weight version {one_line(server.weight_version)}, and the rows are from "
            f"{one_line(', '.join(sorted(known)))}. Start SGLang with the weights that made the rows."
        )


def _require_room(needs: Needs, prefills: list[Prefill], server: _Server) -> None:
    windows = [window for prefill in prefills for window in prefill.windows]
    needed = needs.states.bytes_for(sum(window.end - window.start for window in windows), server.dtype)
    replaced = (states_file(needs.folder, window.row) for window in windows)
    free = shutil.disk_usage(needs.folder).free + sum(path.stat().st_size for path in replaced if path.exists())
    if needed > free:
        raise UsageError(
            f"The hidden states need {tqdm.format_sizeof(needed, 'B')} more, and {one_line(needs.folder)} has "
            f"{tqdm.format_sizeof(free, 'B')} free. Make that folder a link to a larger disk, or make a smaller export "
            "with --loss-tokens. Nothing was sent."
        )


async def _send_all(connection: Connection, needs: Needs, prefills: list[Prefill]) -> None:
    async def store_and_count(prefill: Prefill) -> None:
        await _store(connection, needs, prefill)
        bar.update(prefill.windows[-1].end)

    total = sum(prefill.windows[-1].end for prefill in prefills)
    every = 0.5 if sys.stderr.isatty() else 60  # a log gets a line each minute
    with tqdm(total=total, desc="capturing", unit=" tokens", unit_scale=True, mininterval=every, smoothing=0) as bar:
        await for_each(prefills, store_and_count, IN_FLIGHT)


async def _store(connection: Connection, needs: Needs, prefill: Prefill) -> None:
    """Have the server prefill one request, and raise an error unless all of its files are then right."""
    ids, salt = prefill.token_ids[: prefill.windows[-1].end], secrets.token_hex(8)
    for window in prefill.windows:
        states_file(needs.folder, window.row).unlink(missing_ok=True)
    # The model does not compute the tokens that are in the prefix cache. A key of its own gives the request no hit.
    body = {"input_ids": ids, "rid": request_id(prefill.windows, salt), "extra_key": salt}
    await connection.post("/generate", {**body, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}, None)
    for window in prefill.windows:
        polls = 0
        while pending_file(needs.folder, window.row, salt).exists():
            await asyncio.sleep(POLL_SECONDS)
            if not (polls := (polls + 1) % POLLS_PER_CHECK):
                await connection.get("/v1/models")
        if fault := await asyncio.to_thread(fault_of, needs, window, ids):
            path = states_file(needs.folder, window.row)
            path.unlink(missing_ok=True)
            cause = (
                "The server's log says if it could not write. Otherwise its model does not work with the hook, or it "
                "runs with --enable-dp-attention or a CUDA graph for the prefill."
                if fault == MISSING
                else "Check the server's model, its --dtype and its log."
            )
            raise PipelineError(f"The server has answered, but {one_line(path)} {fault}. {cause} {RESUMES}")


def _explained(failure: Failure, url: str) -> PipelineError:
    said = f"{failure.summary}: {failure.quote}" if failure.quote else failure.summary
    if failure.reason in (Reason.BAD_REQUEST, Reason.PROMPT_TOO_LONG):
        return NoServerError(
            f"{url} refused a row ({said}). If the row is too long, start the server with a higher --context-length. "
            f"{RESUMES}"
        )
    return NoServerError(
        f"{url} does not answer as it should ({said}). Check that `serve --capture` has started it, and that "
        f"OPENAI_API_KEY has its key if it needs one. {RESUMES}"
    )
