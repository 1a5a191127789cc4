"""Work out a conversation's next turn: which messages the model is shown after each of its replies. No I/O is done."""

import json
from collections import Counter
from dataclasses import dataclass

from pipeline.core.records import Completion, Ending, Message, Prompt, ToolResult, assistant_message


@dataclass(frozen=True)
class Step:
    """Either the messages to add before the next generation, or the reason why the conversation ends."""

    messages: tuple[Message, ...] = ()
    ending: Ending | None = None


class Conversation:
    """The messages of one conversation so far, and its place in the prompt's script."""

    def __init__(self, prompt: Prompt, max_turns: int) -> None:
        self._prompt = prompt
        self._max_turns = max_turns
        self._exchange = 0
        self._results = list(prompt.exchanges[0].results)
        self.turn = 0
        self.inexact_results = 0  # how many of the newest messages are results that were recorded for other arguments
        self.new_messages = prompt.exchanges[0].messages
        self.history = list(self.new_messages)

    def advance(self, completion: Completion) -> Ending | None:
        """Add the model's reply and the messages that follow it. Return why the conversation ends, if it does.

        To resume a conversation, call this with each of its stored replies.
        """
        said = assistant_message(completion.reasoning, completion.content, completion.tool_calls)
        self.inexact_results = 0
        step = self._after(said, completion.finish_reason)
        self.turn += 1
        self.history += [said, *step.messages]
        self.new_messages = step.messages
        return step.ending or (Ending.MAX_TURNS if self.turn >= self._max_turns else None)

    def _after(self, said: Message, finish_reason: str) -> Step:
        if finish_reason == "length":
            return Step(ending=Ending.TRUNCATED)
        if self._prompt.one_turn:
            return Step(ending=Ending.COMPLETE)
        if calls := said.get("tool_calls"):
            return self._answer(calls)
        self._exchange += 1
        if self._exchange >= len(self._prompt.exchanges):
            return Step(ending=Ending.COMPLETE)
        exchange = self._prompt.exchanges[self._exchange]
        self._results = list(exchange.results)
        return Step(exchange.messages)

    def _answer(self, calls: list[Message]) -> Step:
        """Answer each tool call with a result that the source recorded for the same tool.

        A call gets the result that was recorded for the same arguments. If there is none, and the source called the
        tool only once after this user turn, the call gets that result: the model has probably just worded its
        arguments differently. If the source called the tool several times, any of its results would be a guess.
        """
        recorded = Counter(result.name for result in self._prompt.exchanges[self._exchange].results)
        chosen: dict[int, ToolResult] = {}
        inexact = 0
        for exactly in (True, False):
            for index, call in enumerate(calls):
                if index in chosen or not (exactly or recorded[call["function"]["name"]] == 1):
                    continue
                if result := next((one for one in self._results if _fits(one, call["function"], exactly)), None):
                    chosen[index] = result
                    self._results.remove(result)
                    inexact += not exactly
        if len(chosen) < len(calls):
            return Step(ending=Ending.NO_TOOL_RESULT)
        self.inexact_results = inexact
        return Step(
            tuple({"role": "tool", "tool_call_id": c["id"], "content": chosen[i].content} for i, c in enumerate(calls))
        )


def _fits(result: ToolResult, function: dict[str, str], exactly: bool) -> bool:
    """Say whether a recorded result is for this call's tool and, with `exactly`, for the same arguments too."""
    if result.name != function["name"] or not exactly:
        return result.name == function["name"]
    try:
        return json.loads(result.arguments) == json.loads(function["arguments"])
    except (ValueError, RecursionError):
        return False
