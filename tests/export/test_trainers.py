"""speculators 0.9.0 and SpecForge 0.2.0 on data from real SGLang. TorchSpec cannot be installed."""

import json
import re

import pytest
import yaml
from exporting import in_context

from lab import real
from lab.commands import with_trainers
from pipeline.drafters.target import find_target_model
from pipeline.export.overrides import model_overrides
from support import ROOT, Project

pytestmark = pytest.mark.slow
DRAFT_SIZES = {"specforge": 48, "padded": 500}  # fewer tokens than the data has, and more


@pytest.fixture(scope="module")
def exported(tmp_path_factory, sglang):
    project = Project(tmp_path_factory.mktemp("trainers"), sglang)
    project.configure({"source": str(ROOT / "data/glaive_demo.jsonl"), "count": 80}, max_tokens=96).run()

    def export(name, kind, *flags):
        result = project("export", "--format", kind, "--to", project.folder / name, *flags)
        assert result.code == 0, result.text
        return result.out.splitlines()[-1]

    commands = {name: export(name, "specforge", "--draft-vocab-size", size) for name, size in DRAFT_SIZES.items()}
    return project, {
        **commands,
        **{kind: export(kind, kind, "--force") for kind in ("speculators", "torchspec", "messages")},
    }


@pytest.fixture(scope="module")
def seen(exported):
    project, commands = exported
    job = {
        **commands,
        "kimi_overrides": model_overrides(find_target_model("moonshotai/Kimi-K2.5", (), download=False)),
        "draft_sizes": DRAFT_SIZES,
        "target_size": json.loads((real.toy_model() / "config.json").read_text())["vocab_size"],
        "run_yaml": yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]),
    }
    return with_trainers(ROOT / "tests/with_trainers.py", project.folder, json.dumps(job))


@pytest.mark.parametrize("name", ["out", "speculators", "specforge", "torchspec"])
def test_each_trainers_loader_gives_the_stored_ids_and_masks(exported, seen, name):
    stored = [(row["input_ids"], row["loss_mask"]) for row in exported[0].rows()]
    assert in_context(seen[name]) == in_context(stored)
    assert (len(seen[name]) < len(stored)) == (name != "out"), "the exports have merged rows"


def test_datasets_loads_the_messages_export(exported, seen):
    assert seen["messages"] == len((exported[0].folder / "messages/train.jsonl").read_bytes().splitlines())


def test_the_vocabulary_files_are_what_the_trainers_compute(seen):
    assert (seen["token_freq"], seen["mappings"]) == (True, [True] * 4)


def test_each_trainer_accepts_the_command_that_export_prints(exported, seen):
    assert str(exported[0].folder / "speculators") in seen["speculators_command"]
    assert str(exported[0].folder / "specforge/vocab_mapping.pt") in seen["specforge_command"]
    assert '"norm_before_residual":false' in seen["speculators_command"]
    assert '"full_attention_indices":[0]' in seen["speculators_command"]


def test_specforge_accepts_the_keys_that_kimi_needs(seen):
    assert seen["kimi_model"]["trust_remote_code"] is True
    assert seen["kimi_model"]["embedding_key"] == "language_model.model.embed_tokens.weight"
    assert seen["kimi_model"]["lm_head_key"] == "language_model.lm_head.weight"
