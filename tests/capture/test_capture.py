"""`serve --capture` and `capture`, against a stand-in that writes the files as the hook does."""

import json
import shlex
import shutil
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import block_checkpoints
import numpy as np
import pytest
from exporting import arrow_rows, export, logged_sessions
from fake_round import FakeSglang
from safetensors.numpy import load_file

from lab.processes import free_port
from pipeline.capture.hook import hidden_state_hook
from support import command, flip

WINDOWS = ("--max-length", 256, "--long-rows", "window", "--drafter-kind", "dflash")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = logged_sessions(tmp_path_factory.mktemp("sessions"), [1, 1, 6])
    export(project, "set", *WINDOWS)
    return project


@pytest.fixture
def data(project, tmp_path):
    return shutil.copytree(project.folder / "set", tmp_path / "set")


def launch(project, data, *flags):
    return command("serve", "--dry-run", "--model", project.folder / "target", "--capture", data, *flags)


@pytest.fixture
def sglang_for(project):
    def start(data):
        server = stack.enter_context(FakeSglang(shlex.split(launch(project, data, "--port", free_port()).out)))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


def capture(data, server, code=0):
    result = command("capture", data, "--base-url", server.url)
    assert result.code == code, result.text
    return result


def test_each_row_gets_its_file_and_a_long_rows_windows_share_one_request(data, sglang_for):
    capture(data, server := sglang_for(data))
    rows = arrow_rows(data)
    stored = [load_file(data / f"hidden_states/hs_{n}.safetensors")["token_ids"].tolist() for n in range(len(rows))]
    assert stored == [row["input_ids"] for row in rows]
    assert len(rows) > len(server.prefilled) == len({body["extra_key"] for body in server.prefilled}) == 3


def test_a_second_run_asks_only_for_the_files_that_are_missing_or_wrong(data, sglang_for):
    capture(data, server := sglang_for(data))
    assert "stored 0 of them" in capture(data, SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")).out
    files = [data / f"hidden_states/hs_{row}.safetensors" for row in range(3)]
    files[0].unlink()
    (data / "hidden_states/.the_users_own").touch()
    files[1].write_bytes(files[1].read_bytes()[:-9])
    files[2].write_bytes(files[2].read_bytes()[:-2] + np.float16("nan").tobytes())
    assert "stored 3 of them" in capture(data, server).out
    assert (data / "hidden_states/.the_users_own").exists()


SPOILED = {
    "is missing": lambda tensors, metadata: tensors.clear(),
    "other token ids": lambda tensors, metadata: tensors["token_ids"].put(5, 19 - tensors["token_ids"][5]),
    "needs the shape": lambda tensors, metadata: tensors.update(hidden_states=tensors["hidden_states"][:, 1:].copy()),
    "holds NaN": lambda tensors, metadata: tensors["hidden_states"].put(77, np.inf),
    "has the layers": lambda tensors, metadata: metadata.update(layer_ids="[1, 2]"),
    "without the tokens that come before": lambda tensors, metadata: metadata.clear(),
}


@pytest.mark.parametrize("said", SPOILED)
def test_a_wrong_file_is_an_error_and_is_not_left_for_the_trainer(data, sglang_for, said):
    window = next(number for number, row in enumerate(arrow_rows(data)) if row["context_ids"])
    server = sglang_for(data)
    server.spoil = lambda row, tensors, metadata: row == window and SPOILED[said](tensors, metadata)
    assert said in capture(data, server, code=1).err
    assert not (data / f"hidden_states/hs_{window}.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "said"),
    [({"model_path": "/models/other"}, "has the model"), ({"forward_hooks": None}, "was not started to capture")],
)
def test_a_server_with_another_model_or_no_hook_gets_no_row(data, sglang_for, change, said):
    server = sglang_for(data)
    server.info.update(change)
    assert (said in capture(data, server, code=3).err, server.prefilled) == (True, [])


def test_a_server_for_other_layers_gets_no_row(project, data, sglang_for):
    server = sglang_for(data)
    shutil.rmtree(data)
    assert project("export", "--to", data, "--max-length", 256, "--long-rows", "window").code == 0
    assert ("[2, 30, 58]" in capture(data, server, code=3).err, server.prefilled) == (True, [])


def test_a_disk_that_is_too_small_is_refused_at_the_start(data, sglang_for, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "--loss-tokens" in capture(data, server := sglang_for(data), code=2).err
    assert server.prefilled == []


def test_a_damaged_export_or_no_server_is_a_clear_error(data, dead_url):
    assert "serve --capture" in capture(data, SimpleNamespace(url=dead_url), code=3).err
    flip(data / "data-00000-of-00001.arrow", 3000)
    assert "is damaged" in capture(data, SimpleNamespace(url=dead_url), code=1).err
    assert "is not an export" in capture(data.parent, SimpleNamespace(url=dead_url), code=2).err


def test_a_capture_server_gets_the_hook_and_sglangs_ids_of_the_layers(project, data):
    words = shlex.split(launch(project, data).out)
    wanted = json.loads((data / "export.json").read_text())["hidden_states"]["layer_ids"]
    at = words.index("--return-aux-hidden-state-layer-ids") + 1
    assert words[at : at + len(wanted)] == [str(layer - 1) for layer in wanted]
    assert "--disable-prefill-cuda-graph" in words
    assert any(word.startswith("PYTHONPATH=") and "/capture/hook" in word for word in words)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--host", "0.0.0.0"), "may not listen"),
        (("--model", "org/other"), "Name that model"),
        (("--context-length", 300), "at least"),
    ],
)
def test_a_capture_server_that_would_be_unsafe_or_useless_is_refused(project, data, flags, said):
    result = launch(project, data, *flags)
    assert (result.code, said in result.err) == (2, True)


def test_a_served_drafter_must_read_the_exports_layers(project, data, tmp_path):
    result = launch(project, data, "--drafter", block_checkpoints.write_served(tmp_path / "drafter"))
    assert (result.code, "reads the layers [2, 59]" in result.err) == (2, True)


def test_the_hook_takes_only_numbers_within_the_export_from_a_request(tmp_path):
    salt = "0" * 16
    names = [f"states_../x-0-5_{salt}", f"states_1-0-5_{salt}/../x", "chat", f"states_9-0-5_1-0-99_1-2-7_{salt}"]
    batch = SimpleNamespace(rids=names, extend_prefix_lens_cpu=[0] * 4, extend_seq_lens_cpu=[10] * 4)
    recorder = hidden_state_hook.Recorder(tmp_path, layers=3, rows=2, longest_row=8)
    assert list(recorder._chunks(batch)) == [(salt, [(1, 2, 7)], range(10), 30)]
