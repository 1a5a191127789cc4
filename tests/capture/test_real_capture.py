"""Hidden states from real SGLang, against transformers'. The rows share a prefix, and are batched and chunked."""

import pytest

from lab import real
from lab.capturing import export_of_sessions, served
from lab.commands import in_trainers, with_trainers
from support import command

pytestmark = pytest.mark.slow
WINDOWS = ("--max-length", 256, "--long-rows", "window")
# A state of the wrong layer, or one without its context, is off by a tenth of its length or more.
LARGEST_ERROR = {"float32": 1e-4, "bfloat16": 0.05}
ASK_VLLM = """
import sys, datasets
from speculators.train.data import build_client_item
rows, stopped = datasets.load_from_disk(sys.argv[1]), []
for row in rows:
    try:
        stopped.append(not build_client_item(row))
    except AttributeError:
        stopped.append(True)
print(stopped == [bool(before) for before in rows.with_format(None)["context_ids"]], any(stopped))
"""


@pytest.mark.parametrize(
    ("model", "kind", "version", "dtype", "ranks"),
    [
        (real.toy_model, "dspark", "0.5.23", "bfloat16", 1),
        (real.toy_model, "eagle3", "1.0.1", "float32", 2),
        (real.kimi_shaped, "eagle3", "0.5.23", "float32", 1),
        (real.kimi_shaped, "dflash", "1.0.1", "float32", 1),
    ],
)
def test_captured_states_equal_the_reference_in_every_row(tmp_path, model, kind, version, dtype, ranks):
    data = export_of_sessions(tmp_path, model(), [1, 1, 1, 2, 2, 4, 9], *WINDOWS, "--drafter-kind", kind)
    flags = ("--model", model(), "--capture", data, "--chunked-prefill-size", 192, "--tp-size", ranks, *real.PARSERS)
    with served(tmp_path, *flags, version=version, dtype=dtype) as url:
        for _ in ("at first", "with the same rows in the prefix cache"):
            for path in data.glob("hidden_states/*"):
                path.unlink()
            result = command("capture", data, "--base-url", url)
            assert result.code == 0, result.text
    found = with_trainers("-m", "lab.reference_states", model(), data)
    print(found)
    assert (found["rows"] > 10, found["largest_error"] < LARGEST_ERROR[dtype]) == (True, True)


def test_speculators_cannot_ask_vllm_for_the_states_of_a_window(tmp_path):
    data = export_of_sessions(tmp_path, real.toy_model(), [1, 5], *WINDOWS)
    assert in_trainers("-c", ASK_VLLM, data).split() == ["True", "True"]
