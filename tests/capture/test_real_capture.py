"""Hidden states from real SGLang, against transformers'. The rows share a prefix, and are batched and chunked."""

import os

import pytest

from lab import real
from lab.capturing import export_of_sessions, served
from lab.commands import in_trainers, with_trainers
from support import command

pytestmark = pytest.mark.slow
WINDOWS = ("--max-length", 256, "--long-rows", "window")
# bfloat16 rounds each value by up to 0.4%, and those errors add up through the layers.
LARGEST_ERROR = {"float32": 1e-4, "bfloat16": 0.1}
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
def test_captured_states_equal_the_reference_in_every_row(tmp_path, monkeypatch, model, kind, version, dtype, ranks):
    if ranks > 1:  # otherwise SGLang wants a NUMA node for each rank
        monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "|".join([str(min(os.sched_getaffinity(0)))] * ranks))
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
    assert found["mean_error"] < found["off_by_one"] / 10, "a wrong layer would show"
    assert (found["rows"] > 10, found["largest_error"] < LARGEST_ERROR[dtype]) == (True, True)


def test_speculators_cannot_ask_vllm_for_the_states_of_a_window(tmp_path):
    data = export_of_sessions(tmp_path, real.toy_model(), [1, 5], *WINDOWS)
    assert in_trainers("-c", ASK_VLLM, data).split() == ["True", "True"]
