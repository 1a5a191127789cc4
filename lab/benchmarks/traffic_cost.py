"""What it costs to ingest and to export a made-up log of agents' tool loops, and what merging saves."""

import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

from lab.measuring import measure
from lab.traffic import Log, prose
from pipeline.core import files

STEPS, AT_ONCE = 40, 8
WORDS = 140  # A step then adds about 800 tokens, and a session ends at about 35,000.
PARSE = "import orjson, sys\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line[line.index(b'{'):])"


def _write_log(path: Path, sessions: int) -> int:
    """Write sessions that interleave and share a system prompt. Return the sum of their final lengths in tokens."""
    log, random, own_length = Log(), Random(0), 0
    system = prose(random, 3000)
    with path.open("w") as file:
        for first in range(0, sessions, AT_ONCE):
            loops = [log.tool_loop(random, STEPS, system, WORDS) for _ in range(min(AT_ONCE, sessions - first))]
            for step, requests in enumerate(zip(*loops, strict=True), 1):
                file.writelines(log.line(event, one) for one in requests for event in ("received.openai", "received"))
                file.writelines(log.line("finished", one) for one in requests)
                own_length += sum(len(one.ids) for one in requests) if step == STEPS else 0
    return own_length


def traffic(scratch: Path) -> Iterator[str]:
    path, out, to = scratch / "requests.log", scratch / "out", scratch / "export"
    for sessions in (6, 40, 56):
        with ProcessPoolExecutor(1) as child:  # a command's peak memory would otherwise include this process's
            own_length = child.submit(_write_log, path, sessions).result()
        parsing = measure(sys.executable, "-c", PARSE, path)
        command = (sys.executable, "-m", "pipeline.ingest", path, "--model", "m", "--out", out)
        ingest, again = measure(*command), measure(*command)
        export = measure(sys.executable, "-m", "pipeline.export", "--out", out, "--to", to)
        tokens = files.read_json(to / "export.json")["tokens"]
        yield (
            f"traffic, {sessions} sessions, {path.stat().st_size / 1e6:,.0f} MB: parsing {parsing.seconds:.1f} s; "
            f"ingest {ingest.seconds:.1f} s, {ingest.peak_mb:.0f} MB; again {again.seconds:.1f} s; "
            f"export {export.seconds:.1f} s, {export.peak_mb:.0f} MB, {tokens:,} tokens, "
            f"which is {tokens / own_length:.2%} of the sessions' own length"
        )
        shutil.rmtree(out)
        shutil.rmtree(to)


PARTS = (traffic,)
