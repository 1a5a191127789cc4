"""Find out whether a model's chat template drops the reasoning when it renders a finished conversation."""

from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.core import files
from pipeline.drafters.target import TargetModel, local_folder


def drops_reasoning(target: TargetModel, turns: int) -> bool:
    """Render a conversation with this many answers, and return whether the reasoning of any answer is missing.

    If the template is not on this machine or cannot be rendered here, the table of families decides.
    """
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
    return bool(target.family and target.family.template_drops_reasoning)


def _template_of(folder: Path | None) -> str | None:
    """Return the chat template in the model's folder, or None if there is none."""
    if folder is None:
        return None
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8", "replace")
    config = files.read_json(folder / "tokenizer_config.json")
    return (
        config["chat_template"] if isinstance(config, dict) and isinstance(config.get("chat_template"), str) else None
    )
