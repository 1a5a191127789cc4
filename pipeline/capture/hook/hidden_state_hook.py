"""The hook for SGLang's --forward-hooks that writes hidden states to disk. It runs inside the server.

A request asks for its states through its id, which lists windows of its tokens. Each window becomes one file in the
layout that speculators reads. Other requests are left alone.

This file may import only what SGLang's environment has. `capture` imports it too, without torch, for the names.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

log = logging.getLogger(__name__)
Tensor = Any
Hook = Callable[[Any, tuple[Any, ...], Any], None]
# An id holds only numbers, so no request can name a path.
_REQUEST_ID = re.compile(r"states((?:_[0-9]{1,9}-[0-9]{1,9}-[0-9]{1,9})+)_([0-9a-f]{16})")
_this_pass: dict[str, Any] = {}  # what the first two hooks have seen, for the third


class Window(NamedTuple):
    """The tokens from `start` up to `end` of a request, which are row number `row` of the export."""

    row: int
    start: int
    end: int


def request_id(windows: Sequence[Window], salt: str) -> str:
    """Return the id with which a request asks for these windows. `salt` is 16 random hexadecimal digits."""
    return "_".join(["states", *(f"{row}-{start}-{end}" for row, start, end in windows), salt])


def states_file(folder: Path, row: int) -> Path:
    return folder / f"hs_{row}.safetensors"


def pending_file(folder: Path, row: int, salt: str) -> Path:
    """Return the file that exists from before the server replies until the row's file is written, or has failed."""
    return folder / f".hs_{row}.{salt}"


def note_final_norm(_config: dict[str, Any]) -> Hook:
    """Return the hook for the final norm. The trainer applies that norm itself, so it needs the norm's input."""

    def hook(_module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # A fused norm first adds the residual to its input, and returns that sum as its second value.
        _this_pass["last_layer"] = output[1] if isinstance(output, tuple) else inputs[0]

    return hook


def note_layer_ids(_config: dict[str, Any]) -> Hook:
    """Return the hook that notes the ids of the layers whose inputs the model returns, if the model lists them."""

    def hook(module: Any, _inputs: tuple[Any, ...], _output: Any) -> None:
        _this_pass["layer_ids"] = getattr(module, "layers_to_capture", None)

    return hook


def record(config: dict[str, Any]) -> Hook:
    """Return the hook for the logits processor, which is given the batch and the layers' states."""
    return Recorder(Path(config["folder"]), len(config["layer_ids"]), config["rows"], config["longest_row"]).on_pass


@dataclass
class _Filling:
    """A window whose states arrive over one or more passes, as SGLang prefills a long request in chunks."""

    token_ids: Tensor
    states: Tensor  # by token, layer and value
    filled: int = 0


class Recorder:
    def __init__(self, folder: Path, layers: int, rows: int, longest_row: int) -> None:
        self._folder, self._layers, self._rows, self._longest_row = folder, layers, rows, longest_row
        self._filling: dict[tuple[str, Window], _Filling] = {}  # by the request's salt, and the window
        self._writer = ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []

    def on_pass(self, _module: Any, inputs: tuple[Any, ...], _output: Any) -> None:
        import torch

        last_layer, layer_ids = _this_pass.pop("last_layer", None), _this_pass.pop("layer_ids", None)
        if len(inputs) < 5:  # the model hands out no layers
            return
        batch, layers = inputs[3:5]
        if layers is None or last_layer is None or batch.forward_mode.name not in ("EXTEND", "MIXED"):
            return
        if torch.distributed.is_initialized() and torch.distributed.get_rank():  # every rank has the same states
            return
        layers = [layers] if isinstance(layers, torch.Tensor) else list(layers)
        if sum(part.shape[-1] for part in layers) != self._layers * last_layer.shape[-1]:
            return  # SGLang gives the hooks to an EAGLE-3 drafter too, and this is the drafter's pass.
        chunks = list(self._chunks(batch))
        # The next chunk of a request always comes in the next prefill, so a request that is missing has been aborted.
        salts = {salt for salt, *_ in chunks}
        self._filling = {key: filling for key, filling in self._filling.items() if key[0] in salts}
        if not chunks:
            return
        ids = batch.input_ids.cpu()
        parts = [part.cpu().unflatten(-1, (-1, last_layer.shape[-1])) for part in (*layers, last_layer)]
        finished = [
            (salt, window, self._filling.pop((salt, window)))
            for salt, windows, positions, offset in chunks
            for window in windows
            if self._fill(salt, window, positions, offset, ids, parts)
        ]
        for earlier in self._writing:  # With a slow disk the server waits here, so states cannot pile up in memory.
            earlier.result()
        self._writing = [future for one in finished if (future := self._start_writing(*one, layer_ids))]

    def _chunks(self, batch: Any) -> Iterator[tuple[str, list[Window], range, int]]:
        """Yield each capture request's salt, its windows, the positions in this pass, and their offset in the batch."""
        offset = 0
        for name, done, new in zip(batch.rids, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False):
            if found := _REQUEST_ID.fullmatch(name):
                asked = (Window(*map(int, text.split("-"))) for text in found[1].split("_")[1:])
                windows = [one for one in asked if one.row < self._rows and one.end - one.start <= self._longest_row]
                yield found[2], windows, range(done, done + new), offset
            offset += new

    def _fill(self, salt: str, window: Window, positions: range, offset: int, ids: Tensor, parts: list[Tensor]) -> bool:
        """Copy this pass's share of a window, and say whether the window is now complete."""
        import torch

        first, end = max(window.start, positions.start), min(window.end, positions.stop)
        if first >= end:
            return False
        size = window.end - window.start
        if first == window.start:
            states = torch.empty(size, self._layers + 1, parts[0].shape[-1], dtype=parts[0].dtype, device="cpu")
            self._filling[salt, window] = _Filling(torch.empty(size, dtype=torch.long, device="cpu"), states)
        filling = self._filling.get((salt, window))
        if not filling or filling.filled != first - window.start:  # the prefix cache has answered for some tokens
            return False
        source = slice(offset + first - positions.start, offset + end - positions.start)
        target, layer = slice(filling.filled, end - window.start), 0
        filling.token_ids[target] = ids[source]
        for part in parts:
            filling.states[target, layer : layer + part.shape[1]] = part[source]
            layer += part.shape[1]
        filling.filled = target.stop
        return filling.filled == size

    def _start_writing(self, salt: str, window: Window, filling: _Filling, layer_ids: Any) -> Future[None] | None:
        pending = pending_file(self._folder, window.row, salt)
        try:
            pending.touch()
        except OSError:
            log.exception("Cannot write hidden states into %s", self._folder)
            return None
        metadata = {"start": str(window.start), **({"layer_ids": str(sorted(layer_ids))} if layer_ids else {})}
        return self._writer.submit(_write, filling, metadata, pending, states_file(self._folder, window.row))


def _write(filling: _Filling, metadata: dict[str, str], pending: Path, final: Path) -> None:
    from safetensors.torch import save_file

    try:
        save_file({"token_ids": filling.token_ids, "hidden_states": filling.states}, pending, metadata)
        pending.replace(final)
    except Exception:  # A full disk must not end a server that took ten minutes to load. `capture` finds no file.
        log.exception("Cannot write %s", final)
        pending.unlink(missing_ok=True)
