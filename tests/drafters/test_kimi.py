"""A target in Kimi-K2.5's shape, from `run` to `measure`, with real SGLang and the real `speculators train`."""

import json

import numpy as np
import pytest

from lab import real
from lab.commands import convert, export, train
from pipeline.drafters.checkpoint import open_checkpoint
from support import Project, command, questions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kimi")]
SERVER = ("--trust-remote-code", "--skip-server-warmup", *real.PARSERS)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with real.sglang(*SERVER, model=real.kimi_shaped(), fast=True) as url:
        project = Project(tmp_path_factory.mktemp("kimi"), url)
        project.prompts(questions(8)).run()
    return project


@pytest.fixture(scope="module", params=["eagle3", "dflash", "dflash2", "dspark"])
def made(request, project):
    """Make a new drafter of one kind, and a warm start from it. Return their folder and the second's launch flags."""
    folder = project.folder / request.param
    new, warm = ("--holdout", 3, "--drafter-kind", request.param), ("--from-drafter", folder / "new/drafter")
    for name, flags in (("new", new), ("warm", warm)):
        printed = export(folder / name / "export", "--out", project.out, *flags)
        train(printed, folder / name / "checkpoint", "--dry-run")
        launch = convert(folder / name / "checkpoint", folder / name / "drafter")
    return folder, launch


def test_a_warm_start_from_a_new_drafter_has_its_config_and_its_tensors(made):
    folder, launch = made
    configs = [json.loads((folder / name / "drafter/config.json").read_text()) for name in ("new", "warm")]
    new, warm = ({**config, "eagle3_pipeline": None} for config in configs)
    assert new == warm
    assert (warm["head_dim"], warm["rope_parameters"]["rope_type"]) == (128, "yarn")
    if folder.name == "eagle3":
        assert warm["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
        assert "--speculative-draft-attention-backend" in launch
    else:
        assert warm["dflash_config"]["target_layer_ids"] == [1, 2, 4, 5]
    new, warm = (open_checkpoint(folder / name / "drafter").tensors for name in ("new", "warm"))
    assert (warm.keys(), "d2t" in warm) == (new.keys(), False), "this is the test of a full vocabulary"
    assert all(np.array_equal(tensor.read(), new[name].read()) for name, tensor in warm.items())


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
def test_the_drafter_is_served_and_measured_and_changes_no_reply(made, project, version, tmp_path):
    folder, launch = made
    with real.sglang(*SERVER, *launch, model=real.kimi_shaped(), version=version) as url:
        where = ("--base-url", url, "--prompts", folder / "new/export", "--write-replies", tmp_path / "replies.jsonl")
        measured = command("measure", *where, "--json")
    assert measured.code == 0, measured.err
    found = json.loads(measured.out)
    assert (found["replies"], found["left_out"], found["causes"].keys() & {"config", "weights"}) == (3, {}, set())
    assert found["drafter"]["training"]["from_drafter"] == open_checkpoint(folder / "new/drafter").digest
    assert [sampling["temperature"] for sampling in found["sampling"]] == [1]
    stored = {row["prompt_id"]: row["input_ids"] for row in project.rows()}
    for reply in map(json.loads, (tmp_path / "replies.jsonl").open()):
        assert reply["prompt_ids"] + reply["output_ids"] == stored[reply["id"]]
