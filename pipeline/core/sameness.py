"""Decide whether two texts, or two conversations, count as the same. Case, spacing and punctuation are ignored.

OUT and exports store hashes of these words, so neither function may change.
"""

import re
import string
import unicodedata
from collections.abc import Iterable

import xxhash

from pipeline.core.records import Message

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ASCII_WORDS = bytes(
    ord(chr(code).lower() if chr(code) in string.ascii_letters + string.digits else " ") for code in range(256)
)


def words_of(text: str) -> list[bytes]:
    """Return the words of a text in lower case, as UTF-8."""
    if text.isascii():  # the same result, several times faster
        return text.encode().translate(_ASCII_WORDS).split()
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())).encode().split()


def conversation_key(messages: Iterable[Message]) -> str:
    """Return a hash that two conversations share if all their user messages are the same."""
    said = (b"".join(words_of(message["content"] or "")) for message in messages if message["role"] == "user")
    return xxhash.xxh3_64_hexdigest(b"\n".join(said))
