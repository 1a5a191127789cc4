"""`convert`, on tiny checkpoints. tests/test_proof.py serves a real one."""

import errno
import json
import shlex
import shutil

import numpy as np
import pytest
from checkpoints import (
    DRAFT_TOKENS,
    attention_of,
    map_of,
    ones,
    save_tensors,
    trained_with,
    weights,
    write_checkpoint,
    write_mla,
    write_served,
    write_target,
)
from exporting import by_hand, export

from support import command, snapshot

KIMI = "KimiK25ForConditionalGeneration"
WINDOWED = {"layer_types": ["sliding_attention"], "sliding_window": 512}


@pytest.fixture
def to(tmp_path):
    return tmp_path / "my drafter"


@pytest.fixture
def convert(tmp_path, to):
    return lambda **changes: command("convert", write_checkpoint(tmp_path / "checkpoint", **changes), "--to", to)


def with_a_nan(*shape):
    values = ones(*shape)
    values[-1, -1] = 0x7FC0
    return values


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def launch_flags(result):
    (line,) = (line for line in result.out.splitlines() if "sglang.launch_server" in line)
    words = shlex.split(line)[3:]
    return dict(zip(words[::2], words[1::2], strict=True))


def assert_refused(result, to, code, *said):
    assert result.code == code, result.text
    assert [words for words in said if words not in result.err] == [], result.err
    assert [path.name for path in to.parent.iterdir()] == ["checkpoint"]


def test_the_config_becomes_sglangs_and_the_weights_stay(convert, tmp_path, to):
    write_target(tmp_path / "model", dtype="bfloat16", max_position_embeddings=262144)
    result = convert(path=tmp_path / "model", layer={"head_dim": 64}, tensors=attention_of(64))
    config = config_of(to)
    assert (config["model_type"], config["architectures"]) == ("llama", ["LlamaForCausalLMEagle3"])
    assert (config["norm_before_fc"], config["fc_norm"], config["norm_output"]) == (True, False, True)
    assert (config["draft_vocab_size"], config["tie_word_embeddings"]) == (5, False)
    assert config["rope_parameters"]["rope_theta"] == 50000
    assert not config.keys() & {"layer_types", "sliding_window", "target_hidden_size"}
    assert (to / "model.safetensors").read_bytes() == (tmp_path / "checkpoint/model.safetensors").read_bytes()
    assert launch_flags(result) == {
        **{"--model-path": str(tmp_path / "model"), "--speculative-algorithm": "EAGLE3"},
        **{"--speculative-draft-model-path": str(to), "--speculative-num-steps": "3"},
        **{"--speculative-eagle-topk": "1", "--speculative-num-draft-tokens": "4"},
    }


@pytest.mark.parametrize("target", ["LlamaForCausalLM", KIMI, "DeepseekV3ForCausalLM"])
@pytest.mark.parametrize("trained", [[2, 30, 58], [3, 30, 58], [0, 1, 2]])
def test_sglang_captures_the_layers_that_were_trained_on(convert, to, target, trained):
    convert(target=target, eagle_aux_hidden_state_layer_ids=trained)
    ids = config_of(to)["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
    # As set_eagle3_layers_to_capture does in SGLang's llama.py, and in deepseek_v2.py, which also runs Kimi.
    adds_one = target == "LlamaForCausalLM" or ids[0] == 1
    assert [layer + adds_one for layer in ids] == trained


def test_default_layers_are_left_to_sglang(convert, to):
    assert convert(eagle_aux_hidden_state_layer_ids=None).code == 0
    assert "eagle_config" not in config_of(to)


def test_a_trained_window_becomes_a_flag_also_when_asked_again(convert, to):
    assert launch_flags(convert(layer=WINDOWED))["--speculative-draft-window-size"] == "512"
    assert launch_flags(command("convert", to))["--speculative-draft-window-size"] == "512"


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({"norm_before_residual": True}, "--no-norm-before-residual"),
        ({"layer": {"model_type": "qwen3"}}, "--draft-arch llama"),
        ({"layer": {"num_hidden_layers": 2}}, "--num-layers 1"),
        ({"layer": {"hidden_act": "gelu"}}, "--draft-hidden-act silu"),
        ({"embed_requires_grad": True}, "no --embed-requires-grad"),
        ({"target_hidden_size": 16}, "no --draft-config"),
        ({"eagle_aux_hidden_state_layer_ids": [30, 2, 58]}, "--target-layer-ids 2 30 58"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 30, 58], "target": KIMI}, "the default --target-layer-ids"),
    ],
)
def test_what_sglang_cannot_express_is_refused_with_the_flag_to_train_with(convert, to, changes, flag):
    assert_refused(convert(**changes), to, 2, flag)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tensors": {"d2t": DRAFT_TOKENS[[1, 0, 2, 3, 4]] - np.arange(5)}}, "rising order"),
        ({"tensors": {"d2t": DRAFT_TOKENS}}, "offsets, not ids"),
        ({"tensors": {"d2t": np.zeros(5, np.int64)}}, "d2t and t2d name different tokens"),
        ({"tensors": {"d2t": np.zeros(5, np.float32)}}, "must be 5 integers"),
        ({"tensors": {"d2t": None}}, "d2t is missing"),
        ({"tensors": {"t2d": np.ones(7, bool)}}, "t2d has the shape [7]"),
        ({"tensors": {"lm_head.weight": ones(6, 8)}}, "lm_head.weight has the shape [6, 8]"),
        ({"tensors": {"input_norm.weight": None}}, "input_norm.weight is missing"),
        ({"tensors": {"norm.weight": np.full(8, 0x7FC0, "<u2")}}, "diverged.\nTrain again with a lower learning rate"),
        ({"tensors": {"fc.weight": with_a_nan(8, 24)}}, "fc.weight holds NaN"),
        ({"tensors": {"fc.weight": np.ones((8, 24), np.int8)}}, "quantization"),
        ({"norm_before_fc": False}, "input_norm.weight has no place"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 30]}, "fc.weight has the shape [8, 24]"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(convert, to, changes, said):
    assert_refused(convert(**changes), to, 1, said)


@pytest.mark.parametrize(
    "changes",
    [
        {"draft_vocab_size": 20, "tensors": {"d2t": None, "t2d": None, "lm_head.weight": ones(20, 8)}},
        {
            **{"norm_before_fc": False, "fc_norm": True},
            "tensors": {"input_norm.weight": None, **{f"fc_norm.{n}.weight": ones(8) for n in range(3)}},
        },
    ],
)
def test_a_full_vocabulary_and_the_other_input_norm_convert(convert, changes):
    assert convert(**changes).code == 0


@pytest.mark.parametrize(
    ("name", "damage", "code", "said"),
    [
        ("model.safetensors", lambda data: data[:-1], 1, "its header says"),
        ("model.safetensors", lambda data: b"", 1, "not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", 1, "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b'"shape": [5]', b'"shape": [6]'), 1, "not a safetensors"),
        ("config.json", lambda data: data[:-1], 2, "is not JSON"),
        ("config.json", lambda data: data.decode().encode("utf-16"), 2, "UTF-8"),
        ("config.json", lambda data: b"[]", 2, "not a JSON object"),
        ("config.json", lambda data: b'{"architectures": ["LlamaForCausalLM"]}', 2, "not a drafter of a known kind"),
        ("config.json", lambda data: data.replace(b'"eagle3"', b'"mtp"'), 2, "it is mtp"),
        ("config.json", lambda data: data.replace(b"hidden_size", b"size"), 2, "transformer_layer_config.hidden_size"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, to, name, damage, code, said):
    path = write_checkpoint(tmp_path / "checkpoint") / name
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(command("convert", path.parent, "--to", to), to, code, said)


def test_weights_in_several_files_are_all_checked_and_copied(tmp_path, to):
    checkpoint = write_checkpoint(tmp_path / "checkpoint")
    (checkpoint / "model.safetensors").unlink()
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights())}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for shard in sorted(set(places.values())):
        assert_refused(command("convert", checkpoint, "--to", to), to, 1, "is not in the folder")
        save_tensors(checkpoint / shard, {name: values for name, values in weights().items() if places[name] == shard})
    assert command("convert", checkpoint, "--to", to).code == 0
    assert sorted(path.name for path in to.iterdir()) == sorted(path.name for path in checkpoint.iterdir())


def test_the_trainers_save_path_means_its_best_checkpoint(tmp_path, to):
    write_checkpoint(tmp_path / "saved/0", norm_output=False)
    write_checkpoint(tmp_path / "saved/1")
    assert "Name one checkpoint" in command("convert", tmp_path / "saved", "--to", to).err
    (tmp_path / "saved/checkpoint_best").symlink_to("0")
    assert "checkpoint_best" in command("convert", tmp_path / "saved", "--to", to).out
    assert config_of(to)["norm_output"] is False


def test_a_missing_checkpoint_or_destination_is_named(tmp_path):
    assert "is not a folder" in command("convert", tmp_path / "checkpoint").err
    result = command("convert", write_checkpoint(tmp_path / "checkpoint"))
    assert (result.code, "--to DIR" in result.err) == (2, True)


def test_a_converted_drafter_is_recognised_and_not_shifted_twice(convert, tmp_path, to):
    convert()
    before = snapshot(tmp_path)
    result = command("convert", to, "--to", tmp_path / "again")
    assert (result.code, "needs no conversion" in result.out) == (0, True)
    assert launch_flags(result)["--speculative-draft-model-path"] == str(to)
    assert snapshot(tmp_path) == before
    save_tensors(to / "model.safetensors", {**weights(), "d2t": DRAFT_TOKENS})
    assert command("convert", to).code == 1


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint/config.json"])
def test_nothing_is_overwritten(tmp_path, name):
    checkpoint = write_checkpoint(tmp_path / "checkpoint")
    before = snapshot(tmp_path)
    result = command("convert", checkpoint, "--to", tmp_path / name)
    assert (result.code, "nothing is overwritten" in result.err) == (2, True)
    assert snapshot(tmp_path) == before


def test_a_full_disk_leaves_no_half_drafter(convert, to, monkeypatch):
    def copy_a_part(original, copy):
        copy.write(original.read(10))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", copy_a_part)
    assert_refused(convert(), to, 1, "Free some space")


@pytest.mark.parametrize(("tokens", "code"), [(DRAFT_TOKENS, 0), ([0, 3, 5, 9, 19], 1)])
def test_a_head_that_was_copied_from_the_model_shows_whether_the_map_is_its_own(tmp_path, convert, tokens, code):
    head = write_target(tmp_path / "model")
    result = convert(path=tmp_path / "model", tensors={"lm_head.weight": head[DRAFT_TOKENS], **map_of(tokens)})
    assert (result.code, "row for token 4, and d2t calls it token 5" in result.err) == (code, bool(code))


@pytest.mark.parametrize(("tokens", "code"), [(DRAFT_TOKENS, 0), ([0, 3, 5, 9, 19], 1)])
@pytest.mark.parametrize("flag", ["--from-pretrained ", "--from-pretrained="])
def test_a_trained_head_must_keep_the_map_of_the_drafter_that_it_came_from(tmp_path, to, flag, tokens, code):
    write_target(tmp_path / "model")
    parent = write_checkpoint(tmp_path / "the parent")
    checkpoint = write_checkpoint(tmp_path / "checkpoint", path=tmp_path / "model", tensors=map_of(tokens))
    (checkpoint / "train_command.txt").write_text(f"# World size: 1\nspeculators train {flag}'{parent}'\n")
    result = command("convert", checkpoint, "--to", to)
    assert (result.code, "--from-drafter" in result.err, to.exists()) == (code, bool(code), not code)


@pytest.mark.parametrize(("head_dim", "backend"), [(112, "triton"), (128, None)])
def test_a_head_size_that_flashinfer_lacks_gets_a_backend_that_has_it(convert, head_dim, backend):
    result = convert(layer={"head_dim": head_dim}, tensors=attention_of(head_dim))
    assert launch_flags(result).get("--speculative-draft-attention-backend") == backend
    assert ("FlashInfer" in result.err) == bool(backend)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"dtype": "float16", "text_config": {"dtype": None}}, "float16"),
        ({"text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({}, "float32"),
        (None, "bfloat16"),
    ],
)
def test_a_converted_drafter_has_the_models_dtype_and_needs_no_dtype_flag(convert, tmp_path, to, model, dtype):
    if model is not None:
        write_target(tmp_path / "model", **model)
    result = convert(path=tmp_path / "model", layer={"torch_dtype": "float32"}, dtype="float32")
    assert (config_of(to)["dtype"], "torch_dtype" in config_of(to)) == (dtype, False)
    assert "--dtype" not in launch_flags(result)


@pytest.mark.parametrize(
    ("keys", "flag"), [({}, "bfloat16"), ({"dtype": "float16"}, "bfloat16"), ({"dtype": "bfloat16"}, None)]
)
def test_a_drafter_that_sglang_would_load_in_another_dtype_than_the_model_gets_the_flag(tmp_path, keys, flag):
    assert launch_flags(command("convert", write_served(tmp_path / "drafter", **keys))).get("--dtype") == flag


@pytest.mark.parametrize(
    ("positions", "rope", "flag"),
    [
        (2048, None, "2048"),
        (8192, None, None),
        (2048, {"factor": 4.0}, None),
        (2048, {"factor": 4.0, "original_max_position_embeddings": 512}, "2048"),
    ],
)
def test_the_printed_command_asks_for_no_longer_a_context_than_the_drafter_has(tmp_path, positions, rope, flag):
    write_target(tmp_path / "model", max_position_embeddings=8192)
    keys = {"max_position_embeddings": positions, "eagle3_pipeline": {"target": str(tmp_path / "model")}}
    result = command("convert", write_served(tmp_path / "drafter", rope_scaling=rope, **keys))
    assert launch_flags(result).get("--context-length") == flag


def test_the_training_set_is_noted_and_a_drafter_with_too_few_positions_for_its_uncut_rows_is_refused(tmp_path, to):
    export(by_hand(tmp_path, "org/model"), "set", "--max-length", 4, "--holdout", 1)
    for positions in (5, 6):
        checkpoint = write_checkpoint(tmp_path / f"saved/{positions}", layer={"max_position_embeddings": positions})
        trained_with(checkpoint, "--data-path", "set")  # relative to the folder in which the trainer ran
        (checkpoint / "val_metrics.json").write_text('{"full_acc_0_epoch": 0.75}')
    refused = command("convert", tmp_path / "saved/5", "--to", to)
    assert (refused.code, "rows can have 6 tokens" in refused.err, to.exists()) == (2, True, False)
    assert command("convert", tmp_path / "saved/6", "--to", to).code == 0
    training = config_of(to)["eagle3_pipeline"]["training"]
    assert (training["accuracy"], training["export"]["loss_tokens"], training["export"]["longest_row"]) == (0.75, 10, 4)


@pytest.mark.parametrize("write", [write_served, write_mla])
@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({"tensors": {"lm_head.weight": None}}, 1, "lm_head.weight is missing"),
        ({"tensors": {"fc.weight": None}}, 1, "fc.weight is missing"),
        ({"tensors": {"layers.0.mlp.up_proj.weight": with_a_nan(12, 8)}}, 1, "up_proj.weight holds NaN"),
        ({"tensors": {"layers.0.self_attn.o_proj.weight": ones(8, 9)}}, 1, "o_proj.weight has the shape [8, 9]"),
        ({"tensors": {"input_norm.weight": ones(24)}}, 1, "input_norm.weight has no place"),
        ({"num_hidden_layers": 2}, 1, "layers.1.hidden_norm.weight is missing"),
        ({"tie_word_embeddings": True}, 2, "tie_word_embeddings"),
        ({"eagle_aux_hidden_state_layer_ids": [4, 12, 20]}, 2, "outside eagle_config"),
    ],
)
def test_a_drafter_in_sglangs_layout_gets_the_same_checks(tmp_path, write, changes, code, said):
    result = command("convert", write(tmp_path / "drafter", **changes))
    assert (result.code, said in result.err, result.out) == (code, True, ""), result.text


@pytest.mark.parametrize("write", [write_served, write_mla])
def test_a_drafter_that_shares_the_models_head_passes(tmp_path, write):
    drafter = write(tmp_path / "drafter", dict.fromkeys(("lm_head.weight", "d2t", "t2d")), draft_vocab_size=None)
    assert command("convert", drafter).code == 0


def test_pickled_weights_do_not_pass_unchecked(tmp_path):
    drafter = write_served(tmp_path / "drafter")
    (drafter / "model.safetensors").rename(drafter / "pytorch_model.bin")
    result = command("convert", drafter)
    assert (result.code, "save_file" in result.err) == (2, True)


def test_a_drafter_that_does_not_fit_its_model_is_refused(convert, tmp_path, to):
    write_target(tmp_path / "model", num_hidden_layers=40)
    result = convert(path=tmp_path / "model")
    assert (result.code, "reads layer 58" in result.err, to.exists()) == (2, True, False)


def test_a_llama_drafter_gets_its_own_attention_backend_unless_the_target_is_known_to_have_no_mla(convert, tmp_path):
    flag = "--speculative-draft-attention-backend"
    assert launch_flags(convert(target=KIMI))[flag] == "triton"
    assert launch_flags(command("convert", write_served(tmp_path / "public")))[flag] == "triton"
    assert flag not in launch_flags(command("convert", write_mla(tmp_path / "mla")))
