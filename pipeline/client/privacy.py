"""Keep prompts and replies out of failure messages, which go to logs and events.

A server's error message may echo the request or the reply: whole, cut short, or escaped as JSON.
"""

import re

from pipeline.client.request import Request
from pipeline.core.records import Failure

SHORT_WORD = 3  # A word of this many letters is part of many longer words, so it counts only where it stands alone.
_PLAIN_OPENING = re.compile(r"[A-Za-z0-9_ ,.-]*")  # An escaped or quoted echo starts with some other character.
_WORD = re.compile(r"[A-Za-z0-9]+")


def withhold_users_text(failure: Failure, request: Request, reply_so_far: str) -> None:
    """Cut the server's message in `failure.detail` at the first word that may come from the request or the reply.

    `failure.full_detail` keeps the whole message, for rejects.jsonl.
    """
    if not failure.quote:
        return
    values = (str(value) for message in request.messages for value in message.values())
    users_text = "\n".join([*values, request.tools or "", reply_so_far]).lower()
    opening = _PLAIN_OPENING.findall(failure.quote)[0]
    end = next((word.start() for word in _WORD.finditer(opening) if _occurs(word[0].lower(), users_text)), len(opening))
    if end < len(failure.quote):
        shown = f"{opening[:end]}[the rest may quote the prompt or the reply]"
        failure.detail = f"{failure.summary}: {shown}"
        failure.args = (failure.detail,)


def _occurs(word: str, text: str) -> bool:
    return word in text if len(word) > SHORT_WORD else bool(re.search(rf"(?<![a-z0-9]){word}(?![a-z0-9])", text))
