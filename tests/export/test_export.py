import json
import shlex
import shutil
from dataclasses import replace
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
import yaml
from checkpoints import write_target
from exporting import (
    add_rows,
    another_sample,
    arrow_rows,
    by_hand,
    copy_of,
    export,
    generated,
    jsonl_rows,
    left_out,
    slow,
    stored_rows,
    with_settings,
)

from pipeline.store.shards import read_seal, seal_path, sha256_of
from support import command, dialogues, flip, last_text, snapshot, weather


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("export"), {"d": dialogues(10)}, licence="CC-BY-4.0")


@pytest.fixture
def stored(original, tmp_path):
    return copy_of(original, tmp_path)


def parquet_rows(folder):
    return [{**row, "id": row["data_id"]} for row in pq.read_table(folder / "train.parquet").to_pylist()]


def printed_command(result):
    return shlex.split(result.out.splitlines()[-1])


def test_an_export_is_shuffled_by_conversation_with_its_seed(stored):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        export(stored, name, "--seed", seed)
    a, b, c = (arrow_rows(stored.folder / name) for name in "abc")
    assert a == b != c
    assert [[row["turn"] for row in turns] for _, turns in groupby(c, lambda row: row["prompt_id"])] == [[0, 1]] * 10
    assert {(r["id"], *r["input_ids"], *r["loss_mask"]) for r in c} == {
        (r["id"], *r["input_ids"], *r["loss_mask"]) for r in stored.rows()
    }


def test_a_seed_gives_the_order_that_the_first_release_gave(stored):
    export(stored, "set", "--seed", 7)
    order = [row["prompt_id"] for row in arrow_rows(stored.folder / "set")]
    assert order == sorted(order, key=lambda prompt_id: xxhash.xxh3_64_intdigest(f"7 {prompt_id}".encode()))


@pytest.mark.parametrize(
    ("kind", "read"), [("speculators", arrow_rows), ("specforge", jsonl_rows), ("torchspec", parquet_rows)]
)
def test_max_length_cuts_rows_and_drops_those_left_with_no_loss(stored, kind, read):
    result = export(stored, "cut", "--format", kind, "--max-length", 40, "--target-vocab-size", 300)
    assert "Rows cut at 40 tokens: 10. Rows dropped because they cannot be cut to that length: 10." in result.out
    assert left_out(result) == {"too long for --max-length": 10}
    full = {row["id"]: row for row in stored.rows()}
    assert [(row["input_ids"], row["loss_mask"]) for row in read(stored.folder / "cut")] == [
        (full[row["id"]]["input_ids"][:40], full[row["id"]]["loss_mask"][:40]) for row in read(stored.folder / "cut")
    ]
    assert len(read(stored.folder / "cut")) == 10


def test_the_torchspec_export_meets_each_demand_of_its_loader(stored):
    """The demands are those of `_load_pretokenized_dataset` in torchspec/data/dataset.py."""
    words = printed_command(export(stored, "set", "--format", "torchspec"))
    overrides = dict(word.split("=", 1) for word in words if "=" in word)
    table = pq.read_table(overrides["dataset.train_data_path"])
    assert overrides["dataset.defer_tokenization"] == "false"
    assert all(pa.types.is_integer(table.schema.field(name).type.value_type) for name in ("input_ids", "loss_mask"))
    assert len(set(table["data_id"].to_pylist())) == len(table) == 20
    for row in table.to_pylist():
        assert len(row["input_ids"]) == len(row["loss_mask"]) == row["seq_len"]
        assert row["seq_len"] <= int(overrides["training.max_seq_length"])
        assert set(row["loss_mask"]) == {0, 1}


def test_the_card_and_the_output_tell_model_sampling_licence_coverage_and_command(stored):
    said = export(stored, "set", "--draft-vocab-size", 1).out
    tokens = [t for row in stored.rows() for t, bit in zip(row["input_ids"], row["loss_mask"], strict=True) if bit]
    coverage = f"covers {max(map(tokens.count, set(tokens))) / len(tokens):.2%} of the loss tokens"
    card = (stored.folder / "set/README.md").read_text()
    assert all(text in said and text in card for text in (coverage, "speculators train", "pipeline.convert"))
    assert all(
        text in card for text in ("models/stand-in", '"temperature": 1.0', "| d | d.jsonl | CC-BY-4.0 | 10 | 20 |")
    )


def test_the_speculators_command_trains_what_sglang_can_serve(stored):
    words = printed_command(export(stored, "set"))
    assert "--no-norm-before-residual" in words
    assert words[words.index("--full-attention-indices") + 1] == "0"
    length = int(words[words.index("--total-seq-len") + 1])
    assert length % 128 == 0
    assert 0 <= length - max(row["seq_len"] for row in stored.rows()) < 128


@pytest.mark.parametrize(
    ("model", "config", "remote_code", "nested"),
    [
        ("moonshotai/Kimi-K2.5", None, True, True),
        slow("moonshotai/Kimi-K2.6", None, True, True),
        ("moonshotai/Kimi-K2-Instruct-0905", None, True, False),
        slow("moonshotai/Kimi-K2-Thinking", None, True, False),
        slow("Qwen/Qwen3-8B", None, False, False),
        ("moonshotai/Kimi-Linear-48B-A3B-Instruct", None, False, False),
        ("weights", {"model_type": "kimi_k25", "auto_map": {}, "text_config": {"vocab_size": 300}}, True, True),
        ("kimi-k2.5-distilled", {"model_type": "llama", "vocab_size": 300}, False, False),
    ],
)
def test_each_command_has_the_flags_that_its_model_needs(tmp_path, model, config, remote_code, nested):
    path = tmp_path / model if config else model
    if config:
        path.mkdir()
        (path / "config.json").write_text(json.dumps(config))
    stored = by_hand(tmp_path, path, prompts=1)
    size = () if config else ("--target-vocab-size", 300)
    assert ("--trust-remote-code" in printed_command(export(stored, "speculators"))) == remote_code
    for kind in ("specforge", "torchspec"):
        words = printed_command(export(stored, kind, "--format", kind, *size))
        assert ("model.trust_remote_code=true" in words) == remote_code
        assert ("model.embedding_key=language_model.model.embed_tokens.weight" in words) == nested
        assert ("model.lm_head_key=language_model.lm_head.weight" in words) == nested


def test_the_table_of_families_names_the_weights_of_another_wrapped_model(tmp_path):
    words = printed_command(export(by_hand(tmp_path, "Qwen/Qwen3.5-27B"), "set", "--format", "torchspec"))
    assert "model.embedding_key=model.language_model.embed_tokens.weight" in words


def test_the_most_specific_of_a_models_names_decides_its_family(tmp_path):
    project = by_hand(tmp_path, "/weights/kimi")
    with with_settings(project) as settings:
        settings.models.append("Kimi-K2.5")
    words = printed_command(export(project, "set", "--format", "torchspec"))
    assert "model.lm_head_key=language_model.lm_head.weight" in words


def test_kimis_drafter_has_the_shape_of_the_public_ones(tmp_path):
    words = printed_command(export(by_hand(tmp_path, "moonshotai/Kimi-K2.5"), "set"))
    assert "--full-attention-indices" not in words, "the trainer refuses it beside a config"
    assert words[-4:] == ["--target-layer-ids", "2", "30", "58"]
    config = json.loads((tmp_path / words[words.index("--draft-config") + 1]).read_text())
    sizes = ("head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size", "max_position_embeddings")
    assert [config[key] for key in sizes] == [128, 64, 64, 12288, 262144]
    assert (config["hidden_size"], config["rope_scaling"]["type"], config["rope_theta"]) == (7168, "yarn", 50000)


@pytest.mark.parametrize(("layers", "ids"), [(4, "1 2 3"), (6, "1 3 5"), (7, "2 3 4")])
def test_a_small_model_gets_three_target_layers_that_it_has(tmp_path, layers, ids):
    write_target(tmp_path / "model", num_hidden_layers=layers)
    assert export(by_hand(tmp_path, tmp_path / "model"), "set").out.endswith(f"--target-layer-ids {ids}\n")


@pytest.mark.parametrize(("length", "code"), [(2, 1), (3, 0)])
def test_a_row_is_kept_only_if_the_cut_leaves_it_a_loss_token(tmp_path, length, code):
    said = export(by_hand(tmp_path, "m"), "set", "--max-length", length, code=code).text
    assert ("6 rows (d 6): too long" if code else "6 rows from 6 conversations, with 6 loss tokens") in said


def test_the_card_names_every_model_and_sampling_of_its_rows(stored):
    with with_settings(stored) as settings:
        settings.models.append("later")
        settings.identities.append({"model": "later", "model_path": "/b", "weight_version": "v2", "template": []})
    sampling = json.dumps({"temperature": 0.25, "top_p": 1, "max_tokens": 9, "extra_body": {}})
    rows = [another_sample(row, model="later", sampling=sampling) for row in stored_rows(stored, "d")[:2]]
    add_rows(stored, "d", rows)
    export(stored, "set")
    card = (stored.folder / "set/README.md").read_text()
    assert "20 rows, from models/stand-in" in card
    assert "- later: 2 rows, from b (weight version v2)" in card
    assert (
        'd, 20 rows: {"extra_body": {}, "max_tokens": 16384' in card,
        'd, 2 rows: {"temperature": 0.25' in card,
    ) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["speculators", "specforge", "torchspec", "messages"])
def test_the_cards_line_and_its_header_open_the_rows(tmp_path, monkeypatch, kind):
    export(by_hand(tmp_path, "m"), "set", "--format", kind, "--holdout", 1, "--target-vocab-size", 20)
    monkeypatch.chdir(tmp_path / "set")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would tell the Hub
    card, found = (tmp_path / "set/README.md").read_text(), {}
    (line,) = (line.strip() for line in card.splitlines() if "import datasets" in line)
    exec(line, found)
    assert len(found["rows"]) == 5
    (config,) = yaml.safe_load(card.split("---")[1])["configs"]
    assert f'data_files="{config["data_files"][0]["path"]}"' in line


def test_validate_proves_that_a_copy_of_an_export_is_whole(tmp_path):
    export(by_hand(tmp_path, "m"), "set", "--holdout", 1)
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy")
    (copy / "hidden_states").mkdir()
    assert "the copy is whole" in command("validate", "--out", copy).out
    for path in sorted(path for path in copy.iterdir() if path.is_file()):
        whole = path.read_bytes()
        for damage in (lambda p: flip(p, 1), lambda p: p.write_bytes(p.read_bytes()[:-2]), lambda p: p.unlink()):
            damage(path)
            result = command("validate", "--out", copy)
            assert (result.code, path.name in result.text) == (1, True), result.text
            path.write_bytes(whole)
    assert json.loads(command("validate", "--out", copy, "--json").out)["ok"] is True
    assert command("validate", "--out", copy, "--quarantine").code == 2


def test_line_breaks_escapes_and_markup_in_a_name_stay_text(stored):
    odd = "x\n# Heading\n| <b>\x1b[2J\r"
    with with_settings(stored) as settings:
        settings.identities[0]["model_path"] = odd
        settings.models.append(odd)
        settings.datasets["d"].update(source=odd, licence=odd, subset=odd)
    said = export(stored, "set").text
    card = (stored.folder / "set/README.md").read_bytes().decode()
    for text in (said, card):
        assert not {"\x1b", "\r"} & set(text)
        assert "\n# Heading" not in text
        assert r"--verifier-name-or-path 'x\n# Heading\n| <b>\x1b[2J\r'" in text
    prose = [line for line in card.splitlines() if not line.startswith("    ")]
    assert not any("<b>" in line for line in prose)
    assert {line.replace(r"\|", "").count("|") for line in prose if line.startswith("|")} == {8}


@pytest.fixture(scope="module")
def with_a_truncated_turn(tmp_path_factory):
    def faults_of(body):
        return {"thinks_long"} if last_text(body) == "Long" else ()

    folder = tmp_path_factory.mktemp("truncated")
    return generated(folder, {"d": [weather("Oslo", then="Long")]}, faults_of, generation={"max_tokens": 600})


def test_messages_are_whole_conversations_with_reasoning_and_tools(with_a_truncated_turn):
    project = with_a_truncated_turn
    result = export(project, "text", "--format", "messages")
    assert "drop the reasoning" in result.out
    assert left_out(result) == {"the reply ran out of tokens": 1}
    (row,) = jsonl_rows(project.folder / "text")
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert all(row["messages"][index]["reasoning_content"] for index in row["generated"])
    assert row["tools"][0]["function"]["name"] == row["messages"][1]["tool_calls"][0]["function"]["name"]


def test_drop_truncated_keeps_the_turns_before_the_truncated_one(with_a_truncated_turn):
    project = with_a_truncated_turn
    assert left_out(export(project, "all")) == {}
    assert left_out(export(project, "whole", "--drop-truncated")) == {"the reply ran out of tokens": 1}
    assert [row["turn"] for row in arrow_rows(project.folder / "all")] == [0, 1, 2]
    assert [row["turn"] for row in arrow_rows(project.folder / "whole")] == [0, 1]


def test_an_export_is_never_overwritten(stored):
    export(stored, "set")
    before = snapshot(stored.folder)
    assert "Remove it, or pass another --to" in export(stored, "set", "--seed", 1, code=2).err
    assert snapshot(stored.folder) == before


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--max-length", 2], 1, "Raise --max-length"),
        (["--format", "specforge"], 2, "Pass --target-vocab-size"),
        (["--format", "specforge", "--target-vocab-size", 20], 2, "Check --target-vocab-size"),
        (["--holdout", 10], 2, "would leave nothing of d"),
    ],
)
def test_a_failed_export_leaves_nothing(stored, flags, code, said):
    before = set(stored.folder.iterdir())
    assert said in export(stored, "set", *flags, code=code).err
    assert set(stored.folder.iterdir()) == before


def test_bad_shards_are_not_exported(stored):
    flip(stored.shards()[-1], 3000)
    assert "--quarantine" in export(stored, "set", code=1).err
    assert not (stored.folder / "set").exists()


def test_a_copied_dataset_folder_is_named_and_no_row_is_exported_twice(stored):
    shutil.copytree(stored.out / "d", stored.out / "d.bak")
    assert "d.bak" in export(stored, "set").err
    ids = [row["id"] for row in arrow_rows(stored.folder / "set")]
    assert len(ids) == len(set(ids)) == 20


def test_a_shard_with_one_more_column_stops_the_export_and_is_named(stored):
    shard = stored.shards()[0]
    table = pa.ipc.open_stream(shard.read_bytes()).read_all()
    table = table.append_column("score", pa.array(range(len(table))))
    with pa.ipc.new_stream(str(shard), table.schema) as stream:
        stream.write_table(table)
    seal = replace(read_seal(shard), sha256=sha256_of(shard), size=shard.stat().st_size)
    seal_path(shard).write_bytes(seal.encode(shard))
    assert f"{shard} is bad (unknown_columns" in export(stored, "set", code=1).err


@pytest.mark.parametrize("token", [-1, 2**31 - 1])
def test_an_impossible_token_id_that_an_earlier_version_stored_is_named(stored, token):
    first, second = stored_rows(stored, "d")[:2]
    output_ids = first.completion.output_ids.copy()
    output_ids[0] = token
    first = replace(first, completion=replace(first.completion, output_ids=output_ids))
    add_rows(stored, "d", [replace(first, sample=1), replace(second, sample=1)])
    assert "bad_token_id" in export(stored, "set", code=1).err


def test_the_card_and_the_report_show_retokenized_rows_and_discarded_tokens(stored):
    rows = [another_sample(row, origin="retokenized") for row in stored_rows(stored, "d")[:4]]
    add_rows(stored, "d", rows, loop=1200, aborted=34)
    assert "4 rows are retokenized" in export(stored, "set").out
    assert stored("report", "--to", stored.folder / "r.html").code == 0
    for name in ("set/README.md", "r.html"):
        text = (stored.folder / name).read_text()
        assert "4 rows are retokenized" in text
        assert "loop 1,200, aborted 34" in text


def test_status_counts_the_reasoning_from_the_ids(stored):
    rows = stored.rows()
    reasoning = sum(len(row["reasoning"]) + 1 for row in rows)  # a byte is a token here, and the server reports 0
    share = reasoning / sum(sum(row["loss_mask"]) for row in rows)
    assert stored.status()["reasoning_share"] == pytest.approx(share)
    assert f"{share:.0%}" in stored("status").out
