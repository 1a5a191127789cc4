"""Which columns of a row make its prompt: nested ones, a template's, and those that are left unread."""

import json
import re
from functools import lru_cache
from string import Formatter
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.prompts.transcript import Transcript, Unusable, check_depth, structured

# Logs and batch files keep a request under one of these.
WRAPPERS = ("body", "request", "request_body", "params", "responses_create_params", "input")
MISSING: Any = object()

# A column holds an answer or metadata if it has one of these names, or if its name ends in one of the words below.
_KNOWN_NAMES = """
    chosen rejected ground_truth gold eval_logs generated_patch patch unit_tests test tests test_cases test_list
    entry_point target_tools other extra extra_info generation_algorithm llm_judgement reasoning_content reward_model
    input_ids loss_mask attention_mask tool_choice response_format stream_options stop logit_bias reasoning_effort
    chat_template_kwargs extra_body thinking created_at updated_at finish_reason ability canary
    generationconfig generation_config safetysettings safety_settings toolconfig tool_config
"""
_KNOWN_ENDINGS = """
    answer response output completion solution label target reference reasoning rationale explanation generation cot
    id uuid uid idx index hash key name type kind category domain tag origin dataset subset split lang language
    licence license author url method endpoint header model provider version status state error date time timestamp
    created score rating rank difficulty level usage meta metadata
"""
_NAMES, _ENDINGS = frozenset(_KNOWN_NAMES.split()), frozenset(_KNOWN_ENDINGS.split())
# These are metadata in some sources and part of the prompt in others. A short value is taken for a label.
_MAYBE_LABELS = ("task", "source", "topic", "subject", "user")
_LONGEST_LABEL = 60
_NO_TEXT = re.compile(r"\s*(?:[-+.,\d]*(?:e[-+]?\d+)?|true|false|null|none|nan|\[\]|\{\})\s*", re.I)


class Template:
    """A user message made of columns. It is plain substitution: neither the template nor the data is evaluated."""

    def __init__(self, text: str) -> None:
        if "\n" not in text:  # a shell passes \n on as two characters
            text = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", text)
        cure = "Write a column as {name} or {name.part}, and a brace as {{ or }}."
        try:
            pieces = list(Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"The template (--template, `template:`) cannot be read: {error}. {cure}") from None
        self._pieces = [(literal, name and name.strip().lower()) for literal, name, _, _ in pieces]
        self.columns = [name for _, name in self._pieces if name]
        if not self.columns or any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
            raise UsageError(f"The template (--template, `template:`) must name columns and do no more. {cure}")

    def fill(self, row: dict[str, Any]) -> str:
        """A null counts as empty text."""
        texts = {}
        for name in self.columns:
            if (value := look_up(row, name)) is MISSING:
                raise Unusable(f"the template's column {name!r} is missing")
            texts[name] = _as_text(value)
        if not any(text.strip() for text in texts.values()):
            raise Unusable("the template's columns are empty")
        return "".join(literal + texts.get(name or "", "") for literal, name in self._pieces)


def _as_text(value: Any) -> str:
    """A list gives a line for each item, and an object gives its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    check_depth(value)
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    if isinstance(value, bytes):
        raise Unusable("content is not text")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | bool) else str(value)


def look_up(value: Any, path: str) -> Any:
    """The value at a dotted path, or MISSING. A number picks from a list, and a key with a dot in it comes first."""
    for depth, step in enumerate(steps := path.split(".")):
        value = structured(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None if value is None else MISSING
        value = {key.strip().lower(): item for key, item in value.items()}
        if (rest := ".".join(steps[depth:])) in value:
            return value[rest]
        value = value.get(step, MISSING)
    return MISSING


@lru_cache(maxsize=4096)
def is_answer_or_metadata(column: str) -> bool:
    words = re.findall(r"[a-z]+", column)
    last = words[-1] if words else ""
    return column in _NAMES or last in _ENDINGS or last.removesuffix("s") in _ENDINGS


def holds_content(value: Any) -> bool:
    """Text or structure. A CSV holds its numbers as text, and those do not count."""
    if isinstance(value, str):
        return bool(value.strip()) and not (len(value) < 40 and _NO_TEXT.fullmatch(value))
    return isinstance(value, dict | list | bytes) and bool(value)


def may_belong_in(transcript: Transcript, column: str, value: Any) -> bool:
    """Whether an unread column's content is neither a label nor a copy of something that the prompt already has."""
    if not isinstance(value, str):
        return True
    text = value.strip()
    is_short = len(text) <= _LONGEST_LABEL
    if is_short and column.rpartition("_")[2] in _MAYBE_LABELS:
        return False
    return not any(text == turn.text.strip() if is_short else text in turn.text for turn in transcript.turns)
