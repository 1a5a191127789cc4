"""DFlash, DFlash2 and DSpark through `export`, `convert` and `serve`. test_proof.py serves them on real SGLang."""

import json
import shlex
from itertools import pairwise

import checkpoints
import numpy as np
import pytest
from block_checkpoints import ARCHITECTURES, KIMI_YARN, OWN_KEYS, SLIDING, write_served, write_trained
from checkpoints import ones, write_target
from exporting import by_hand, export

from pipeline.drafters.checkpoint import kind_named, open_checkpoint
from pipeline.drafters.target import find_target_model
from support import command

KINDS = pytest.mark.parametrize("kind", ARCHITECTURES)
NAN = np.full(8, 0x7FC0, "<u2")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    return by_hand(folder, folder / "model")


@pytest.fixture
def exported(stored, tmp_path):
    def run(*flags, code=0, **target):
        write_target(stored.folder / "model", **target)
        return export(stored, tmp_path / "set", *flags, code=code)

    return run


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def flags_of(result):
    return dict(pairwise(shlex.split(result.out.splitlines()[-1])))


def converted(checkpoint, code=0):
    result = command("convert", checkpoint, "--to", checkpoint.with_name("converted"))
    assert (result.code, checkpoint.with_name("converted").exists()) == (code, not code), result.text
    return result.err if code else config_of(checkpoint.with_name("converted"))


def values(folder):
    return {name: tensor.read().tolist() for name, tensor in open_checkpoint(folder).tensors.items()}


@KINDS
def test_convert_writes_the_config_that_sglang_reads_and_keeps_the_weights(tmp_path, kind):
    checkpoint = write_trained(tmp_path / "saved", kind, SLIDING)
    config = converted(checkpoint)
    block = {"target_layer_ids": [1, 58], "mask_token_id": 19, "block_size": 8, **OWN_KEYS[kind]}
    assert config["dflash_config"].items() >= block.items()
    assert config.items() >= {**SLIDING, **block, "architectures": [ARCHITECTURES[kind]], "dtype": "bfloat16"}.items()
    assert "is_causal" not in config, "true would make the layer with full attention causal too"
    assert values(tmp_path / "converted") == values(checkpoint)


def test_sliding_layers_that_see_their_whole_block_stay_so(tmp_path):
    assert (
        converted(write_trained(tmp_path / "saved", layer=SLIDING, sliding_window_non_causal=True))["is_causal"]
        is False
    )


def test_sglang_counts_dsparks_block_without_an_anchor_that_does_not_draft(tmp_path):
    config = converted(write_trained(tmp_path / "saved", "dspark", sample_from_anchor=False))
    assert (config["dflash_config"]["block_size"], config["sample_from_anchor"]) == (7, False)


def test_keys_that_the_trainer_ignored_do_not_reach_sglang(tmp_path):
    ignored = {"is_causal": True, "use_gemma_norm": True, "layer_types": ["sliding_attention"] * 2}  # with no window
    config = converted(write_trained(tmp_path / "saved", layer=ignored))
    assert (config.keys() & {"is_causal", "use_gemma_norm"}, config["layer_types"]) == (set(), ["full_attention"] * 2)


@pytest.mark.parametrize(
    ("keys", "code", "said"),
    [
        ({"tensors": {"layers.1.self_attn.k_norm.weight": None}}, 1, "k_norm.weight is missing"),
        ({"tensors": {"fc.weight": ones(8, 24)}}, 1, "fc.weight has the shape [8, 24]"),
        ({"tensors": {"norm.weight": NAN}}, 1, "NaN"),
        ({"tensors": {"markov_head.markov_w1.weight": ones(20, 3)}}, 1, "has no place"),
        ({"kind": "dflash2", "tensors": {"layers.0.mlp_conv.base_kernel": None}}, 1, "base_kernel is missing"),
        ({"kind": "dspark", "markov_head_type": "gated"}, 1, "gate_proj.weight is missing"),
        ({"kind": "dspark", "markov_rank": 0}, 2, "--markov-rank"),
        ({"draft_vocab_size": 5}, 2, "without --draft-vocab-size"),
        ({"sample_from_anchor": True}, 2, "without --sample-from-anchor"),
        ({"aux_hidden_state_layer_ids": [59, 2]}, 2, "--target-layer-ids 2 59"),
        ({"aux_hidden_state_layer_ids": [0, 2]}, 2, "--target-layer-ids 2"),
        ({"mask_token_id": None}, 2, "mask token"),
        ({"layer": {"hidden_act": "gelu"}}, 2, "--draft-hidden-act silu"),
        ({"layer": {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}}, 2, "type dynamic"),
        ({"layer": {"rope_parameters": {**KIMI_YARN, "attention_factor": 1.416}}}, 2, '"attn_factor": 1.416'),
        ({"layer": {"rope_parameters": {**KIMI_YARN, "attn_factor": 1.416}}}, 2, '"attn_factor": 1 '),
        ({"layer": {"rope_parameters": {**KIMI_YARN, "mscale": 0.7, "mscale_all_dim": 0}}}, 2, "amplitude of 1.416"),
        ({"layer": {"num_hidden_layers": 10**9}}, 2, "num_hidden_layers"),
        ({"block_size": "eight"}, 2, "block_size"),
    ],
)
def test_convert_refuses_what_sglang_would_compute_differently(tmp_path, keys, code, said):
    assert said in converted(write_trained(tmp_path / "saved", **keys), code)


@pytest.mark.parametrize("write", [write_trained, checkpoints.write_checkpoint])
def test_the_cure_for_a_yarn_amplitude_works_for_every_kind(tmp_path, write):
    rope = {**KIMI_YARN, "mscale": 2.0, "attention_factor": 1.2}
    said = converted(write(tmp_path / "saved", layer={"rope_parameters": rope}), 2)
    rope["attn_factor"] = float(said.split('"attn_factor": ')[1].split()[0])
    assert rope["attn_factor"] * (1 + 0.2 * np.log(64)) / (1 + 0.1 * np.log(64)) == pytest.approx(1.2, 1e-5)
    assert converted(write(tmp_path / "cured", layer={"rope_parameters": rope}))["rope_parameters"] == rope


def test_a_model_whose_last_layer_sglang_does_not_capture_is_refused(tmp_path):
    write_target(tmp_path / "model")
    checkpoint = write_trained(tmp_path / "saved", path=tmp_path / "model", aux_hidden_state_layer_ids=[2, 61])
    assert "below 61" in converted(checkpoint, 2)


@pytest.mark.parametrize(
    ("keys", "code", "said"),
    [
        ({}, 0, "needs no conversion"),
        ({"rope_scaling": KIMI_YARN}, 0, '"attn_factor": 1.41589'),
        (
            {"block": {"attention_sink_bias": True}, "tensors": {"layers.0.self_attn.attention_sink_bias": ones(2)}},
            0,
            "",
        ),
        ({"tensors": {"hidden_norm.weight": None}}, 1, "hidden_norm.weight is missing"),
        ({"tensors": {"lm_head.weight": ones(5, 8)}}, 1, "reduced vocabulary"),
        ({"rope_scaling": {**KIMI_YARN, "attention_factor": 1.416}}, 2, "attn_factor"),
        ({**SLIDING, "use_sliding_window": False}, 2, "use_sliding_window"),
        ({"block": {"target_layer_ids": "1 58"}}, 2, "layer_ids"),
    ],
)
def test_a_drafter_in_sglangs_layout_gets_the_same_checks(tmp_path, keys, code, said):
    result = command("convert", write_served(tmp_path / "public", **keys))
    assert (result.code, said in result.text) == (code, True), result.text


def test_specforges_dspark_is_converted_because_sglang_looks_for_its_keys_elsewhere(tmp_path):
    without_confidence = dict.fromkeys(("confidence_head.proj.weight", "confidence_head.proj.bias"))
    saved = write_served(tmp_path / "saved", "dspark", tensors=without_confidence)
    block = {"projector_type": "dspark", "markov_rank": 3, "target_layer_ids": [1, 58], "mask_token_id": 19}
    config = {key: value for key, value in config_of(saved).items() if key not in OWN_KEYS["dspark"]}
    config.update(architectures=["DSparkDraftModel"], dflash_config=block)
    (saved / "config.json").write_text(json.dumps(config))
    config = converted(saved)
    assert [config[key] for key in OWN_KEYS["dspark"]] == [3, "vanilla", False]


@pytest.mark.parametrize(("kind", "algorithm"), [("dflash", "DFLASH"), ("dflash2", "DFLASH"), ("dspark", "DSPARK")])
def test_serve_sets_the_flags_of_the_drafters_kind(tmp_path, kind, algorithm):
    drafter = write_served(tmp_path / "public", kind)
    flags = flags_of(command("serve", "--drafter", drafter, "--dry-run"))
    assert (flags["--speculative-algorithm"], flags["--speculative-draft-model-path"]) == (algorithm, str(drafter))
    assert not flags.keys() & {"--speculative-num-steps", "--speculative-eagle-topk"}
    of_a_fork = command("serve", "--drafter", drafter, "--dry-run", "--speculative-algorithm", "DDTREE").out
    assert ("DDTREE" in of_a_fork, algorithm in of_a_fork) == (True, False)


@KINDS
@pytest.mark.parametrize("keys", [{}, SLIDING, {**SLIDING, "is_causal": False}, {"rope_scaling": KIMI_YARN}])
def test_a_served_drafter_comes_back_from_convert_as_it_was(exported, tmp_path, kind, keys):
    public = write_served(tmp_path / "public", kind, **keys)
    result = exported("--from-drafter", public)
    assert result.out.endswith("--target-layer-ids 2 59\n")
    assert (flags_of(result)["--speculator-type"], "--max-anchors" in result.out) == (kind, True)
    start = config_of(tmp_path / "set/drafter")
    assert (start["sliding_window_non_causal"], start["dtype"]) == ("is_causal" in keys, "float32")
    assert "auto_map" not in start["transformer_layer_config"]
    before, after = config_of(public), converted(tmp_path / "set/drafter")
    assert {key for key in before if before[key] != after.get(key)} == {"auto_map", "dflash_config", "dtype"}
    assert after["dflash_config"].items() >= before["dflash_config"].items()
    assert values(tmp_path / "set/converted") == values(public)


def test_a_warm_start_fills_in_what_sglang_would_assume(exported, tmp_path):
    rope = {**KIMI_YARN, "attn_factor": 1.416}
    public = write_served(tmp_path / "public", block={"target_layer_ids": None}, block_size=None, rope_scaling=rope)
    assert exported("--from-drafter", public).out.endswith("--target-layer-ids 2 59\n")
    start = config_of(tmp_path / "set/drafter")
    assert (start["block_size"], start["transformer_layer_config"]["rope_scaling"]["attention_factor"]) == (16, 1.416)


def test_a_warm_start_from_a_dspark_whose_anchor_does_not_draft_has_a_longer_block(exported, tmp_path):
    exported("--from-drafter", write_served(tmp_path / "public", "dspark", sample_from_anchor=False))
    assert config_of(tmp_path / "set/drafter")["block_size"] == 9


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"is_causal": True}, "cannot train a layer with full attention that is causal"),
        ({"block": {"mask_token_id": None}}, "mask_token_id"),
        ({"block": {"projector_type": "domino"}}, "projector_type"),
        ({"use_gemma_norm": True}, "use_gemma_norm"),
        ({"num_target_layers": 36}, "a model of 36 layers"),
        ({"block": {"target_layer_ids": [1, 70]}}, "has 61 layers"),
    ],
)
def test_a_drafter_that_speculators_would_compute_differently_is_not_fine_tuned(exported, tmp_path, keys, said):
    assert said in exported("--from-drafter", write_served(tmp_path / "public", **keys), code=2).err


def test_a_drafter_with_its_own_mask_embedding_is_not_fine_tuned(exported, tmp_path):
    (write_served(tmp_path / "public") / "mask_embedding.pt").touch()
    assert "mask_embedding.pt" in exported("--from-drafter", tmp_path / "public", code=2).err


def test_a_new_drafter_for_kimi_has_the_shape_of_its_public_drafters(tmp_path):
    result = export(by_hand(tmp_path, "moonshotai/Kimi-K2.6"), "set", "--drafter-kind", "DFlash", "--max-length", 16384)
    flags = flags_of(result)
    assert result.out.endswith("--target-layer-ids 2 13 25 36 48 59\n")
    assert [flags[name] for name in ("--speculator-type", "--block-size", "--mask-token-id")] == [
        "dflash",
        "8",
        "163838",
    ]
    config = json.loads((tmp_path / "set/draft_config.json").read_text())
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim", "num_key_value_heads")
    assert [config[key] for key in (*sizes, "intermediate_size")] == [6, 7168, 64, 128, 8, 18432]
    assert config["rope_parameters"].items() >= {**KIMI_YARN, "rope_theta": 50000}.items()
    assert ("--draft-vocab-size" in flags, (tmp_path / "set/token_freq.pt").exists()) == (False, False)
    assert 7 * int(flags["--max-anchors"]) >= 16384 * 4 / 6, "four of each row's six tokens are in the loss"


@pytest.mark.parametrize(("loss_tokens", "anchors"), [(300, 300), (16384, 3276), (70000, 10000)])
def test_the_anchors_are_all_the_loss_tokens_or_at_least_enough_to_predict_them(loss_tokens, anchors):
    recipe = kind_named("dflash").recipe_for_new(find_target_model("moonshotai/Kimi-K2.6", (), download=False), None)
    assert recipe.batch_flags(loss_tokens) == ["--max-anchors", str(anchors)]


def test_flags_that_contradict_the_kind_are_refused(exported, tmp_path):
    assert "Choose from: dflash, dflash2" in exported("--drafter-kind", "medusa", code=2).err
    assert "Leave out --draft-vocab-size" in exported("--drafter-kind", "dspark", "--draft-vocab-size", 5, code=2).err
    assert "Leave out --format" in exported("--drafter-kind", "dspark", "--format", "specforge", code=2).err
    public = write_served(tmp_path / "public")
    assert "of the kind DFlash" in exported("--drafter-kind", "dspark", "--from-drafter", public, code=2).err


@pytest.mark.parametrize(
    ("model", "refused"),
    [
        ("deepseek-ai/DeepSeek-V4-Flash", {None, "dflash"}),
        ("moonshotai/Kimi-K3", {None}),
        ("moonshotai/Kimi-K2.6", set()),
    ],
)
def test_export_refuses_a_kind_that_sglang_cannot_serve_for_the_model(tmp_path, model, refused):
    project = by_hand(tmp_path, model)
    for kind in (None, "dflash", "dspark"):
        result = export(project, f"set-{kind}", *(("--drafter-kind", kind) if kind else ()), code=2 * (kind in refused))
        assert ("--drafter-kind" in result.err and "dspark" in result.err) == (kind in refused)
    export(project, "forced", "--force")


def test_the_models_config_decides_which_kinds_are_refused_and_serve_refuses_them_too(exported, stored, tmp_path):
    assert "kind eagle3`" in exported("--drafter-kind", "dflash", code=2, architectures=["Qwen2ForCausalLM"]).err
    result = command(
        "serve", "--model", stored.folder / "model", "--drafter", write_served(tmp_path / "d"), "--dry-run"
    )
    assert (result.code, "cannot serve" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "made_for", "code"),
    [
        ("saved", "moonshotai/Kimi-K2.5", 2),
        ("saved", "/hub/models--moonshotai--Kimi-K2.6/snapshots/0a1b", 0),
        ("Kimi-K2.5-DFlash", None, 2),
        ("kimi-k2.6-dflash", None, 0),
        ("public", None, 0),
    ],
)
def test_a_drafter_for_another_model_of_the_same_sizes_needs_force(tmp_path, name, made_for, code):
    write_target(tmp_path / "Kimi-K2.6")
    project = by_hand(tmp_path, tmp_path / "Kimi-K2.6")
    drafter = write_trained(tmp_path / name, path=made_for) if made_for else write_served(tmp_path / name)
    assert ("--force" in export(project, "set", "--from-drafter", drafter, code=code).err) == bool(code)
    export(project, "forced", "--from-drafter", drafter, "--force")
