"""The Python API that `import pipeline` offers: read an output folder, and check a reply."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson

from pipeline.core.errors import PipelineError, UsageError
from pipeline.export.messages import as_messages
from pipeline.rules import checks
from pipeline.status.state import read_status
from pipeline.store.layout import Folder
from pipeline.store.opening import chosen_folders
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record
from pipeline.store.walk import walk_conversations

__all__ = ["PipelineError", "check_reply", "open"]


class Out:
    """Read access to an output folder. Each call reads the folder again, and is safe while a run is going."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folders(None)

    def __repr__(self) -> str:
        return f"pipeline.open({str(self._path)!r})"

    def status(self) -> dict[str, Any]:
        """Return what `status --json` prints."""
        return read_status(self._path).as_json()

    def conversations(self, dataset: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield each conversation that has ended, as a line of `export --format messages` with its `ending` added."""
        walked = (one.turns for folder in self._folders(dataset) for one in walk_conversations(folder))
        return (_as_dict(turns) for turns in walked if turns[-1]["ending"])

    def rejects(self, dataset: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield each line of rejects.jsonl, with its `dataset` added."""
        folders = self._folders(dataset)
        return ({"dataset": folder.name, **asdict(reject)} for folder in folders for reject in read_rejects(folder))

    def _folders(self, dataset: str | None) -> list[Folder]:
        return chosen_folders(self._path, None if dataset is None else [dataset])


def _as_dict(turns: list[Record]) -> dict[str, Any]:
    """Return a conversation's last branch. If a logged client went back in it, `forks` has the earlier branches."""
    *forks, last = orjson.loads(orjson.dumps(as_messages(turns)))
    return last | {"ending": turns[-1]["ending"]} | ({"id": forks[0]["id"], "forks": forks} if forks else {})


def open(out: str | os.PathLike[str]) -> Out:
    """Open an output folder. Raises PipelineError if the path is not an output folder, or the folder is damaged."""
    return Out(Path(out).expanduser().absolute())


def check_reply(
    reasoning: str | None,
    content: str | None,
    *,
    finish_reason: str = "stop",
    thinking: bool = True,
    tool_calls: Sequence[Mapping[str, Any]] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    prompt: str = "",
) -> str | None:
    """Return the name of the first rule that a finished reply breaks, or None if it breaks none.

    Rules that need token ids are not checked. `tool_calls` and `tools` are in OpenAI's format. `prompt` is text that
    the reply is allowed to quote, even if that text would break a rule.
    """
    if not isinstance(reasoning, str | None) or not isinstance(content, str | None):
        raise UsageError("check_reply takes the reasoning and the content as text, or as None if absent.")
    cut = finish_reason == "length"
    about = {"called": bool(tool_calls), "cut": cut, "thinking": thinking, "has_tools": bool(tools)}
    reason = (
        checks.check_finish(finish_reason)
        or checks.check_text(reasoning or "", content or "", prompt=prompt, **about)
        or checks.check_calls(json.dumps(tool_calls) if tool_calls else None, cut=cut, prompt=prompt)
    )
    return reason and str(reason)
