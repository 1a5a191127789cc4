"""The peak memory of `validate --quarantine` when every shard of a dataset is damaged, at two sizes of dataset."""

import hashlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lab.measuring import measure
from pipeline.core.records import Completion, Ending, Row
from pipeline.store import views
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder, unique_name
from pipeline.store.schema import Record, to_record
from pipeline.store.settings import Settings, write_settings
from pipeline.store.withholding import seal_shards

SHARD_ROWS, PROMPT_TOKENS, REPLY_TOKENS = 1000, 300, 4000
# Exit code 1 says that damage was found, which is what this benchmark expects.
VALIDATE = "import sys; from pipeline.validate import main; sys.exit(main() != 1)"


def _record(number: int) -> Record:
    ids = np.random.default_rng(number).integers(1000, 100_000, PROMPT_TOKENS + REPLY_TOKENS, np.int32)
    prompt, reply = ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:]
    completion = Completion(prompt, reply, len(prompt), len(reply), "Okay.", "Five.", None, "stop", None, True, None)
    prompt_id = hashlib.sha256(b"%d" % number).hexdigest()[:24]
    return to_record(Row("d", prompt_id, 0, "[]", completion, Ending.COMPLETE, "m", "http://127.0.0.1", 1000))


def _write_damaged(folder: Folder, shards: int) -> None:
    """Write shards of made-up rows and cut each one's end marker, so that every row has to be sealed again."""
    shutil.rmtree(folder.out, ignore_errors=True)
    folder.create()
    write_settings(folder.out, Settings(["required"], ["m"], [{"model": "m", "model_path": None, "template": []}]))
    for first in range(0, shards * SHARD_ROWS, SHARD_ROWS):
        seal_shards(folder, f"{unique_name()}-00000", [_record(first + offset) for offset in range(SHARD_ROWS)])
    views.refresh(folder.out)
    for shard in folder.sealed():
        shard.write_bytes(shard.read_bytes()[:-8])


def quarantine(scratch: Path) -> Iterator[str]:
    folder = Folder(scratch / "out", "d")
    for shards in (2, 20):
        _write_damaged(folder, shards)
        size = sum(shard.stat().st_size for shard in folder.sealed())
        cost = measure(sys.executable, "-c", VALIDATE, "--out", folder.out, "--quarantine")
        kept = len(take_inventory(folder).done)
        yield (
            f"validate --quarantine of {shards} damaged shards ({size / 1e6:.0f} MB): {cost.peak_mb:.0f} MB, "
            f"{cost.cpu_seconds:.1f} s of CPU, {kept:,} of {shards * SHARD_ROWS:,} rows kept"
        )


PARTS = (quarantine,)
