"""The eight shipped entries, as they stand, against a stand-in for the Hub."""

import asyncio
import io
import json
import random
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub import hub

import pipeline.sources.hub
from lab.sources import SHAPES, write_job
from pipeline.core.config import PACKAGED, load_config
from pipeline.core.errors import UsageError
from pipeline.planning.planner import start_planner
from support import Project, command, questions


def rows(name, start=0):
    return [SHAPES[name](f"Question {number} of {name}.") for number in range(start, start + 6)]


def parquet(table, **options):
    pq.write_table(pa.Table.from_pylist(table), sink := io.BytesIO(), **options)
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
    "B7_sharegpt": {
        "ShareGPT_V4.3_unfiltered_cleaned_split.json": json.dumps(rows("B7_sharegpt")).encode(),
        "ShareGPT_other.json": json.dumps(rows("B7_sharegpt", 100)).encode(),
    },
    "B8_sweagent": {"data/train-00000-of-00001.parquet": parquet(rows("B8_sweagent"))},
}
NOISE = random.Random(0)
WIDE = [
    {"input": f"Question {n}", "output": NOISE.randbytes(500).hex(), "hint": NOISE.randbytes(500).hex()}
    for n in range(2000)
]
OTHERS = {
    "someone/gated": "gated",
    "someone/wide": {f"data/train-0000{n}-of-00002.parquet": parquet(WIDE[n::2], row_group_size=100) for n in (0, 1)},
}
ROWS_PER_PROMPT = {"B1_glaive": 2, "B6_ultrachat": 2, "B7_sharegpt": 2}


@pytest.fixture
def on_the_hub(monkeypatch):
    sources = {dataset.source: FILES[name] for name, dataset in load_config(PACKAGED).datasets.items()}
    with hub({**sources, **OTHERS}) as stand_in:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", stand_in.url)
        yield stand_in


@pytest.mark.slow
def test_run_alone_does_all_eight_and_resumes_with_no_network(project, on_the_hub, monkeypatch, dead_url):
    project.config = PACKAGED
    assert "ignored" not in project.run("--limit", 2).err
    monkeypatch.setenv("HF_ENDPOINT", dead_url)
    project.run()
    for name in SHAPES:
        assert (project.status(name)["done"], project.status(name)["rows"]) == (6, 6 * ROWS_PER_PROMPT.get(name, 1))
    shown = "".join(row["new_messages"] for row in project.rows())
    assert not any(left_out in shown for left_out in ("Theirs", "Hello", "Mark your thoughts", "Question 100"))
    assert all(kept in shown for kept in ("Fix it.", "setup.py", "Use these"))


@pytest.mark.slow
def test_a_hub_problem_is_named_with_the_way_to_a_local_copy(project, on_the_hub):
    problems = {
        "is gated. Accept its terms": {"source": "someone/gated"},
        "neither a path here nor found on the Hub": {"source": "someone/mistyped"},
        "no split named train. Did you mean train_sft?": {"source": "HuggingFaceH4/ultrachat_200k"},
        "Check `subset:`": {"source": "open-r1/Mixture-of-Thoughts", "subset": "al"},
        "Check `data_files:`": {"source": "someone/wide", "data_files": "typo.parquet"},
    }
    project.config.write_text(json.dumps({"datasets": {f"d{n}": entry for n, entry in enumerate(problems.values())}}))

    async def errors():
        async with start_planner(project.out, load_config(project.config).select(None)) as planner:
            found = {outcome.name: outcome.error async for outcome in planner.outcomes()}
            with pytest.raises(UsageError):
                await planner.declares_tools()
            return found

    for said, (_, error) in zip(problems, sorted(asyncio.run(errors()).items()), strict=True):
        assert said in str(error)
        assert "set `source: DIR`" in str(error)
        assert error.exit_code == 2


@pytest.mark.slow
def test_an_unreachable_hub_is_named_and_local_sources_go_on(project, on_the_hub, monkeypatch, dead_url):
    monkeypatch.setenv("HF_ENDPOINT", dead_url)
    project.prompts(questions(3)).config.write_text("datasets: {far: {source: someone/set}, d: {source: d.jsonl}}")
    assert "far: someone/set cannot be fetched from the Hub" in project.run(code=2).err
    project.assert_complete(3)


@pytest.mark.slow
def test_planning_states_its_cost_and_fetches_only_the_needed_columns(project, on_the_hub):
    said = project.configure({"source": "someone/wide", "ignore_columns": "hint"}).run("--plan-only").err
    size = sum(map(len, OTHERS["someone/wide"].values()))
    assert f"planning streams the needed columns of {size / 1e6:.1f} MB in 2 files" in said
    assert "2,000 prompts from 2,000 rows" in said
    assert on_the_hub.sent < size / 5


@pytest.mark.slow
def test_a_dry_run_reads_only_the_start_of_a_hub_source(project, on_the_hub):
    child = project.configure({"source": "someone/wide", "count": 1500, "ignore_columns": "hint"}).start("--dry-run")
    said = child.communicate()[0]
    assert child.returncode == 0, said
    assert "only its first 200 rows were read. Up to 1,500 to generate." in said
    assert "planning streams" in said
    assert set(on_the_hub.reads) == {"data/train-00000-of-00002.parquet"}


@pytest.mark.slow
def test_a_source_that_hangs_holds_up_no_other(project, on_the_hub):
    datasets = {
        "slow": {"source": "someone/wide", "ignore_columns": "hint"},
        "d": {"source": "ise-uiuc/Magicoder-Evol-Instruct-110K"},
    }
    project.config.write_text(json.dumps({"datasets": datasets}))
    other_is_planned, failures = (project.out / "d/plan.json").exists, []

    def drop_until_the_other_is_planned(name):
        if name == "data/train-00001-of-00002.parquet" and not (failures and other_is_planned()):
            failures.append(name)
            return True
        return False

    on_the_hub.on_read = drop_until_the_other_is_planned
    assert "slow: 2,000 prompts from 2,000 rows" in project.run("--plan-only").err
    assert failures


@pytest.mark.slow
def test_all_sources_are_planned_although_the_hub_is_down_for_a_minute(project, on_the_hub):
    def go_down_once(name):
        # This file is read once to check its first rows, and a second time to plan it. The outage cuts the second read.
        goes_down = name in FILES["B3_magicoder"] and on_the_hub.reads.count(name) == 2
        if goes_down:
            on_the_hub.go_down(60)
        return goes_down

    project.config, on_the_hub.on_read = PACKAGED, go_down_once
    said = project.run("--plan-only").err
    assert said.index("B3_magicoder: planning streams") < said.index("110K: the Hub does not answer")
    assert [project.status(name)["planned"] for name in SHAPES] == [6] * 8


def test_an_outage_that_outlasts_the_retries_is_an_error(monkeypatch):
    def request():
        raise ConnectionError("refused")

    monkeypatch.setattr(pipeline.sources.hub, "PATIENCE", 0)
    with pytest.raises(pipeline.sources.hub.HubUnreachable, match="refused"):
        pipeline.sources.hub._retried(request, "someone/set")


@pytest.mark.parametrize(
    ("kind", "said"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "neither a path here nor found")]
)
def test_a_refusal_by_the_hub_is_explained_and_not_tried_again(kind, said):
    request = mock.Mock(side_effect=type(kind, (Exception,), {}))
    with pytest.raises(UsageError, match=f"{said}.*`source: DIR`") as error:
        pipeline.sources.hub._retried(request, "someone/set")
    assert (type(error.value), request.call_count) == (UsageError, 1)


@pytest.mark.parametrize("status", [408, 429, 503])
def test_a_hub_that_is_busy_or_down_is_asked_again(monkeypatch, status):
    busy = OSError("busy")
    busy.response = mock.Mock(status_code=status)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert pipeline.sources.hub._retried(mock.Mock(side_effect=[busy, b"data"]), "someone/set") == b"data"


@pytest.mark.slow
def test_every_part_of_out_holds_every_dataset(tmp_path, server):
    """speculators validates on the last tenth."""
    project = Project(tmp_path, server.url)
    write_job(tmp_path, scale=0.04)
    project.run("--stream", "off")
    stored = project.rows()
    assert {row["dataset"] for row in stored[-len(stored) // 10 :]} == set(SHAPES)
    statuses = json.loads(command("status", "--out", project.out, "--json").out)["datasets"].values()
    assert sum(status["done"] for status in statuses) == sum(status["planned"] for status in statuses) == 3520
