"""Check the file with one row's hidden states. speculators would skip a wrong file, with only a warning."""

import numpy as np

from pipeline.capture.hook.hidden_state_hook import Window, states_file
from pipeline.capture.needs import Needs
from pipeline.core.errors import PipelineError
from pipeline.core.records import TokenIds
from pipeline.drafters.weights import read_metadata, read_tensors

MISSING = "is missing"


def fault_of(needs: Needs, window: Window, token_ids: TokenIds) -> str | None:
    """Return what is wrong with a window's file, as a phrase, or None. `token_ids` are those of the whole request."""
    path, wanted = states_file(needs.folder, window.row), needs.states
    if not path.exists():
        return MISSING
    try:
        tensors, metadata = read_tensors([path]), read_metadata(path)
        ids, states = tensors["token_ids"], tensors["hidden_states"]
        if ids.dtype != "I64" or not np.array_equal(ids.read(), token_ids[window.start : window.end]):
            return "has other token ids than its row"
        shape = (window.end - window.start, len(wanted.layer_ids) + 1, wanted.hidden_size)
        if states.shape != shape or states.is_quantized:
            return f"has {states.dtype} values of the shape {states.shape}, and the drafter needs the shape {shape}"
        if metadata.get("start", "0") != str(window.start):
            return "was computed without the tokens that come before its window"
        if (layers := metadata.get("layer_ids", str(wanted.layer_ids))) != str(wanted.layer_ids):
            return f"has the layers {layers:.100}, and the drafter reads {wanted.layer_ids}"
        return None if states.is_finite else "holds NaN or infinity"
    except (PipelineError, KeyError):
        return "is damaged"
