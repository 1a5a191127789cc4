"""A chat completion as SGLang words it, sound or with one fault."""

from typing import Any

from lab.standin.language import CLOSE, END, Said, decode, encode

# Faults of the model, as what it says.
SAYINGS = {
    "skips_thinking": Said("", "Five."),
    "blank_reasoning": Said("\n \n", "Five."),
    "empty_answer": Said("The answer is five.", ""),
    "loop": Said("Let me check that again. " * 40, "Five."),
    "bangs": Said("!" * 300, None),
    "replacement_characters": Said("Okay.", "\ufffd" * 20),
    "quotes_the_tag": Said("Okay.", "The block ends with </think>, as you see."),
    "thinks_long": Said(" ".join(f"Step {n} holds." for n in range(200)), "Five."),
}


def completion(said: Said, prompt: list[int], body: dict[str, Any], thinking: bool, faults: set[str]) -> dict[str, Any]:
    said = next((SAYINGS[fault] for fault in faults if fault in SAYINGS), said)
    ids = said.ids if said.ids and thinking else [*encode(said.text(thinking)), *[END] * (said.answer is not None)]
    ids = [token for token in ids if token != CLOSE] if "eos_in_think" in faults else ids
    finish = "stop" if ids[-1] == END and len(ids) <= body["max_tokens"] else "length"
    if "abort" in faults:
        ids, finish = ids[:3], "abort"
    ids = ids[: body["max_tokens"]]
    message = _message(said, ids, finish, thinking, faults)
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": finish,
        "matched_stop": END if finish == "stop" else None,
    }
    if message.get("tool_calls"):
        choice.update(finish_reason="tool_calls", matched_stop=None)
    if "nan" in faults:
        choice["matched_stop"] = "NaN happened"
    ids = [*ids, 100] if "tokens_after_stop" in faults else [0] * 32 + ids if "zeros" in faults else ids
    claimed = len(ids) if "wrong_parser" in faults else 0
    usage = {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(ids) + ("miscount" in faults),
        "reasoning_tokens": claimed,
    }
    reply = {"object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}
    if "vllm" in faults:
        reply["prompt_token_ids"], choice["token_ids"] = prompt, ids
        message["reasoning"] = message.pop("reasoning_content")
    elif body.get("return_token_ids") and "no_ids" not in faults:
        choice.update(prompt_token_ids=prompt, response_token_ids=ids)
    return reply


def _message(said: Said, ids: list[int], finish: str, thinking: bool, faults: set[str]) -> dict[str, Any]:
    whole = finish == "stop" and "eos_in_think" not in faults
    text = said.text(thinking) if whole else decode([token for token in ids if token != END])
    reasoning, content = None, text
    if thinking and not faults & {"no_parser", "wrong_parser"}:
        reasoning, _, content = text.partition("</think>")
    message: dict[str, Any] = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    if whole and said.calls and "no_tool_parser" not in faults:
        message["content"] = content.partition("<|tool_calls_section_begin|>")[0]
        message["tool_calls"] = [{**call, "type": "function"} for call in said.calls]
    return message
