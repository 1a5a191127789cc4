"""SWE-agent's `trajectory`. Its observations answer the original actions, so one turn is generated, on that history."""

from typing import Any

from pipeline.prompts.transcript import SourceRow, Transcript, listed, lower_keys, transcript_of, turn_of

KEYS = ("trajectory",)
TURNS = "random"


def parse(row: SourceRow, key: str) -> Transcript:
    return transcript_of(row, [turn_of(_with_text(step)) for step in listed(row[key], key)])


def _with_text(step: Any) -> Any:
    if isinstance(step, dict) and not (step := lower_keys(step)).get("text"):
        step["text"] = step.get("system_prompt")
    return step
