"""What a capture needs: an export's rows, and the settings of the server that stores their hidden states."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.capture.hook import hidden_state_hook
from pipeline.capture.hook.hidden_state_hook import Window
from pipeline.core.errors import UsageError
from pipeline.core.records import TokenIds
from pipeline.export_files.manifest import ARROW_DATA, CONTEXT_IDS, HiddenStates, Manifest, read_manifest

FOLDER = "hidden_states"  # speculators looks in this folder of its --data-path
HOOK_FOLDER = Path(hidden_state_hook.__file__).parent
_HOOK = Path(hidden_state_hook.__file__).stem
SPARE_CONTEXT = 16  # SGLang refuses a prompt that leaves fewer than a few tokens of the context free.


@dataclass(frozen=True)
class Prefill:
    """One request: the tokens of a row, or of a long row up to the end of its last window."""

    context: TokenIds  # the tokens before the last window
    last_window: TokenIds
    windows: tuple[Window, ...]

    @property
    def token_ids(self) -> TokenIds:
        return np.concatenate([self.context, self.last_window])


@dataclass(frozen=True)
class Needs:
    export: Path
    manifest: Manifest
    states: HiddenStates

    @classmethod
    def of(cls, export: Path) -> "Needs":
        if not (manifest := read_manifest(export)):
            raise UsageError(f"{export} is not an export, or its export.json is damaged. Name the --to of `export`.")
        if not manifest.hidden_states:
            raise UsageError(
                f"{export} does not say which layers its drafter reads. Export again with --format speculators, and "
                "with --model PATH if the model's config.json was not found."
            )
        return cls(export, manifest, manifest.hidden_states)

    @property
    def folder(self) -> Path:
        return self.export.resolve() / FOLDER

    @property
    def hook_config(self) -> dict[str, Any]:
        sizes = {"rows": self.manifest.rows, "longest_row": self.manifest.longest_row}
        return {"folder": str(self.folder), "layer_ids": self.states.layer_ids, **sizes}

    @property
    def forward_hooks(self) -> str:
        """Return the value of SGLang's --forward-hooks. The patterns also fit a model inside a multimodal wrapper."""
        modules = {
            "note_final_norm": ["model.norm", "*language_model.model.norm", "*language_model.norm"],
            "note_layer_ids": ["model", "*language_model.model"],
            "record": ["*logits_processor"],
        }
        hooks: list[dict[str, Any]] = [
            {"name": name, "target_modules": patterns, "hook_factory": f"{_HOOK}:{name}"}
            for name, patterns in modules.items()
        ]
        hooks[-1]["config"] = self.hook_config
        return json.dumps(hooks)

    def prefills(self) -> Iterator[Prefill]:
        """Yield the requests that cover all rows. The windows of one long row share a request."""
        for _, of_one_row in groupby(enumerate(self._rows()), lambda numbered: numbered[1][0]):
            windows = []
            for number, (_, context, ids) in of_one_row:
                windows.append(Window(number, len(context), len(context) + len(ids)))
            yield Prefill(context, ids, tuple(windows))

    def _rows(self) -> Iterator[tuple[str, TokenIds, TokenIds]]:
        """Yield each row's id, the tokens before the row, and its own tokens. The tokens stay in the mapped file."""
        for batch in pa.ipc.open_stream(pa.memory_map(str(self.export / ARROW_DATA))):
            for index, name in enumerate(batch["id"].to_pylist()):
                ids = batch["input_ids"][index].values.to_numpy()
                has_context = CONTEXT_IDS in batch.schema.names
                yield name, batch[CONTEXT_IDS][index].values.to_numpy() if has_context else ids[:0], ids
