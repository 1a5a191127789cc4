"""`export --from-drafter`, on tiny drafters. test_proof.py and test_kimi.py fine-tune real drafters."""

import json
import shlex
import shutil
from itertools import pairwise

import numpy as np
import pytest
from checkpoints import DRAFT_TOKENS, map_of, ones, write_checkpoint, write_served, write_target
from exporting import by_hand, export

from pipeline.drafters.checkpoint import open_checkpoint
from support import command

KIMI = {"architectures": ["KimiK25ForConditionalGeneration"]}
FULL = {"draft_vocab_size": 20, "tensors": {**map_of(range(20)), "lm_head.weight": ones(20, 8)}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    return by_hand(folder, folder / "model")


@pytest.fixture
def warm(stored, tmp_path):
    def run(drafter, *flags, code=0, target=None):
        write_target(stored.folder / "model", **(target or {}))
        return export(stored, tmp_path / "set", "--from-drafter", drafter, *flags, code=code)

    return run


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def values(folder):
    """Without those that are NaN, which the trainer takes from the model."""
    tensors = {name: tensor.read() for name, tensor in open_checkpoint(folder).tensors.items()}
    assert "embed_tokens.weight" in tensors or folder.name == "public", "the trainer would leave it uninitialised"
    return {name: found.tolist() for name, found in tensors.items() if not np.isnan(found).all()}


def test_the_command_trains_on_with_the_drafters_own_map_and_nothing_can_rebuild_it(warm, tmp_path):
    said = warm(write_served(tmp_path / "public")).out
    assert "is public. Its vocabulary of 5 covers 75.00% of the loss tokens" in said
    words = shlex.split(said.splitlines()[-1])
    flags = dict(pairwise(words))
    assert (flags["--from-pretrained"], flags["--lr"]) == (str(tmp_path / "set/drafter"), "1e-4")
    assert not flags.keys() & {"--draft-vocab-size", "--full-attention-indices"}
    assert not (tmp_path / "set/token_freq.pt").exists()
    assert all(np.array_equal(np.load(flags[f"--{name}-path"]), ids) for name, ids in map_of(DRAFT_TOKENS).items())
    assert command("validate", "--out", tmp_path / "set").code == 0


@pytest.mark.parametrize(
    ("target", "ids", "trained"),
    [
        ({}, [1, 29, 57], "2 30 58"),
        ({}, [3, 9, 20], "4 10 21"),
        (KIMI, [1, 29, 57], "2 30 58"),
        (KIMI, [3, 9, 20], "3 9 20"),
    ],
)
def test_a_served_drafter_comes_back_from_convert_as_it_was(warm, tmp_path, target, ids, trained):
    layers = {"eagle_aux_hidden_state_layer_ids": ids}
    norms = {f"aux_norm_{name}.weight": ones(8) + n for n, name in enumerate(("low", "mid", "high"))}
    notes = {"window": 512, "steps": 5}
    keys = {"eagle_config": layers, "use_aux_norm": True, "norm_output": True, "eagle3_pipeline": notes}
    public = write_served(tmp_path / "public", norms, **keys)
    assert warm(public, target=target).out.endswith(f"--target-layer-ids {trained}\n")
    assert command("convert", tmp_path / "set/drafter", "--to", tmp_path / "back").code == 0
    before, after = config_of(public), config_of(tmp_path / "back")
    assert {key for key in before if before[key] != after.get(key)} == {"use_aux_norm", "eagle3_pipeline"}
    assert (after["fc_norm"], after["norm_before_fc"]) == (True, False)
    assert after["eagle3_pipeline"].items() >= notes.items()
    assert values(tmp_path / "back") == values(public)


def test_the_export_does_not_reveal_where_the_drafter_was_saved(warm, tmp_path):
    warm(write_served(tmp_path / "public", _name_or_path=str(tmp_path / "saved")))
    files = [path for path in (tmp_path / "set").rglob("*") if path.is_file()]
    assert [path.name for path in files if tmp_path.name.encode() in path.read_bytes()] == []


def test_a_speculators_checkpoint_is_pointed_at_this_model_and_trained_in_float32(warm, stored, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "saved/checkpoint_best")
    warm(tmp_path / "saved")
    config = config_of(tmp_path / "set/drafter")
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(stored.folder / "model")
    assert (config["dtype"], config["norm_before_fc"], config["norm_output"]) == ("float32", True, True)
    assert config["transformer_layer_config"] == config_of(checkpoint)["transformer_layer_config"]
    assert values(checkpoint).keys() - values(tmp_path / "set/drafter").keys() == {"embed_tokens.weight"}


@pytest.mark.parametrize(("keys", "has_head"), [(FULL, True), ({**FULL, "draft_vocab_size": None}, False)])
def test_a_full_vocabulary_has_no_map_and_keeps_the_head_that_sglang_serves(warm, tmp_path, keys, has_head):
    said = warm(write_served(tmp_path / "public", **keys)).out
    assert ("covers 100.00%" in said, "--d2t-path" in said) == (True, False)
    assert values(tmp_path / "set/drafter").keys() & {"d2t", "t2d", "lm_head.weight"} == (
        {"lm_head.weight"} if has_head else set()
    )


@pytest.mark.parametrize(
    ("keys", "target", "code", "said"),
    [
        ({"architectures": ["Eagle3DeepseekV2ForCausalLM"], "kv_lora_rank": 512}, {}, 2, "has MLA"),
        ({}, {"hidden_size": 7168}, 2, "hidden_size is 8, and that of"),
        ({}, {"vocab_size": 30}, 2, "vocab_size is 20, and that of"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 9, 70]}}, {}, 2, "has 61 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 30, 58]}, {}, 2, "Move it into eagle_config"),
        ({"num_hidden_layers": 2}, {}, 2, "several layers"),
        ({"tie_word_embeddings": True}, {}, 2, "tie_word_embeddings"),
        ({"tensors": {"d2t": DRAFT_TOKENS}}, {}, 1, "offsets, not ids"),
        ({"tensors": {"fc.weight": None}}, {}, 1, "fc.weight is missing"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_reason(warm, tmp_path, keys, target, code, said):
    assert said in warm(write_served(tmp_path / "public", **keys), code=code, target=target).err
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize(("rope", "positions"), [(None, 8192), ({"type": "dynamic", "factor": 2.0}, 2048)])
def test_the_positions_rise_to_the_models_where_that_changes_no_draft(warm, tmp_path, rope, positions):
    public = write_served(tmp_path / "public", max_position_embeddings=2048, rope_scaling=rope)
    warm(public, target={"max_position_embeddings": 8192})
    assert config_of(tmp_path / "set/drafter")["transformer_layer_config"]["max_position_embeddings"] == positions


def test_tensors_that_are_larger_than_a_block_are_checked_copied_and_hashed_whole(warm, tmp_path, monkeypatch):
    rising = ones(8, 24) + np.arange(8 * 24, dtype="<u2").reshape(8, 24)
    public = write_served(tmp_path / "public", {"fc.weight": rising})
    before, digest = values(public), open_checkpoint(public).digest
    monkeypatch.setattr("pipeline.drafters.weights.BLOCK", 72)  # three rows, so the last block is shorter
    warm(public)
    assert (values(tmp_path / "set/drafter"), open_checkpoint(public).digest) == (before, digest)
    rising[-1, -1] = 0x7FC0
    assert "holds NaN" in command("convert", write_served(tmp_path / "diverged", {"fc.weight": rising})).err


def test_what_cannot_go_with_a_warm_start_is_named(warm, stored, tmp_path):
    public = write_served(tmp_path / "public")
    assert "not allowed with" in warm(public, "--draft-vocab-size", 5, code=2).err
    assert "Leave out --format" in warm(public, "--format", "specforge", code=2).err
    assert "is not a folder, and cannot be had from the Hub" in warm(tmp_path / "absent", code=2).err
    (public / "model.safetensors").rename(public / "pytorch_model.bin")
    assert "save_file" in warm(public, code=2).err
    shutil.rmtree(stored.folder / "model")
    assert "No config.json of" in export(stored, tmp_path / "set", "--from-drafter", public, code=2).err


def test_a_hub_id_is_fetched_and_its_weights_only_once_its_config_fits(warm, tmp_path, monkeypatch):
    fetched, public = [], write_served(tmp_path / "public")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, allow_patterns: fetched.append(allow_patterns) or public
    )
    warm("org/drafter", code=2, target={"hidden_size": 16})
    assert fetched == [["config.json"]]
    assert "fine-tune is org/drafter" in warm("org/drafter").out
