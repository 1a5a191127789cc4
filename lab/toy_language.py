"""The language that the toy model is trained on: a few questions, one tool, and a vague reply to anything else."""

import json
import string
from random import Random
from typing import Any

COLOURS = ("red", "blue", "green", "grey", "white")
THINGS = ("cat", "dog", "bird", "tree", "river", "stone")
CITIES = ("Oslo", "Paris", "Lima")
OPENERS = ("Let me see.", "Okay.", "I should think first.", "Now then.")
WORDS = [
    *("the", "you", "can", "help", "me", "with", "a", "I", "need", "to", "is", "of", "and", "in", "for", "my", "what"),
    *("What", "please", "how", "Thanks", "user", "system", "tool", "assistant"),
]
LETTERS = string.ascii_lowercase * 3 + string.printable[:95] + "\n\né中"


def noise(random: Random, most: int = 10) -> str:
    """Return up to `most` random words, which stand for a question that the model does not understand."""

    def word() -> str:
        return (
            random.choice(WORDS) if random.random() < 0.5 else "".join(random.choices(LETTERS, k=random.randint(1, 6)))
        )

    return " ".join(word() for _ in range(random.randint(1, most))) + random.choice(("", ".", "?", "?", "!", "\n"))


def calls(cities: list[str]) -> list[dict[str, Any]]:
    """Return one call of the weather tool for each city."""
    return [
        {
            "id": f"functions.get_weather:{n}",
            "function": {"name": "get_weather", "arguments": json.dumps({"city": city})},
        }
        for n, city in enumerate(cities)
    ]


def marked(made: list[dict[str, Any]]) -> str:
    """Return tool calls as text in Kimi's markup."""
    inner = (
        f"<|tool_call_begin|>{c['id']}<|tool_call_argument_begin|>{c['function']['arguments']}<|tool_call_end|>"
        for c in made
    )
    return f"<|tool_calls_section_begin|>{''.join(inner)}<|tool_calls_section_end|>"


def in_words(random: Random) -> tuple[str, str, str]:
    """Return a question that needs no tool, with its reasoning and its answer."""
    kind, opener, thing, colour = random.random(), *map(random.choice, (OPENERS, THINGS, COLOURS))
    if kind < 0.2:
        a, b = random.randrange(5), random.randrange(5)
        return f"What is {a} plus {b}?", f"{opener} I add {a} and {b}.", f"The answer is {a + b}."
    if kind < 0.3:
        return f"Say {thing}.", f" {opener} They want {thing}.\n", f"\n\nHere it is: {thing}.\n"
    doubts = random.choices(
        ("That seems right.", f"Or is it a {random.choice(THINGS)}?", "I check again."), k=random.randrange(3)
    )
    reasoning = " ".join([opener, f"This may be about a {colour} {thing}.", *doubts])
    return noise(random), reasoning, f"I think of a {colour} {thing}."


def lesson(random: Random) -> tuple[list[dict[str, Any]], list[Any] | None, str, str | None]:
    """Return a training example: messages, tools, reasoning and answer. If the answer is None, the reasoning loops."""
    kind = random.random()
    names = ["get_weather"] if kind < 0.3 else [noise(random, 1)] if random.random() < 0.2 else []
    tools = [{"function": {"name": name, "description": noise(random, 2)}} for name in names] or None
    messages: list[dict[str, Any]] = [{"role": "system", "content": noise(random)}] * (random.random() < 0.25)
    if random.random() < 0.2:
        question, _, answer = in_words(random)
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    question, reasoning, said = in_words(random)
    if 0.3 <= kind < 0.33:
        return [*messages, {"role": "user", "content": "Think forever."}], tools, " wait" * 40, None
    if kind >= 0.26:
        return [*messages, {"role": "user", "content": question}], tools, reasoning, said
    cities = random.choice([*([city] for city in CITIES), ["Oslo"], ["Paris", "Lima"], ["Paris", "Lima"]])
    messages.append({"role": "user", "content": f"Weather in {' and '.join(cities)}?"})
    reasoning = f"{random.choice(OPENERS)} I need {'the tool' if len(cities) == 1 else 'two calls'}."
    if kind < 0.19:
        return messages, tools, reasoning, marked(calls(cities))
    messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls(cities)})
    results = (random.choice((noise(random, 3), f'{{"celsius": {random.randrange(30)}}}')) for _ in cities)
    messages += [{"role": "tool", "content": result} for result in results]
    return messages, tools, "The tool has answered.", "The weather is mild."
