"""Learn how a server marks turns and tool calls, by adding text to a prompt and seeing which token ids change."""

from itertools import takewhile

from pipeline.client.client import SpecialTokens
from pipeline.client.probe.model_identity import render_template
from pipeline.client.request import Route
from pipeline.core.families import KIMI_CALLS, TOOL_MARKUPS, TURN_MARKERS
from pipeline.rules.markup import Markup

_TURN_ENDS = tuple(dict.fromkeys(markers.ends[0] for markers in TURN_MARKERS if markers.ends))


async def find_markup(route: Route, template: list[int], special: SpecialTokens, with_tools: bool) -> Markup:
    """Return the server's markup. `template` holds the ids of the prompt with nothing added."""
    next_turn = _common_ending(template, await render_template(route, " Thanks"))
    # The ids that open the next turn are not used if a good reply may have them too. That is so for a single token,
    # and for gpt-oss, which writes the same ids between its reasoning and its answer.
    if not 1 < len(next_turn) < len(template) or next_turn[0] == special.reasoning_end:
        next_turn = ()

    async def ids_of(text: str) -> list[int]:
        """Return the ids that `text` adds to the prompt."""
        longer = await render_template(route, text)
        end = len(longer) - len(_common_ending(template, longer))
        return longer[end - max(len(longer) - len(template), 0) : end]

    # A server that misses the end of a turn stops at some other token, so its stop token is only the fallback here.
    turn_end = special.stop
    for marker in _TURN_ENDS if next_turn and next_turn[0] != special.stop else ():
        if await ids_of(marker) == [next_turn[0]]:
            turn_end = next_turn[0]
            break
    if not with_tools:
        return Markup(next_turn, turn_end)
    # If the model's markup has no sample call, Kimi's stands in. A tokenizer that lacks Kimi's markers spells them out
    # in many tokens, so that call's length is an upper limit.
    empty_call = KIMI_CALLS.empty_call
    for markup in TOOL_MARKUPS if special.calls_begin is not None else ():
        if not markup.empty_call or await ids_of(markup.opener or "") != [special.calls_begin]:
            continue
        if markup.arguments_start and len(ids := await ids_of(f"{markup.arguments_start}{markup.call_end}")) == 2:
            return Markup(next_turn, turn_end, arguments_begin=ids[0], call_end=ids[1])
        empty_call = markup.empty_call
    return Markup(next_turn, turn_end, call_tokens=len(await ids_of(empty_call or "")) or None)


def _common_ending(one: list[int], other: list[int]) -> tuple[int, ...]:
    """Return the longest run of ids with which both lists end."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
    return tuple(reversed([token for token, _ in pairs]))
