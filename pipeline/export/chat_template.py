"""Whether a model's chat template drops the reasoning when a trainer renders a finished conversation with it."""

import re
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.core import files
from pipeline.drafters.target import Target, local_folder

_DROPS_REASONING = re.compile(r"kimi.?k2", re.IGNORECASE)  # for a model whose template is not on this machine


def drops_reasoning(target: Target, turns: int) -> bool:
    """Render a conversation with this many answers, and return whether the reasoning of any answer is missing."""
    thoughts = [f"The thought of turn {turn}." for turn in range(turns)]
    messages = []
    for thought in thoughts:
        messages.append({"role": "user", "content": "A question."})
        messages.append({"role": "assistant", "content": "An answer.", "reasoning_content": thought})
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    try:
        if template := _template_of(local_folder(target.path)):
            text = environment.from_string(template).render(messages=messages, add_generation_prompt=False)
            return not all(thought in text for thought in thoughts)
    except (jinja2.TemplateError, TypeError):  # the template needs functions that only transformers provides
        pass
    return any(map(_DROPS_REASONING.search, [target.path, *target.architectures, *target.served_names]))


def _template_of(folder: Path | None) -> str | None:
    if folder is None:
        return None
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8", "replace")
    config = files.read_json(folder / "tokenizer_config.json")
    return (
        config["chat_template"] if isinstance(config, dict) and isinstance(config.get("chat_template"), str) else None
    )
