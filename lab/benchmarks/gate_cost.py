"""How much the gate adds to the CPU time of an export of the whole job's size.

The rows are made up. Their text is drawn from the words of this project's manual and code, so the search for secrets
meets names such as `key` and `token` more often than it would in real replies.
"""

import contextlib
import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from lab.environments import ROOT
from pipeline import export
from pipeline.core.records import Completion, Ending, Row
from pipeline.export import corpus, holding_out, screening
from pipeline.planning import exclusion
from pipeline.store import views
from pipeline.store.gate import Gate
from pipeline.store.layout import Folder, unique_name
from pipeline.store.schema import to_record
from pipeline.store.settings import Settings, write_settings
from pipeline.store.shards import prepare_shard, publish_shard

CONVERSATIONS, SHARD_ROWS = 88_000, 1000
PROMPT_TOKENS, REPLY_TOKENS = 200, 2000  # a token is taken to be three quarters of a word
EVALUATION_PROMPTS, MATCHING_PROMPTS = 10_000, 20
# All the functions through which an export uses the gate.
GATE_STEPS: list[tuple[object, str]] = [
    (Gate, "bars_rows"),
    (corpus, "conversation_key"),
    (corpus, "messages_of"),
    (exclusion, "read_change"),
    (exclusion, "remember"),
    (holding_out, "decide"),
    (screening, "require_unchanged"),
]


class _Writer:
    """Makes up texts and rows from a fixed seed."""

    def __init__(self) -> None:
        text = " ".join(path.read_text() for path in (*ROOT.glob("docs/*.md"), *ROOT.glob("pipeline/*.py")))
        self._words = np.array([word for word in text.split() if word.isascii() and "<" not in word], object)
        self._random = np.random.default_rng(0)

    def text(self, tokens: int) -> str:
        return " ".join(self._random.choice(self._words, tokens * 3 // 4))

    def row(self, prompt: str) -> Row:
        ids = self._random.integers(1000, 100_000, PROMPT_TOKENS + REPLY_TOKENS, np.int32)
        texts = self.text(REPLY_TOKENS - 400), self.text(400)
        sizes = PROMPT_TOKENS, REPLY_TOKENS
        completion = Completion(ids[: sizes[0]], ids[sizes[0] :], *sizes, *texts, None, "stop", None, True, None)
        messages = json.dumps([{"role": "user", "content": prompt}])
        prompt_id = hashlib.sha256(prompt.encode()).hexdigest()[:24]
        return Row("d", prompt_id, 0, messages, completion, Ending.COMPLETE, "m", "http://127.0.0.1", 1000)


def _write_job(folder: Folder, evaluation_file: Path) -> None:
    writer = _Writer()
    folder.create()
    write_settings(folder.out, Settings(["required"], ["m"], [{"model": "m", "model_path": None, "template": []}]))
    evaluation = [writer.text(100) for _ in range(EVALUATION_PROMPTS - MATCHING_PROMPTS)]
    for number in range(CONVERSATIONS // SHARD_ROWS):
        prompts = [writer.text(PROMPT_TOKENS) for _ in range(SHARD_ROWS)]
        evaluation += prompts[:1] * (number < MATCHING_PROMPTS)
        shard = folder.shards / f"{unique_name()}-00000.arrow"
        prepare_shard(shard, [to_record(writer.row(prompt)) for prompt in prompts])
        publish_shard(shard)
    views.refresh(folder.out)
    evaluation_file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in evaluation))


def _timed_export(*flags: object) -> str:
    """Run an export, and return a line with its CPU time inside and outside the gate."""
    in_gate, depth = 0.0, 0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal in_gate, depth
            started, depth = time.process_time(), depth + 1
            result = function(*arguments, **options)
            depth -= 1
            in_gate += 0 if depth else time.process_time() - started
            return result

        return call

    with contextlib.ExitStack() as patches:
        for owner, name in GATE_STEPS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        patches.enter_context(contextlib.redirect_stdout(io.StringIO()))
        started = time.process_time()
        if export.main(list(map(str, flags))):
            raise SystemExit("The export failed: see above.")
        rest = time.process_time() - started - in_gate
    return f"{in_gate:.1f} s of CPU in the gate, {rest:.1f} s in the rest: it adds {in_gate / rest:.0%}"


def gate(scratch: Path) -> Iterator[str]:
    folder, evaluation = Folder(scratch / "out", "d"), scratch / "evaluation.jsonl"
    _write_job(folder, evaluation)
    rounds = {
        "with the default flags": (),
        f"with --holdout and a new evaluation set of {EVALUATION_PROMPTS:,}": (
            "--holdout",
            50,
            "--exclude",
            evaluation,
        ),
        "with both remembered": (),
    }
    for number, (label, flags) in enumerate(rounds.items()):
        cost = _timed_export("--out", folder.out, "--to", scratch / f"export{number}", *flags)
        yield f"export of {CONVERSATIONS:,} conversations {label}: {cost}"


PARTS = (gate,)
