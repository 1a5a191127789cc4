"""The stand-in server: its settings, which may be changed while it runs, its counters, and its simple endpoints.

A fault is named by a string. The faults in `faults` apply to every request, and those that `faults_of(body)` returns
apply to that request only.

Faults that choose the kind of server, which work only in `faults`:
    router           serves only chat, /v1/models and the info pages
    vllm             vLLM's dialect, with ids in each chunk of a stream; no /generate and no parser endpoints
    no_ids           chat gives no ids; no /generate and no /tokenize, unless `keeps_generate` is given too
    no_stream_ids    a chat stream gives no ids
    no_tokenize      /tokenize refuses messages, as before SGLang 0.5.23
    incremental      each chunk of a /generate stream holds only the new text and ids
    drops_interval   a request's stream_interval is ignored, as behind sglang-router
    old_info         the info pages exist only under their old names, which start with /get_
    no_info          there are no info pages
    deterministic    the info page says that deterministic inference is on
    hang             nothing is generated until the fault is removed, but the other endpoints still answer
Faults of the server's settings:
    no_parser, wrong_parser, no_tool_parser, thinking_off
Faults in what the model says:
    the keys of `replies.SAYINGS`, and eos_in_think
    no_reasoning     the reply has its full length, but all of it is answer
    gibberish, late_loop   the reply degenerates from token `fault_at` until max_tokens
Faults in the form of the reply:
    abort, nan, miscount, zeros, tokens_after_stop, bad_id, huge_id, object_arguments, html
    stream_drops_arguments   a chat stream names each tool call, but only the ids hold the call's arguments
Faults of the connection:
    400, 429, 500, 502, 503, 504   the response has that status, and Retry-After if `retry_after` is set
    echo             together with a status fault, the error message quotes the last message of the request
    queue_full       the response is a 503; a stream gets HTTP 200 and reports the 503 in an event
    hold             the request waits until the fault is removed
    lost             the request is never answered
    stream_error     an error event comes after half of the reply, or after `fault_at` tokens if that is sooner
    stream_ends      the stream ends at that same point, without an error event
    crash            the server goes down, and is back after `restart_seconds`
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from lab.processes import free_port
from lab.standin import language, wire
from lab.standin.calls import Call, Cut, EndOfStream, Json, Response
from lab.standin.engine import Engine, Hardware
from lab.standin.generating import TOKENIZED, Generation, is_thinking
from lab.standin.listener import Listener
from lab.standin.replies import Parsers

CHAT = "/v1/chat/completions"
_TOKENIZER = {"/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize"}
_NATIVE = {"/generate", "/separate_reasoning", "/parse_function_call"}


@dataclass
class StandIn:
    hardware: Hardware = field(default_factory=Hardware)
    faults: set[str] = field(default_factory=set)
    faults_of: Callable[[Json], Iterable[str]] = lambda _: ()
    model: str = "stand-in"
    model_path: str = "models/stand-in"
    weight_version: str = "default"
    # The info page reports this value. With "model", real SGLang's chat applies the model's own sampling defaults.
    sampling_defaults: str | None = "openai"
    preferred_sampling: Json | None = None  # what the info page reports for --preferred-sampling-params
    preamble: str = ""  # the text with which the chat template starts
    context: int = 32768
    key: str | None = None
    mean_tokens: int = 0  # the mean length of a reply to an unknown prompt; with 0, the reply is one sentence
    spread: float = 1.0  # sigma of the log-normal lengths
    stream_interval: int = 8  # tokens in a chunk, unless a /generate request asks otherwise. SGLang's default is 1.
    fault_at: int = 200  # the token at which a reply goes wrong
    retry_after: float | None = None
    restart_seconds: float = 0.5
    idle_timeout: float | None = None  # seconds of silence after which a simulated proxy cuts the connection
    has_loads: bool = True
    port: int = field(default_factory=free_port)
    keeps_bodies: bool = True
    resets: int = 0  # how many of the next GETs have their connection reset
    poll: float = 0.02  # seconds until a change of `faults` is noticed

    def __post_init__(self) -> None:
        self.url = f"http://127.0.0.1:{self.port}"
        self.parsers = Parsers()
        self.is_up = False
        self.paths: Counter[str] = Counter()  # the number of requests to each path
        self.bodies: list[Json] = []  # each generation request's body, plus "path", "headers" and "continued"
        self.held = 0  # requests that are waiting under "hold"
        self.aborted_by_prompt: Counter[str] = Counter()  # requests whose connection closed before their reply ended
        self.finished = 0  # finished replies, not counting those short enough to be a probe's
        self.crashes = 0
        self.generated_by_prompt: Counter[str] = Counter()  # tokens of ended requests, by their last message
        self._engines: list[Engine] = []  # a new engine is added each time the server starts

    @property
    def engine(self) -> Engine:
        return self._engines[-1]

    @property
    def aborted(self) -> int:
        return sum(self.aborted_by_prompt.copy().values())

    @property
    def requests(self) -> int:
        return sum(self.paths.copy().values())

    @property
    def generated(self) -> int:
        """Return the total of generated tokens, across restarts and including those of running requests."""
        return sum(engine.generated for engine in self._engines)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._listener = Listener(self)
        self._listener.start()

    def stop(self) -> None:
        """Stop the server, and drop the requests in flight."""
        self._listener.stop()

    def crash(self) -> None:
        """Drop the requests in flight, and come back after `restart_seconds`."""
        self._listener.crash()

    def boot(self) -> None:
        """Start with an empty engine. Call this on the event loop that handles the requests."""

        def is_frozen() -> bool:
            return "hang" in self.faults or not self.is_up or engine is not self.engine

        engine = Engine(self.hardware, is_frozen, self.poll)
        self._engines.append(engine)
        self.is_up = True

    async def handle(self, request: Call) -> Response | EndOfStream:
        self.paths[request.path] += 1
        if request.method == "GET" and self.resets:
            self.resets -= 1
            raise Cut
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return Response({"error": "Unauthorized"}, 401)
        if request.path == "/stats":
            books = {name: getattr(self.engine, name) for name in ("busy", "peak", "started")}
            return Response({**books, "generated": self.generated})
        pages = self._pages() if request.method == "GET" else {}
        if request.path in pages:
            return Response(pages[request.path])
        if request.method != "POST" or request.path not in self._post_paths():
            return Response({"detail": "Not Found"}, 404)
        body = request.body
        if request.path in (CHAT, "/generate"):
            return await Generation(self, request).answer()
        if request.path.endswith("/tokenize"):
            return self._tokenize(body)
        if request.path.endswith("/detokenize"):
            return Response({"text": language.decode(body["tokens"], body.get("skip_special_tokens", True))})
        if request.path == "/separate_reasoning" and body.get("reasoning_parser"):
            return Response(self.parsers.separate_reasoning(body))
        if request.path == "/parse_function_call" and body.get("tool_call_parser"):
            return Response(self.parsers.parse_function_call(body, self.faults))
        return Response(wire.error("The request names no parser.", 400), 400)

    def _post_paths(self) -> set[str]:
        if "router" in self.faults or ("no_ids" in self.faults and "keeps_generate" not in self.faults):
            return {CHAT}
        return {CHAT, *_TOKENIZER, *(() if "vllm" in self.faults else _NATIVE)}

    def _tokenize(self, body: Json) -> Response:
        if "prompt" in body:
            tokens = language.encode(body["prompt"])
        elif "no_tokenize" in self.faults:
            return Response(wire.error("1 validation error: 'prompt': Field required", 400), 400)
        else:
            tokens = language.render(body, self.preamble, is_thinking(body, self.faults))
            if self.keeps_bodies:
                TOKENIZED[tuple(tokens)] = body
        return Response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context})

    def _pages(self) -> dict[str, Json]:
        engine, faults = self.engine, self.faults
        owner = "vllm" if "vllm" in faults else "sglang"
        pages: dict[str, Json] = {
            "/health": {},
            "/v1/models": {"data": [{"id": self.model, "owned_by": owner, "max_model_len": self.context}]},
        }
        if self.has_loads and "router" not in faults:
            load = {
                "num_running_reqs": len(engine.running),
                "num_waiting_reqs": len(engine.waiting),
                "max_total_num_tokens": self.hardware.kv_tokens,
                "max_running_requests": self.hardware.slots,
                "token_usage": min(engine.used_tokens / self.hardware.kv_tokens, 1),
            }
            pages["/v1/loads"] = {"loads": [load]}
        if "no_info" not in faults:
            parser = "kimi" if "wrong_parser" in faults else "kimi_k2"
            pages["/get_model_info"] = info = {
                "model_path": self.model_path,
                "served_model_name": self.model,
                "weight_version": self.weight_version,
                "preferred_sampling_params": self.preferred_sampling,
                "reasoning_parser": None if "no_parser" in faults else parser,
                "tool_call_parser": None if "no_tool_parser" in faults else "kimi_k2",
            }
            pages["/get_server_info"] = {
                **info,
                "api_key": self.key,
                "enable_deterministic_inference": "deterministic" in faults,
                "sampling_defaults": self.sampling_defaults,
                **({} if "router" in faults else {"version": "0.5.23"}),
            }
            if "old_info" not in faults:
                pages.update({"/model_info": info, "/server_info": pages["/get_server_info"]})
        return pages
