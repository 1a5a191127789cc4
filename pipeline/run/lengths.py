"""Estimate, before anything is generated, what a dataset's rows will cost to train on and what a length cut will drop.

There is no server and no tokenizer yet, so a prompt's tokens are estimated from its characters.
"""

from collections.abc import Iterator, Sequence

from pipeline.core.config import Dataset
from pipeline.core.records import Message, Prompt
from pipeline.planning.counts import GUESSED_REPLY
from pipeline.store.inventory import sealed_tallies
from pipeline.store.layout import Folder

CHARACTERS_PER_TOKEN = 4  # usual for English and for code
LENGTHS = (8192, 16384, 32768)  # the usual values of `export --max-length`
SAMPLE = 1000  # A plan is in random order, so its first prompts are a fair sample.


def describe_lengths(folder: Folder, dataset: Dataset, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Yield two lines for the preview. `prompts` are the first of the dataset's plan."""
    tallies = sealed_tallies(folder)
    if rows := sum(tally.rows for tally in tallies):
        reply, basis = sum(tally.completion_tokens for tally in tallies) // rows, "as in its stored rows"
    else:
        reply, basis = min(dataset.generation.max_tokens, GUESSED_REPLY), "which is a guess"
    loops = [loop for prompt in prompts for loop in _contexts(prompt, reply, dataset.generation.max_turns)]
    contexts = [context for loop in loops for context in loop]
    cost = sum(loop[-1] + reply for loop in loops) / (reply * len(contexts))  # An export merges a loop into one row.
    yield (
        f"training: about {cost:.1f} tokens for each loss token, with prompts of {sum(contexts) // len(contexts):,} "
        f"tokens on average (at {CHARACTERS_PER_TOKEN} characters a token) and replies of {reply:,}, {basis}"
    )
    dropped = (f"{sum(one >= length for one in contexts) / len(contexts):.0%} at {length:,}" for length in LENGTHS)
    yield f"rows that `export --max-length` would drop, as their prompt alone is too long: about {', '.join(dropped)}"


def _contexts(prompt: Prompt, reply: int, max_turns: int) -> Iterator[list[int]]:
    """Yield, for each user turn, the prompt tokens of its generations, if the model makes the source's calls."""
    context, turns = len(prompt.tools or "") // CHARACTERS_PER_TOKEN, 0
    for exchange in prompt.exchanges[:max_turns]:
        context += sum(map(_characters, exchange.messages)) // CHARACTERS_PER_TOKEN
        loop = [context]
        for result in exchange.results:
            loop.append(loop[-1] + reply + len(result.content) // CHARACTERS_PER_TOKEN)
        if loop := loop[: max_turns - turns]:
            yield loop
        turns += len(loop)
        # After a new user turn, the chat template drops the earlier reasoning, which is most of each reply.
        context += (
            sum(len(result.content) for result in exchange.results) // CHARACTERS_PER_TOKEN + len(loop) * reply // 4
        )


def _characters(message: Message) -> int:
    return sum(len(str(message.get(key) or "")) for key in ("content", "reasoning_content", "tool_calls"))
