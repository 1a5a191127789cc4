"""The one place that says whether a conversation may be trained on, and why not.

Planning asks before a prompt is sent, the writer asks before a row becomes visible to a trainer, and `export` asks for
every conversation that it hands out.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import orjson

from pipeline.core.records import Message, Prompt
from pipeline.core.sameness import conversation_key
from pipeline.rules.overlap import Matcher, Overlap
from pipeline.rules.secrets import holds_secret
from pipeline.store.exclusions import Exclusion, read_exclusions
from pipeline.store.holdout import Holdout
from pipeline.store.older_formats import format_2_exclusions
from pipeline.store.removed import Removed, read_removed
from pipeline.store.schema import Record, conversation_of


class Barred(StrEnum):
    """Why a conversation may not be trained on. The first reason that applies is given.

    Messages print a value after a count of rows, as in "12 rows: their prompt was erased with `remove`".
    """

    ERASED = "their prompt was erased with `remove`"
    EXCLUDED = "their prompt matches an evaluation set of `exclude`"
    SECRET = "they seem to hold a key or a password, which --keep-secrets would allow"
    HELD_OUT = "held out by --holdout"
    LIKE_HELD_OUT = "their user messages are those of a held-out conversation"
    SUPERSEDED = "their prompt is no longer in the plan"


@dataclass(frozen=True)
class Bar:
    reason: Barred
    source: str = ""  # the evaluation set, if the conversation is excluded
    overlap: Overlap | None = None


@dataclass(frozen=True)
class Gate:
    """The facts that keep some conversations out of training.

    Only exclusions and secrets keep a conversation out of the views. An export applies all the facts.
    """

    exclusions: Sequence[Exclusion] = ()
    keep_secrets: bool = False
    removed: Removed = field(default_factory=Removed)
    holdout: Holdout = field(default_factory=Holdout)

    @property
    def digests(self) -> list[str]:
        return [exclusion.digest for exclusion in self.exclusions]

    def bars_rows(self, turns: Sequence[Record], superseded: Container[str] = ()) -> Bar | None:
        """Return why a stored conversation may not be trained on, or None if it may.

        `superseded` has the ids of the dataset's conversations that are barred for having left the plan.
        """
        first, messages = turns[0], messages_of(turns)
        if first["prompt_id"] in self.removed.prompts.get(first["dataset"], ()):
            return Bar(Barred.ERASED)
        texts = [turn[column] for turn in turns for column in ("new_messages", "reasoning", "content", "tool_calls")]
        bar = self._bars_content(first["prompt_id"], messages, [*texts, *{turn["tools"] for turn in turns}])
        if not bar and self.holdout.prompts:
            bar = self.holds_out(first["prompt_id"], conversation_key(messages))
        return bar or (Bar(Barred.SUPERSEDED) if conversation_of(first) in superseded else None)

    def bars_prompt(self, dataset: str, prompt: Prompt, is_stored: bool = False) -> Bar | None:
        """Return why a prompt may not be sent or handed out, or None if it may. The holdout does not bar a prompt."""
        if self.removed.bars(dataset, prompt, is_stored):
            return Bar(Barred.ERASED)
        messages = [message for exchange in prompt.exchanges for message in exchange.messages]
        messages += ({"role": "tool", "content": one.content} for each in prompt.exchanges for one in each.results)
        return self._bars_content(prompt.id, messages, [orjson.dumps(messages).decode(), prompt.tools])

    def holds_out(self, prompt_id: str, key: str) -> Bar | None:
        """Return why the holdout bars a conversation, or None if it does not. `key` is from `conversation_key`."""
        if prompt_id in self.holdout.ids:
            return Bar(Barred.HELD_OUT)
        return Bar(Barred.LIKE_HELD_OUT) if key in self.holdout.keys else None

    def _bars_content(self, prompt_id: str, messages: Sequence[Message], texts: Sequence[str | None]) -> Bar | None:
        for exclusion in self.exclusions:
            if prompt_id in exclusion.prompt_ids:
                return Bar(Barred.EXCLUDED, exclusion.source)
        if self.exclusions and (overlap := self._matcher.find(messages)):
            return Bar(Barred.EXCLUDED, self.exclusions[overlap.index].source, overlap)
        if not self.keep_secrets and holds_secret("\n".join(filter(None, texts))):
            return Bar(Barred.SECRET)
        return None

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher([exclusion.index for exclusion in self.exclusions])


def messages_of(turns: Sequence[Record]) -> list[Message]:
    """Return the messages of a stored conversation that the model did not generate."""
    return [message for turn in turns for message in orjson.loads(turn["new_messages"])]


def read_gate(out: Path) -> Gate:
    """Return the gate that decides which conversations the views of OUT list."""
    exclusions = read_exclusions(out)
    return Gate(format_2_exclusions(out) if exclusions is None else exclusions)


def gate_for_prompts(out: Path, keep_secrets: bool) -> Gate:
    """Return the gate that decides which prompts may enter OUT."""
    return replace(read_gate(out), keep_secrets=keep_secrets, removed=read_removed(out))
