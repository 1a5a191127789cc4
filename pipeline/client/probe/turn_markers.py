"""Learn how a server marks turns and tool calls, by adding text to a prompt and seeing which token ids change."""

from itertools import takewhile

from pipeline.client.client import SpecialTokens
from pipeline.client.probe.model_identity import render_template
from pipeline.client.request import Route
from pipeline.rules.markup import Markup

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")  # Kimi-K2 and Qwen, Llama 3, Gemma
# A call with no name and no arguments. A tokenizer that lacks Kimi's markers spells them out in many tokens, so Kimi's
# call also serves as an upper limit for the markup of other models.
_KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>"
)
_HERMES_CALL = '<tool_call>\n{"name": "", "arguments": {}}\n</tool_call>'


async def find_markup(route: Route, template: list[int], special: SpecialTokens, with_tools: bool) -> Markup:
    """Return the server's markup. `template` holds the ids of the prompt with nothing added."""
    next_turn = _common_ending(template, await render_template(route, " Thanks"))
    # One token alone proves nothing, and gpt-oss writes these very tokens between its reasoning and its answer.
    if not 1 < len(next_turn) < len(template) or next_turn[0] == special.reasoning_end:
        next_turn = ()

    async def ids_of(text: str) -> list[int]:
        longer = await render_template(route, text)
        end = len(longer) - len(_common_ending(template, longer))
        return longer[end - max(len(longer) - len(template), 0) : end]

    # A server that misses the end of a turn stops at another token, or never, so its stop token is only the fallback.
    turn_end = special.stop
    for marker in _TURN_ENDS if next_turn and next_turn[0] != special.stop else ():
        if await ids_of(marker) == [next_turn[0]]:
            turn_end = next_turn[0]
            break
    if not with_tools:
        return Markup(next_turn, turn_end)
    if special.call_begin is not None:
        markers = await ids_of("<|tool_call_argument_begin|><|tool_call_end|>")
        if len(markers) == 2:
            return Markup(next_turn, turn_end, arguments_begin=markers[0], call_end=markers[1])
    is_hermes = special.calls_begin is not None and await ids_of("<tool_call>") == [special.calls_begin]
    return Markup(next_turn, turn_end, call_tokens=len(await ids_of(_HERMES_CALL if is_hermes else _KIMI_CALL)) or None)


def _common_ending(one: list[int], other: list[int]) -> tuple[int, ...]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
    return tuple(reversed([token for token, _ in pairs]))
