"""Find replies that are copies of other replies. Unlike the other rules, these remember what they have seen."""

import re
import zlib

import xxhash

from pipeline.core.records import Completion

LONG_BYTES = 400  # A model that samples never writes this much text twice, unless the question fixes the text.
# Different questions can rightly get the same answer: a stock refusal, a grid of zeros, the text of a licence. So an
# answer with little or no reasoning is a copy only if it is this large when compressed, which is about 1,000 characters
# of prose, and only when a third question gets it.
LONG_COMPRESSED_ANSWER_BYTES = 512
QUESTIONS_PER_LONG_ANSWER = 2

_SPACING_AND_PUNCTUATION = re.compile(r"[\s.,;:!?\"'。，？！]+")


def may_be_copy(reasoning: str, content: str) -> bool:
    """Say whether a reply is long enough for `CopiedReplies` to look at."""
    return len(_as_bytes(reasoning)) >= LONG_BYTES or len(_as_bytes(content)) >= LONG_COMPRESSED_ANSWER_BYTES


class CopiedReplies:
    """Finds one long reply under different questions, which a server gives when it mixes up requests or caches."""

    def __init__(self) -> None:
        self._questions: dict[int, tuple[int, ...]] = {}  # each long reply's first questions, all as digests

    def is_copy(self, question: str, reasoning: str, content: str) -> bool:
        """Remember this reply, and say whether other questions have already got the same one.

        `question` is the last user message. The same question may get the same reply any number of times: in another
        sample or dataset, under another system prompt, or with other case, spacing and punctuation.
        """
        if not may_be_copy(reasoning, content):
            return False
        thought, answer = _as_bytes(reasoning.strip()), _as_bytes(content.strip())
        has_long_reasoning = len(thought) >= LONG_BYTES
        reply = xxhash.xxh3_64_intdigest(thought + b"\0" + answer)
        asked = xxhash.xxh3_64_intdigest(_as_bytes(_SPACING_AND_PUNCTUATION.sub("", question).casefold()))
        earlier = self._questions.get(reply, ())
        if asked in earlier:
            return False
        if len(earlier) < (1 if has_long_reasoning else QUESTIONS_PER_LONG_ANSWER):
            self._questions[reply] = (*earlier, asked)
            return False
        return has_long_reasoning or len(zlib.compress(answer)) >= LONG_COMPRESSED_ANSWER_BYTES


class IdenticalSamples:
    """Finds samples of one prompt that have the same token ids, which a server gives when it does not sample."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], tuple[int, int]] = {}  # the first sample seen of each prompt, and its digest

    def is_identical(self, dataset: str, prompt_id: str, sample: int, reply: Completion) -> bool | None:
        """Compare a conversation's first reply with that of the first sample seen of its prompt.

        Returns None if there is no other sample yet, or if the reply is so short that it may repeat by chance.
        """
        if len(_as_bytes(reply.reasoning + reply.content + (reply.tool_calls or ""))) < LONG_BYTES:
            return None
        digest = xxhash.xxh3_64_intdigest(reply.output_ids.tobytes())
        first_sample, first_digest = self._first.setdefault((dataset, prompt_id), (sample, digest))
        return None if first_sample == sample else digest == first_digest


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="replace")  # another tool's text may hold half an emoji
