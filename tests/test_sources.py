"""The eight shipped entries, as they stand, against a stand-in for the Hub."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub import hub

from lab.sources import SHAPES, write_job
from pipeline.config import PACKAGED, load_config
from support import Project, command


def rows(name, start=0):
    return [SHAPES[name](f"Question {number} of {name}.") for number in range(start, start + 6)]


def parquet(table):
    pq.write_table(pa.Table.from_pylist(table), sink := io.BytesIO())
    return sink.getvalue()


def with_subsets(name, wanted, other):
    configs = [{"config_name": c, "data_files": [{"split": "train", "path": f"{c}/train-*"}]} for c in (other, wanted)]
    files = {f"{wanted}/train-00000-of-00001.parquet": parquet(rows(name))}
    files[f"{other}/train-00000-of-00001.parquet"] = parquet(rows(name, 100))
    return {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode(), **files}


FILES = {
    "B1_glaive": {"glaive-function-calling-v2.json": json.dumps(rows("B1_glaive"), indent=2).encode()},
    "B2_opencodeinstruct": with_subsets("B2_opencodeinstruct", "train", "extra"),
    "B3_magicoder": {
        "data-evol_instruct-decontaminated.jsonl": "\n".join(map(json.dumps, rows("B3_magicoder"))).encode()
    },
    "B4_mixture_of_thoughts": with_subsets("B4_mixture_of_thoughts", "all", "math"),
    "B5_openthoughts": {"data/train-00000-of-00001.parquet": parquet(rows("B5_openthoughts"))},
    "B6_ultrachat": {
        "data/train_sft-00000-of-00001.parquet": parquet(rows("B6_ultrachat")),
        "data/test_sft-00000-of-00001.parquet": parquet(rows("B6_ultrachat", 100)),
    },
    "B7_sharegpt": {"ShareGPT.json": json.dumps(rows("B7_sharegpt")).encode()},
    "B8_sweagent": {"data/train-00000-of-00001.parquet": parquet(rows("B8_sweagent"))},
}
ROWS_PER_PROMPT = {"B1_glaive": 2, "B6_ultrachat": 2, "B7_sharegpt": 2}


@pytest.fixture
def on_the_hub(monkeypatch):
    sources = {dataset.source: FILES[name] for name, dataset in load_config(PACKAGED).datasets.items()}
    with hub({**sources, "someone/gated": "gated"}) as url:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield


def test_run_alone_does_all_eight_and_resumes_with_no_network(project, on_the_hub, monkeypatch, dead_url):
    project.config = PACKAGED
    project.run("--limit", 2)
    monkeypatch.setenv("HF_ENDPOINT", dead_url)
    project.run()
    for name in SHAPES:
        assert (project.status(name)["done"], project.status(name)["rows"]) == (6, 6 * ROWS_PER_PROMPT.get(name, 1))
    shown = "".join(row["new_messages"] for row in project.rows())
    assert not any(left_out in shown for left_out in ("Theirs", "Hello", "Mark your thoughts", "Question 100"))
    assert all(kept in shown for kept in ("Fix it.", "setup.py", "Use these"))


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"source": "someone/gated"}, "is gated. Accept its terms"),
        ({"source": "someone/mistyped"}, "neither a path here nor found on the Hub"),
        ({"source": "HuggingFaceH4/ultrachat_200k"}, "no split named train. Did you mean train_sft?"),
        ({"source": "open-r1/Mixture-of-Thoughts", "subset": "al"}, "Check `subset:`"),
    ],
)
def test_a_hub_problem_is_named_with_the_way_to_a_local_copy(project, on_the_hub, entry, said):
    message = project.configure(entry).run(code=2).err
    assert said in message
    assert "set `source: DIR`" in message


def test_an_unreachable_hub_is_named(project, on_the_hub, monkeypatch, dead_url):
    monkeypatch.setenv("HF_ENDPOINT", dead_url)
    assert "cannot be fetched from the Hub" in project.configure({"source": "someone/set"}).run(code=2).err


def test_every_part_of_out_holds_every_dataset(tmp_path, server):
    """speculators validates on the last tenth."""
    project = Project(tmp_path, server.url)
    write_job(tmp_path, scale=0.04)
    project.run()
    stored = project.rows()
    assert {row["dataset"] for row in stored[-len(stored) // 10 :]} == set(SHAPES)
    statuses = json.loads(command("status", "--out", project.out, "--json").out)["datasets"].values()
    assert sum(status["done"] for status in statuses) == sum(status["planned"] for status in statuses) == 3520
