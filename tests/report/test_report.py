import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import storing
from exporting import by_hand

from lab.browser import chromium
from lab.standin.server import StandIn
from pipeline.core.records import Share
from pipeline.store.layout import Folder
from pipeline.store.speed import write_speed
from support import WEATHER, Project, flip, last_text, questions

HOSTILE = "</span></details><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\"> &amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = ["document"], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append((self.tags[-1], data))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """With markup in the model's name and in prompts, a reject, and a shard in quarantine."""

    def faults_of(body):
        return {"loop"} if last_text(body) == f"Bad {HOSTILE}" else ()

    with StandIn(model=HOSTILE, faults_of=faults_of) as server:
        project = Project(tmp_path_factory.mktemp("report"), server.url)
        project.prompts([{"prompt": HOSTILE}, {"prompt": f"Bad {HOSTILE}"}, {"prompt": "\x1b[2J"}, *questions(1)]).run()
        flip(project.shards()[0], -1)
        project.run()
    return project


@pytest.fixture(scope="module")
def report(stored):
    assert stored("report", "--to", stored.folder / "r.html", "--max-length", 60).code == 0
    return stored.folder / "r.html"


def assert_shows_everything_as_text(html):
    page = Page(html)
    assert not {"script", "img", "link"} & set(page.tags)
    assert {("span", HOSTILE), ("span", f"Bad {HOSTILE}"), ("mark", "I think of a red cat."), ("td", "loop 1")} <= set(
        page.texts
    )
    assert any(tag == "td" and "changed_bytes" in text for tag, text in page.texts)
    assert ("span", r"\x1b[2J") in page.texts
    assert page.tags.count("svg") == 4


def test_the_page_is_self_contained_and_model_text_stays_text(report):
    assert_shows_everything_as_text(report.read_text())
    assert "http" not in report.read_text().replace("http-equiv", "")


def test_the_cut_that_it_shows_is_the_cut_that_export_makes(report, stored):
    cut, dropped = re.search(r"<b>60</b></td><td[^>]*>(\d+)</td><td[^>]*>(\d+)", report.read_text()).groups()
    assert (
        f"tokens: {cut}. Rows dropped because they cannot be cut to that length: {dropped}."
        in stored("export", "--max-length", 60).out
    )


def with_measured(project, folder, data):
    (folder / "measured.json").write_bytes(data)
    return project("report", "--to", folder / "r.html", "--measured", folder / "measured.json")


@pytest.mark.parametrize(
    "encoding", ["utf-8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("utf-8-sig", "utf-16"))]
)
def test_a_measured_drafter_is_plotted_to_scale_with_its_intervals(stored, tmp_path, encoding):
    measured = {
        "accept_length": 2.0,
        "interval": [1.9, 2.1],
        "datasets": {"d": {"accept_length": 2.5, "interval": [2.0, 3.0]}, HOSTILE: {"accept_length": 1.5}},
        "speed_up": 1.62,
        "weakest": [HOSTILE],
        "a_later_key": 1,
    }
    assert with_measured(stored, tmp_path, json.dumps(measured).encode(encoding)).code == 0
    html = (tmp_path / "r.html").read_text()
    page = Page(html)
    assert {("td", HOSTILE), ("td", "1.90 to 2.10"), ("td", "2.50"), ("b", "1.62×")} <= set(page.texts)
    assert "script" not in page.tags
    assert re.findall(r'<rect y="1" width="([\d.]+)"', html) == ["200.0", "250.0", "150.0"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "not JSON"),
        (b"Acceptance length: 2.31", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b" " * (33 << 20), "larger than 32 MB"),
        (b'{"datasets": {"d": {"done": 3}}}', "accept_length: Field required"),
        (b'{"accept_length": NaN}', "accept_length"),
    ],
    ids=["empty", "text", "deep", "large", "status", "nan"],
)
def test_a_file_that_measure_did_not_write_is_refused(stored, tmp_path, data, said):
    result = with_measured(stored, tmp_path, data)
    assert (result.code, said in result.err, "--json" in result.err) == (2, True, True)
    assert not (tmp_path / "r.html").exists()


def result_of(folder, name, accepted, loss_tokens=None, began_from="abc", digest="same"):
    """Of two prompts with 100 passes each, of which one has 50 drafts more accepted."""
    sizes = {"rows": 1, "longest_row": 9, "longest_stored_row": 9, "reasoning": ["required"]}
    export = loss_tokens and {**sizes, "loss_tokens": loss_tokens, "tokens": 2 * loss_tokens}
    result = {
        **{"model": "m", "accept_length": 1.25 + accepted / 100, "prompts": {"count": 2, "digest": digest}},
        "by_prompt": {"d": {"a": [100, accepted], "b": [100, accepted + 50]}},
        "drafter": {"hidden_state_bytes": 57344, "training": {"from_drafter": began_from, "export": export}},
    }
    (folder / name).write_text(json.dumps(result))
    return folder / name


def test_several_results_give_the_curve_the_last_gain_and_the_next_cost(tmp_path):
    project = by_hand(tmp_path, "m")
    write_speed(project.out, Share(), 1000)
    files = [
        result_of(tmp_path, "<b>public.json", 100),
        *(result_of(tmp_path, f"{size}.json", gain, size * 10**6) for size, gain in ((36, 134), (9, 120), (18, 130))),
        result_of(tmp_path, "scratch.json", 90, 72 * 10**6, began_from=None),
    ]
    said = project("report", "--to", tmp_path / "r.html", "--measured", *files).out
    html = (tmp_path / "r.html").read_text()
    for text in (said, html):
        assert "The last doubling, from 18,000,000 to 36,000,000 loss tokens, gained +0.040 (+1.6%" in text
        assert "71,999,976 more than OUT holds: 20 hours" in text
        assert "8.26TB of hidden states" in text
    points = [tuple(map(float, found)) for found in re.findall(r'<circle cx="([\d.]+)" cy="([\d.]+)"', html)]
    baseline = float(re.search(r'class="baseline".* y1="([\d.]+)"', html)[1])
    assert [x for x, _ in points] == [80, 240, 400, 560]
    assert points[2][1] < points[1][1] < points[0][1] < baseline < points[3][1]
    assert "<b>public" not in html


def test_unlike_results_give_no_curve_and_those_of_no_known_size_only_the_table(tmp_path):
    project, first = by_hand(tmp_path, "m"), result_of(tmp_path, "a.json", 100)
    flags = ("--to", tmp_path / "r.html", "--measured", first)
    refused = project("report", *flags, result_of(tmp_path, "b.json", 110, 1000, digest="other"))
    assert (refused.code, "the prompts differ" in refused.err) == (2, True)
    assert "No result says how many loss tokens" in project("report", *flags, result_of(tmp_path, "c.json", 110)).out
    assert "+0.100" in (tmp_path / "r.html").read_text()


def test_calls_to_undeclared_tools_are_counted(tmp_path):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("get_weather", "a", "b")]
    tools = json.dumps([{"type": "function", "function": WEATHER}])
    row = storing.row(0)
    completion = replace(row.completion, tool_calls=json.dumps(calls), tools=tools, finish_reason="tool_calls")
    project = Project(tmp_path)
    storing.store(Folder(project.out, "d"), [replace(row, completion=completion), storing.row(1)])
    assert project("report", "--to", tmp_path / "r.html").code == 0
    assert "d: 2 tool calls are to tools that their prompt does not declare" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_shows_the_page_and_runs_nothing(report):
    shown = chromium("--dump-dom", report.as_uri())
    assert_shows_everything_as_text(shown)
    assert "<title>EAGLE-3 training data" in shown
