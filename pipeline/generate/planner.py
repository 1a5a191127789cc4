"""Freeze the plans that are missing or stale, in a process of its own.

Reading five million rows must not hold the interpreter lock against the workers, nor leave its memory behind. The
child checks every source first, so that a wrong one shows at once, then plans them in order.
"""

import asyncio
import os
import pickle
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from pipeline.config import Dataset
from pipeline.errors import PipelineError, UsageError, explain_os_error
from pipeline.prompts.loading import Census, load_prompts
from pipeline.prompts.plan import current_plan, freeze, planning
from pipeline.prompts.sampling import sample_lines
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder

CHECKED_PROMPTS = 50


class Planner:
    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child

    async def next(self) -> Any:
        """First whether any source declares tools, then for each dataset the lines to log about it."""
        assert self._child.stdout
        if not (line := await self._child.stdout.readline()):
            raise PipelineError(
                "Reading the sources ended abruptly, perhaps for lack of memory. Run the command again."
            )
        message = orjson.loads(line)
        if "error" in message:
            raise (UsageError if message["usage"] else PipelineError)(message["error"])
        return message["result"]


@asynccontextmanager
async def start_planner(out: Path, datasets: Sequence[Dataset]) -> AsyncIterator[Planner]:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(os.path.abspath, sys.path)))},
        start_new_session=True,  # Ctrl-C is for the parent
        limit=1 << 24,
    )
    assert child.stdin
    try:
        child.stdin.write(pickle.dumps((out, list(datasets))))
        yield Planner(child)
    finally:
        child.stdin.close()
        await child.wait()


def touched_ids(folder: Folder) -> set[str]:
    inventory = take_inventory(folder)
    return {*inventory.done, *inventory.rejected, *inventory.unfinished}


def make_plan(folder: Folder, dataset: Dataset) -> list[str]:
    folder.create()
    with planning(folder.path):
        if current_plan(folder.path, dataset):  # another rank was first
            return []
        census = Census()
        lines = sample_lines(dataset, census, touched_ids(folder), folder.path)
        return census.summary(freeze(folder.path, dataset, lines, lambda: vars(census)).size, dataset.count)


def _tell(**message: Any) -> None:
    sys.stdout.buffer.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))
    sys.stdout.flush()


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _serve() -> None:
    out, datasets = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        first = [list(islice(load_prompts(dataset, Census()), CHECKED_PROMPTS)) for dataset in datasets]
        _tell(result=any(prompt.tools for prompts in first for prompt in prompts))
        for dataset in datasets:
            _tell(result=make_plan(Folder(out, dataset.name), dataset))
    except (PipelineError, OSError) as error:
        text = explain_os_error(error) if isinstance(error, OSError) else str(error)
        _tell(error=text.encode(errors="backslashreplace").decode(), usage=isinstance(error, UsageError))


if __name__ == "__main__":
    _serve()
