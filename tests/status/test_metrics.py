"""`status --metrics-port`, and the alert rules."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import quote

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from storing import plan_of, reject, row, write

from lab.processes import fetch, free_port, get_json, running
from pipeline.core import files
from pipeline.core.records import Phase, ServerStatus, Share, State
from pipeline.status.metrics import Collector, serving
from pipeline.store import heartbeat
from pipeline.store.layout import Folder
from support import ROOT, command, on_prompts, questions, until

RULES = ROOT / "scripts/alerts.yml"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="Prometheus and promtool are not installed"
)


@pytest.fixture
def out(tmp_path):
    async def steps(writer):
        for one in (row(0), row(9), row(1, ending=None, created_ms=5000)):
            await writer.add(one)
        await writer.reject(reject(2))
        writer.discard("loop", 300)

    write(Folder(tmp_path / "out", "d"), steps)
    plan_of(Folder(tmp_path / "out", "d"), range(5))
    return tmp_path / "out"


@pytest.fixture
def live(out):
    """Two runs that use one server."""
    beats = [heartbeat.Heartbeat(out, Share()) for _ in range(2)]
    for beat, phase in zip(beats, (Phase.SERVING, Phase.CHECKING), strict=True):
        beat.write(State.RUNNING, "", [ServerStatus("http://a", phase, 7)])
    yield
    for beat in beats:
        beat.close(State.FINISHED, "")


def scraped(out):
    """The samples that are not 0, by name and label values."""
    with serving(Collector(out), free_port()) as url:
        families = text_string_to_metric_families(fetch(url).decode())
    samples = [sample for family in families for sample in family.samples if sample.value]
    return {" ".join([one.name.removeprefix("eagle3_"), *one.labels.values()]): one.value for one in samples}


def test_the_metrics_are_what_out_holds(out, live):
    assert scraped(out) == {
        "job_state running": 1,
        "server_phase serving 0 http://a": 1,
        "server_phase checking 0 http://a": 1,
        "server_requests_in_flight 0 http://a": 14,
        "conversations d done": 2,
        "conversations d rejected": 1,
        "conversations d pending": 3,
        "superseded_conversations d": 1,
        "rejected_conversations d loop": 1,
        "stored_tokens d prompt": 20,
        "stored_tokens d completion": 16,
        "discarded_tokens_total d loop": 300,
        "last_row_timestamp_seconds d": 5,
    }


def test_a_frozen_run_that_holds_the_lock_is_reported(out, live, monkeypatch):
    monkeypatch.setattr(heartbeat, "STALE_SECONDS", -1)
    with files.locked(out / ".lock"):
        assert scraped(out)["job_state stalled"] == 1


def test_a_port_in_use_and_a_wrong_out_are_refused_at_once(out):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("status", "--out", out, "--metrics-port", taken.getsockname()[1])
    assert (result.code, "Choose another --metrics-port" in result.err) == (2, True)
    assert command("status", "--out", out / "nothing", "--metrics-port", free_port()).code == 2


def promtool(*arguments, given=None):
    done = subprocess.run(["promtool", *map(str, arguments)], input=given, capture_output=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.slow
@needs_prometheus
def test_promtool_passes_the_metrics_and_each_rule_fires_when_it_should(out, live, tmp_path):
    with serving(Collector(out), free_port()) as url:
        promtool("check", "metrics", given=fetch(url))
    promtool("check", "rules", RULES)

    def case(state, done=0, rejected=0, firing=None):
        series = {f'eagle3_job_state{{state="{each}"}}': f"{int(each == state)}+0x70" for each in State if state}
        for kind, each_minute in (("done", done), ("rejected", rejected)):
            series[f'eagle3_conversations{{dataset="d",state="{kind}"}}'] = f"500+{each_minute}x70"
        alerts = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
        asked = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "65m"}
        return {
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{**asked, "exp_samples": alerts}],
        }

    cases = [
        *(case("running", 100, 4), case("running", 0.5, 0.1), case("finished")),
        *(case(state, firing="Eagle3Stalled") for state in ("stalled", "stopped")),
        case("paused", firing="Eagle3Paused"),
        case("running", 100, 6, firing="Eagle3RejectRate"),
        case(None, firing="Eagle3NoMetrics"),
    ]
    tests = [{"interval": "1m", **one} for one in cases]
    (tmp_path / "cases.yml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "cases.yml")


@pytest.mark.slow
@needs_prometheus
def test_prometheus_scrapes_a_run_and_alerts_once_it_is_killed(project, server, tmp_path):
    server.faults_of = on_prompts(lambda number: number == 3, "hold")
    exporter, prometheus = (f"127.0.0.1:{free_port()}" for _ in range(2))
    (tmp_path / "alerts.yml").write_text(RULES.read_text().replace("for: 5m", "for: 2s"))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "eagle3", "static_configs": [{"targets": [exporter]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))

    def values(expression):
        time.sleep(0.2)
        found = get_json(f"http://{prometheus}/api/v1/query?query={quote(expression)}")["data"]["result"]
        return [float(one["value"][1]) for one in found]

    status = [sys.executable, "-m", "pipeline.status", "--out", project.out, "--metrics-port", exporter.split(":")[1]]
    flags = {"config.file": tmp_path / "prometheus.yml", "storage.tsdb.path": tmp_path / "db"}
    line = ["prometheus", f"--web.listen-address={prometheus}", *(f"--{key}={value}" for key, value in flags.items())]
    stall = 'ALERTS{alertname="Eagle3Stalled"}'
    with project.prompts(questions(6)).start() as run, ExitStack() as stack:
        stack.callback(run.kill)
        until(lambda: project.status().get("done") == 5)
        stack.enter_context(running(status, f"http://{exporter}/metrics"))
        stack.enter_context(running(line, f"http://{prometheus}/-/ready"))
        until(lambda: values('eagle3_conversations{state="done"}') == [5])
        assert (values('eagle3_job_state{state="running"}'), values(stall)) == ([1], [])
        run.kill()
        until(lambda: values('ALERTS{alertname="Eagle3Stalled",alertstate="firing"}') == [1])
        assert values('eagle3_conversations{state="pending"}') == [1]
