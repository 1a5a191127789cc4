"""Text that looks like an API key, a token or a private key. Traffic logs often hold some."""

import re

# They are matched against lower-case text. Each starts with a literal, which lets `re` search quickly.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"sk(?<![a-z0-9]sk)[-_](?=[\w-]{0,60}\d)(?:[a-z0-9]{1,12}[-_]){0,3}[a-z0-9][a-z0-9_]{11}[\w-]{4,}",
        r"akia(?<![a-z0-9]akia)[a-z0-9]{16}(?![a-z0-9])",
        r"gh[pousr]_[a-z0-9]{30,}",
        r"github_pat_\w{30,}",
        r"glpat-[\w-]{20,}",
        r"hf_[a-z0-9]{30,}",
        r"xox[abprs]-\d[\w-]{10,}",
        r"aiza(?<![a-z0-9]aiza)[\w-]{35}",
        r"-----begin [a-z ]{0,20}private key-----[^-]*",
        r"eyj(?<![\w-]eyj)[\w-]{10,}\.eyj[\w-]{10,}\.[\w-]{10,}",
        r"bearer (?=[\w.~+/-]{0,60}\d)[\w.~+/-]{20,}",
        *(
            rf"""{word}[\\"']{{0,2}} ?[=:] ?[\\"']{{0,2}}(?=[a-z+/]{{0,60}}\d)[a-z0-9+/]{{20,}}"""
            for word in ("key", "token", "secret", "password")
        ),
    )
]


def holds_secret(text: str) -> bool:
    """`text` may also be JSON."""
    text = text.lower().replace("\\n", " ").replace("\\t", " ")
    return any(pattern.search(text) for pattern in _PATTERNS)


def masked(text: str) -> str:
    """For showing a prompt in a terminal or a log."""
    for pattern in _PATTERNS:
        text = re.sub(pattern.pattern, "[secret]", text, flags=re.I)
    return text
