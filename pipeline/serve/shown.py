"""Show a command line without the keys and passwords in it, so that it can be printed and stored."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

_SECRET_FLAG = re.compile(r"--[\w-]*(api[-_]key|password|secret)")
_SECRET_VARIABLE = re.compile(r"(\w*_)?(KEY|TOKEN|SECRET|PASSWORD)", re.IGNORECASE)


def split_flags(words: Sequence[str]) -> list[str]:
    """Return the words with each --flag=value split into the flag and its value."""
    return [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]


def shown_command(variables: Mapping[str, str], words: Sequence[str]) -> str:
    """Return a command for a shell, in which each secret is replaced by a variable that the user sets.

    For example, `--api-key abc` becomes `--api-key "$OPENAI_API_KEY"`.
    """
    settings = [
        f'{name}="${name}"' if _SECRET_VARIABLE.fullmatch(name) else f"{name}={shlex.quote(value)}"
        for name, value in variables.items()
    ]
    return " ".join([*settings, *_shown_words(words)])


def secrets_in(variables: Mapping[str, str], words: Sequence[str]) -> list[str]:
    """Return the values that `shown_command` hides."""
    parts = split_flags(words)
    of_flags = [value for flag, value in pairwise(parts) if _SECRET_FLAG.fullmatch(flag)]
    of_variables = [value for name, value in variables.items() if _SECRET_VARIABLE.fullmatch(name)]
    return [value for value in (*of_flags, *of_variables) if value]


def values_by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Return each flag with the words that follow it. A flag that holds a secret is left out."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in split_flags(words):
        if word.startswith("--"):
            found[word] = values = []
        else:
            values.append(word)
    return {flag: values for flag, values in found.items() if not _SECRET_FLAG.fullmatch(flag)}


def _shown_words(words: Sequence[str]) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        flag, has_value, _ = word.partition("=")
        if not _SECRET_FLAG.fullmatch(flag):
            yield shlex.quote(word)
            continue
        if not has_value:
            next(remaining, None)
        variable = flag[2:].upper().replace("-", "_")
        yield f'{flag} "${"OPENAI_API_KEY" if variable == "API_KEY" else variable}"'
