"""Read the trajectories that agents save, and recognise a command's output that is recorded as a user's turn."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from pipeline.sources.transcript import SourceRow, SourceTurn, are_messages, fields_of, listed, result_text

MARKERS = ("schema_version", "trajectory", "trajectory_format")  # the columns that show such a row
# How mini-swe-agent, OpenHands and SWE-agent begin or end the output of a command.
_OBSERVATION_STARTS = ("<returncode>", "OBSERVATION:", "EXECUTION RESULT of", "Observation: <returncode>")
_OBSERVATION_END = "\nbash-$"
_REACT_ACTION = re.compile(r"^Action( Input)?:", re.MULTILINE)


def as_trajectory(row: SourceRow) -> SourceRow | None:
    """Return a saved trajectory as a row with messages in its `trajectory`, or None if the row is of another kind."""
    if str(row.get("schema_version")).startswith("ATIF"):  # Harbor's Agent Trajectory Interchange Format
        messages = [message for step in listed(row.get("steps"), "steps") for message in _of_atif(fields_of(step))]
        return {"trajectory": messages, "tools": fields_of(row.get("agent")).get("tool_definitions") or []}
    # In SWE-agent's file, `trajectory` lists actions. What the model saw is in `history`.
    if "trajectory" in row and not are_messages(row["trajectory"]) and are_messages(row.get("history")):
        return {"trajectory": row["history"]}
    return None


def _of_atif(step: SourceRow) -> Iterator[dict[str, Any]]:
    """Yield one step's message, and then what the step observed."""
    calls = [
        {"id": call.get("tool_call_id"), "name": call.get("function_name"), "arguments": call.get("arguments")}
        for call in map(fields_of, listed(step.get("tool_calls", []), "tool_calls"))
    ]
    role = "assistant" if step.get("source") == "agent" else step.get("source")
    said = {"content": step.get("message", ""), "reasoning_content": step.get("reasoning_content")}
    yield {"role": role, "tool_calls": calls, **said}
    for result in map(fields_of, listed(fields_of(step.get("observation")).get("results", []), "results")):
        text = result_text(result.get("content"))
        yield {"role": "tool" if calls else "user", "content": text, "tool_call_id": result.get("source_call_id")}


def has_observations(turns: Sequence[SourceTurn], found_format: str, row: SourceRow) -> bool:
    """Say whether a later user turn is the output of a command, and so fits only the recorded action before it."""
    is_trace = found_format == "swe_agent" or "trajectory_format" in row
    for action, turn in pairwise(turns):
        if action.role == "assistant" and turn.role == "user":
            text = turn.text.strip()
            # People also paste such lines into ordinary chats, which is what ShareGPT's format holds.
            is_react = (
                found_format != "sharegpt" and text.startswith("Observation:") and _REACT_ACTION.search(action.text)
            )
            if is_trace or is_react or text.startswith(_OBSERVATION_STARTS) or text.endswith(_OBSERVATION_END):
                return True
    return False
