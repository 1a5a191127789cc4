"""A target in Kimi-K2.5's shape, from `run` to `measure`, with real SGLang and the real `speculators train`."""

import json

import numpy as np
import pytest

from lab import real
from lab.commands import convert, export, train
from pipeline.drafters.checkpoint import open_checkpoint
from support import Project, command, questions

pytestmark = pytest.mark.slow
SERVER = ("--trust-remote-code", "--skip-server-warmup", *real.PARSERS)


def test_a_new_drafter_and_a_warm_start_from_it_are_served_and_measured(tmp_path):
    model = real.kimi_shaped()
    with real.sglang(*SERVER, model=model, fast=True) as url:
        project = Project(tmp_path, url)
        project.prompts(questions(8)).run()
    for name, flags in (("new", ("--holdout", 3)), ("warm", ("--from-drafter", tmp_path / "new/drafter"))):
        printed = export(tmp_path / name / "export", "--out", project.out, *flags)
        train(printed, tmp_path / name / "checkpoint", "--dry-run")
        launch = convert(tmp_path / name / "checkpoint", tmp_path / name / "drafter")

    new, warm = (open_checkpoint(tmp_path / name / "drafter") for name in ("new", "warm"))
    assert (warm.config.head_dim, warm.config.rope_parameters["rope_type"]) == (128, "yarn")
    assert warm.config.rope_parameters == new.config.rope_parameters
    assert warm.config.eagle_config.eagle_aux_hidden_state_layer_ids == [1, 3, 4]
    assert warm.tensors.keys() == new.tensors.keys()
    assert "d2t" not in warm.tensors, "this is the test of a full vocabulary"
    assert all(np.array_equal(tensor.read(), new.tensors[name].read()) for name, tensor in warm.tensors.items())
    assert "--speculative-draft-attention-backend" in launch

    with real.sglang(*SERVER, *launch, model=model) as url:
        measured = command("measure", "--base-url", url, "--prompts", tmp_path / "new/export", "--json")
    found = json.loads(measured.out)
    assert (found["replies"], found["left_out"], found["drafter"]["training"]["from_drafter"]) == (3, {}, new.digest)
