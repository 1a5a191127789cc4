"""Made-up rows in the shape of each shipped source, and a config that reads them in its place."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.config import PACKAGED

Row = dict[str, Any]
_TOOL = {
    "name": "get_weather",
    "description": "Look up the weather",
    "parameters": {"type": "object", "properties": {}},
}
_CALL = """<functioncall> {"name": "get_weather", "arguments": '{"city": "Oslo"}'}"""


def _messages(*texts: str) -> list[Row]:
    return [
        {"role": role, "content": said} for text in texts for role, said in (("user", text), ("assistant", "Theirs."))
    ]


def _shared(*texts: str, user: str = "human", assistant: str = "gpt") -> list[Row]:
    return [{"from": who, "value": said} for text in texts for who, said in ((user, text), (assistant, "Theirs."))]


def _glaive(text: str) -> Row:
    turns = [f"USER: {text} Weather in Oslo?", f"ASSISTANT: {_CALL} <|endoftext|>", "FUNCTION RESPONSE: {}"]
    chat = "\n\n\n".join([*turns, "ASSISTANT: Theirs. <|endoftext|>"])
    return {"system": f"SYSTEM: Use these -\n{json.dumps(_TOOL, indent=4)}\n", "chat": chat}


def _trajectory(text: str) -> Row:
    steps = [("user", text), ("ai", "ls"), ("user", "setup.py"), ("ai", "submit")]
    rest = [{"role": role, "text": said, "system_prompt": None} for role, said in steps]
    return {"instance_id": "x", "trajectory": [{"role": "system", "text": None, "system_prompt": "Fix it."}, *rest]}


SHAPES: dict[str, Callable[[str], Row]] = {
    "B1_glaive": _glaive,
    "B2_opencodeinstruct": lambda text: {"id": "x", "input": text, "output": "Theirs.", "domain": "generic"},
    "B3_magicoder": lambda text: {"instruction": text, "response": "Theirs."},
    "B4_mixture_of_thoughts": lambda text: {"messages": _messages(text), "num_tokens": 9, "source": "math"},
    "B5_openthoughts": lambda text: {
        "system": "Mark your thoughts.",
        "conversations": _shared(text, user="user", assistant="assistant"),
    },
    "B6_ultrachat": lambda text: {"prompt": text, "prompt_id": "x", "messages": _messages(text, "Go on.")},
    "B7_sharegpt": lambda text: {
        "id": "x",
        "conversations": [{"from": "gpt", "value": "Hello."}, *_shared(text, "Go on.")],
    },
    "B8_sweagent": _trajectory,
}


def write_job(folder: Path, scale: float = 1) -> Path:
    """Write the shipped config with `scale` times its counts, and local sources that have a tenth more rows."""
    config = yaml.safe_load(PACKAGED.read_text())
    for name, entry in config["datasets"].items():
        entry.update(source=f"{name}.jsonl", count=round(entry["count"] * scale))
        with (folder / entry["source"]).open("w") as file:
            for number in range(round(entry["count"] * 1.1)):
                print(json.dumps(SHAPES[name](f"Question {number} of {name}.")), file=file)
    (folder / "datasets.yaml").write_text(yaml.dump(config, sort_keys=False))
    return folder / "datasets.yaml"
