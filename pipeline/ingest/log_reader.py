"""Read the finished requests in SGLang's request log, each with its token ids and its messages.

The line of a finished request has the token ids and the rendered prompt. The messages and the tools are on an earlier
line, which has no request id. Usually that is the line just before the server logged the id. But SGLang renders several
requests at once, so in a burst the lines cross. The request's line is then the one whose messages the prompt shows.
"""

import json
from array import array
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from pipeline.core.errors import UsageError
from pipeline.core.records import Completion, Message, Reason, TokenIds
from pipeline.ingest import logged_messages
from pipeline.ingest.log_files import AS_TEXT, LogFile
from pipeline.rules import checks
from pipeline.sources import request_log
from pipeline.sources.request_log import Event

BURST = timedelta(seconds=60)  # A request is rendered within this time, or SGLang has refused it.
LONGEST_REQUEST = timedelta(hours=3)  # A request that has not finished after this time never will.
# At --log-requests-level 2, SGLang keeps 1,024 items at each end of a longer text or list, with "..." between them.
_CUT_AT, _DOTS = 1024, "..."
_MEDIA = ("image_data", "video_data", "audio_data", "input_embeds")
_NEUTRAL_SAMPLING = {"top_k": -1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


class Skipped(StrEnum):
    """Why a request of the log gives no row, besides a broken rule. Messages print a value after a count."""

    HEALTH_CHECK = "health checks"
    UNFINISHED = "never finished: the client hung up, or the request is still running"
    MEDIA = "held an image, a video or audio"
    ADAPTER = "used a LoRA adapter, which makes another model"
    CUT = "were cut by the logger: start SGLang with --log-requests-level 3"
    TORN = "torn last lines, which SGLang is still writing or never finished"
    UNREADABLE = "lines that cannot be read"


@dataclass(frozen=True)
class LoggedRequest:
    source: str  # identifies the request in the log, and becomes its row's `server`
    finished_ms: int
    messages: list[Message]  # as the client sent them
    completion: Completion
    sampling: str


@dataclass
class _ChatLine:
    """Where a chat request is in the log. Only the end of its last message is kept, since a line can have megabytes."""

    file: LogFile
    offset: int
    size: int
    ending: str | None = None  # None until the line has been read

    def read(self) -> dict[str, Any]:
        """Return the request, or an empty dict if the line is damaged or is from an endpoint without messages."""
        try:
            request = orjson.loads(self.file.read(self.offset, self.size))["obj"]
            self.ending = logged_messages.ending_of(request["messages"][-1])
        except (ValueError, LookupError, TypeError, AttributeError):
            self.ending = ""
            return {}
        return request

    def may_end(self, prompt: str) -> bool:
        """Say whether the prompt can have been rendered from this request, as far as is known without reading it."""
        return self.ending is None or logged_messages.ends_with(prompt, self.ending)


@dataclass
class _Burst:
    """The chat requests that were logged while some of them were still being rendered."""

    began: datetime
    lines: list[_ChatLine] = field(default_factory=list)
    lines_before: list[_ChatLine] = field(default_factory=list)  # of the previous burst
    unrendered: int = 0


class _Unusable(Exception):
    def __init__(self, why: str) -> None:
        self.why = why


class LogReader:
    def __init__(self, stored: Container[str], scratch: Path) -> None:
        """`stored` has the `source` of each request that OUT has already. Those requests are only counted."""
        self.skipped = Counter[str]()
        self.already_there = 0
        self._stored, self._scratch = stored, scratch
        self._burst = _Burst(datetime.min)
        self._running: dict[bytes, _Burst] = {}  # by request id
        self._has_level_2_cuts = False
        self._has_long_line = False  # whether the log has a text or a list that level 2 would have cut

    def requests(self, paths: Iterable[Path]) -> Iterator[LoggedRequest]:
        for path in paths:
            yield from self._of_file(LogFile(path, self._scratch))
        self.skipped[Skipped.UNFINISHED] += len(self._running)

    def require_level_3(self) -> None:
        """Refuse a log of level 2. Its short requests are whole, but a drafter must not learn only from those."""
        if self._has_level_2_cuts and not self._has_long_line:
            raise _wrong_flags("The log was written at --log-requests-level 2, which cuts every long request")

    def _of_file(self, file: LogFile) -> Iterator[LoggedRequest]:
        has_events = has_other_lines = False
        for offset, line in file.lines():
            is_whole = line.endswith(b"\n")
            if not (event := request_log.event_in(line)):
                if AS_TEXT.search(line, 0, request_log.HEAD):
                    raise _wrong_flags(f"{file.path} is in SGLang's text format")
                has_other_lines |= is_whole and bool(line.strip())  # The server's own log has other lines too.
                self.skipped[Skipped.TORN] += not is_whole and line.startswith(b"[")
                continue
            try:
                time = datetime.fromisoformat(event.timestamp.decode()).replace(tzinfo=None)
                if not has_events:
                    self._forget_before(time - LONGEST_REQUEST)
                has_events = True
                if event.name == request_log.FINISHED:
                    if request := self._finished(file.path, event, time, line):
                        yield request
                elif not is_whole and not line.endswith(b"}"):
                    self.skipped[Skipped.TORN] += 1
                else:
                    self._note(event, time, _ChatLine(file, offset + event.start, len(line) - event.start))
            except _Unusable as unusable:
                self.skipped[unusable.why] += 1
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                self.skipped[Skipped.UNREADABLE if is_whole else Skipped.TORN] += 1
        if has_other_lines and not has_events:
            raise _wrong_flags(f"{file.path} is not SGLang's request log")

    def _forget_before(self, time: datetime) -> None:
        """Give up on old requests, so that the files that hold their lines can be closed."""
        running = {name: burst for name, burst in self._running.items() if burst.began >= time}
        self.skipped[Skipped.UNFINISHED] += len(self._running) - len(running)
        self._running = running

    def _note(self, event: Event, time: datetime, line: _ChatLine) -> None:
        """Note a chat request, or that the server has rendered a request and given it an id."""
        burst = self._burst
        if event.name == request_log.CHAT_REQUEST:
            if not burst.unrendered or abs(time - burst.began) > BURST:
                burst = self._burst = _Burst(time, lines_before=burst.lines)
            burst.lines.append(line)
            burst.unrendered += 1
        elif event.name == request_log.RECEIVED and not event.request_id.startswith(b"HEALTH_CHECK"):
            burst.unrendered = max(burst.unrendered - 1, 0)
            if event.request_id:
                is_recent = abs(time - burst.began) <= 2 * BURST
                self._running[event.request_id] = burst if is_recent else _Burst(time)

    def _finished(self, path: Path, event: Event, time: datetime, line: bytes) -> LoggedRequest | None:
        if event.request_id.startswith(b"HEALTH_CHECK"):
            raise _Unusable(Skipped.HEALTH_CHECK)
        burst = self._running.pop(event.request_id, self._burst)  # each sample of a request with n > 1 gets a new id
        source = f"log {event.timestamp.decode()} {event.request_id[:64].decode(errors='replace')}"
        is_stored = source in self._stored
        self.already_there += is_stored
        if is_stored and self._has_long_line:
            return None
        record = orjson.loads(memoryview(line)[event.start :])
        asked, given = record["obj"], record["out"]
        if "input_ids" not in asked:
            raise _wrong_flags(f"{path} was written at a --log-requests-level that leaves out the token ids")
        self._require_uncut(asked.get("text"), asked["input_ids"], given.get("text"), given.get("output_ids"))
        if is_stored:
            return None
        if any(map(asked.get, _MEDIA)):
            raise _Unusable(Skipped.MEDIA)
        if asked.get("lora_path") or asked.get("lora_id"):
            raise _Unusable(Skipped.ADAPTER)
        finish = given["meta_info"].get("finish_reason") or {}
        finish_reason, stop_token = checks.finish_of(str(finish.get("type")), finish.get("matched"))
        if reason := checks.check_finish(finish_reason):
            raise _Unusable(reason)
        if not asked["input_ids"] or not given.get("output_ids"):
            raise _Unusable(Reason.NO_TOKEN_IDS)
        request = _chat_request(asked["text"], burst)
        messages = request.get("messages") or logged_messages.from_rendered(asked["text"])
        completion = _completion(asked, given, request, messages, finish_reason, stop_token)
        return LoggedRequest(source, int(time.timestamp() * 1000), messages, completion, _sampling(asked, request))

    def _require_uncut(self, *values: str | list[Any] | None) -> None:
        is_cut = False
        for value in filter(None, values):
            dots = _DOTS if isinstance(value, str) else [_DOTS]
            if len(value) == 2 * _CUT_AT + len(dots) and value[_CUT_AT:-_CUT_AT] == dots:
                is_cut = self._has_level_2_cuts = True
            elif len(value) > 2 * _CUT_AT:
                self._has_long_line = True
        if is_cut:
            raise _Unusable(Skipped.CUT)


def _wrong_flags(seen: str) -> UsageError:
    return UsageError(f"{seen}, so it cannot be ingested. Start SGLang with: {request_log.FLAGS}")


def _chat_request(prompt: str, burst: _Burst) -> dict[str, Any]:
    """Return the chat request from which the prompt was rendered, or an empty dict if the log does not have it."""
    if len(burst.lines) == 1 and (request := burst.lines[0].read()) and burst.lines[0].may_end(prompt):
        return request
    for lines in (burst.lines, burst.lines_before):
        requests = (line.read() for line in lines if line.may_end(prompt))
        shown = ((_shown(prompt, request), request) for request in requests if request)
        figure, best = max(shown, key=lambda pair: pair[0], default=(0, {}))
        if figure:
            return best
    return {}


def _shown(prompt: str, request: dict[str, Any]) -> int:
    """Return how much of a chat request the prompt shows, or 0 if the prompt is another request's."""
    messages = request["messages"]
    if not logged_messages.ends_with(prompt, logged_messages.ending_of(messages[-1])):
        return 0
    names = [tool["function"]["name"] for tool in request.get("tools") or ()]
    tools_shown = sum(1 if name in prompt else -1 for name in names)
    return max((shown := logged_messages.shown_in(prompt, messages) or 0) and shown + tools_shown, 0)


def _completion(
    asked: dict[str, Any],
    given: dict[str, Any],
    request: dict[str, Any],
    messages: list[Message],
    finish_reason: str,
    stop_token: int | None,
) -> Completion:
    counts, text = given["meta_info"], given["text"]
    is_parsed = bool(asked.get("require_reasoning"))  # This is false with thinking off, or with no reasoning parser.
    is_thinking = is_parsed or logged_messages.ends_in_reasoning(asked["text"])
    tools = orjson.dumps(request["tools"]).decode() if request.get("tools") else None
    earlier_calls = sum(len(message.get("tool_calls") or ()) for message in messages)
    # Without the chat request it is not known whether there were tools, so calls are looked for all the same.
    split = logged_messages.split_reply(text, is_thinking, tools if request else "[]", earlier_calls)
    reasoning, content, calls = split
    thinking = is_thinking or bool(reasoning.strip())
    return Completion(
        prompt_ids=_ids(asked["input_ids"]),
        output_ids=_ids(given["output_ids"]),
        prompt_tokens=int(counts["prompt_tokens"]),
        completion_tokens=int(counts["completion_tokens"]),
        reasoning=reasoning,
        content=content,
        tool_calls=calls,
        finish_reason="tool_calls" if calls and finish_reason == "stop" else finish_reason,
        stop_token=stop_token,
        thinking=thinking,
        tools=tools,
        reasoning_tokens=int(counts["reasoning_tokens"])
        if is_parsed and counts.get("reasoning_tokens")
        else None
        if thinking
        else 0,
        weight_version=str(counts["weight_version"]) if counts.get("weight_version") else None,
    )


def _ids(values: list[Any]) -> TokenIds:
    try:
        return np.frombuffer(array("i", values), np.int32)  # this is three times as fast as np.array
    except TypeError:
        if _DOTS in values:
            raise _Unusable(Skipped.CUT) from None
        raise


def _sampling(asked: dict[str, Any], request: dict[str, Any]) -> str:
    """Return the settings of a request as a row records them. `max_tokens` is null if the client set no limit."""
    used = asked.get("sampling_params") or {}
    extra = {key: used[key] for key, neutral in _NEUTRAL_SAMPLING.items() if used.get(key) not in (None, neutral)}
    if effort := request.get("reasoning_effort"):  # it changes the prompt
        extra["reasoning_effort"] = effort
    settings = {key: 1.0 if used.get(key) is None else float(used[key]) for key in ("temperature", "top_p")}
    return json.dumps({**settings, "max_tokens": used.get("max_new_tokens"), "extra_body": extra}, sort_keys=True)
