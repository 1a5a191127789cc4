"""The logged requests that wait in a scratch file until they are stored, each with the other steps of its session."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import orjson
import xxhash

from pipeline.core.histories import changed_places
from pipeline.core.records import Ending, Message, Origin, Row, assistant_message
from pipeline.ingest.log_reader import LoggedRequest
from pipeline.ingest.logged_messages import tidy
from pipeline.ingest.sessions import Links, MessageHashes, hash_of_ids
from pipeline.store.schema import Record, changed, histories, reply_of, to_record


@dataclass(frozen=True, slots=True)
class WaitingRequest:
    """What stays in memory of one request."""

    source: str
    finished_ms: int
    links: Links
    ids_hash: int
    offset: int  # of the rest, in the scratch file


class WaitingRoom:
    """Holds requests on disk. An agent repeats its history in every request, so each message is written only once."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.requests: list[WaitingRequest] = []
        self._scratch = scratch
        self._hashes: dict[int, MessageHashes] = {}  # by the hash of a message as the client sent it
        self._offsets: dict[int, int] = {}  # by a tidy message's exact hash
        self.size = 0

    def add(self, request: LoggedRequest) -> None:
        reply, history = request.completion, list(map(self._hashes_of, request.messages))
        said = MessageHashes.of(assistant_message(reply.reasoning, reply.content, reply.tool_calls))
        offset = self._write((replace(request, messages=[]), [hashes.exact for hashes in history], said.exact))
        ids_hash = hash_of_ids(reply.prompt_ids, reply.output_ids)
        self.requests.append(
            WaitingRequest(request.source, request.finished_ms, Links.of(history, said), ids_hash, offset)
        )

    def load(self, waiting: WaitingRequest) -> LoggedRequest:
        """Return a request without its messages."""
        return self._read(waiting.offset)[0]

    def turns(self, stored: Sequence[Record], new: Sequence[WaitingRequest], like: dict[str, str]) -> list[Record]:
        """Return a session's stored turns followed by its new ones. `like` has its dataset, prompt_id and model."""
        turns = [*stored[:-1], *(changed(last, ending=None) for last in stored[-1:])]
        before = [MessageHashes.of(message).exact for message in _conversation_so_far(stored)]
        for waiting in new:
            request, history, reply = self._read(waiting.offset)
            places = changed_places(before, history)
            new_messages = [{**self._read(self._offsets[history[index]]), **position} for index, position in places]
            ending = Ending.TRUNCATED if request.completion.finish_reason == "length" else Ending.COMPLETE
            row = Row(
                dataset=like["dataset"],
                prompt_id=like["prompt_id"],
                turn=len(turns),
                new_messages=orjson.dumps(new_messages).decode(),
                completion=request.completion,
                ending=ending if waiting is new[-1] else None,
                model=like["model"],
                server=request.source,
                created_ms=request.finished_ms,
                sampling=request.sampling,
                origin=Origin.LOGGED,
            )
            turns.append(to_record(row))
            before = [*history, reply]
        return turns

    def _hashes_of(self, sent: Message) -> MessageHashes:
        key = xxhash.xxh3_64_intdigest(orjson.dumps(sent))
        if not (hashes := self._hashes.get(key)):
            message = tidy(sent)
            hashes = self._hashes[key] = MessageHashes.of(message)
            self._offsets[hashes.exact] = self._write(message)
        return hashes

    def _write(self, value: object) -> int:
        """Append a value, and return its offset. All the writing comes before all the reading."""
        offset = self.size
        pickle.dump(value, self._scratch, protocol=5)
        self.size = self._scratch.tell()
        return offset

    def _read(self, offset: int) -> Any:
        self._scratch.seek(offset)
        return pickle.load(self._scratch)


def _conversation_so_far(stored: Sequence[Record]) -> Iterator[Message]:
    """Yield the history of the last stored turn, and then its reply."""
    if stored:
        *_, last = histories(stored)
        yield from (*last, reply_of(stored[-1]))
