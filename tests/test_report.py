import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from lab.browser import chromium
from lab.standin.server import StandIn
from support import Project, flip, last_text, questions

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
        f"tokens: {cut}. Rows dropped, as nothing whole was left to learn: {dropped}."
        in stored("export", "--max-length", 60).out
    )


def with_measured(project, folder, data):
    (folder / "measured.json").write_bytes(data)
    return project("report", "--to", folder / "r.html", "--measured", folder / "measured.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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
        (b" " * (2 << 20), "larger than 1 MB"),
        (b'{"datasets": {"d": {"done": 3}}}', "accept_length: Field required"),
        (b'{"accept_length": NaN}', "accept_length"),
    ],
    ids=["empty", "text", "deep", "large", "status", "nan"],
)
def test_a_file_that_measure_did_not_write_is_refused(stored, tmp_path, data, said):
    result = with_measured(stored, tmp_path, data)
    assert (result.code, said in result.err, "--json" in result.err) == (2, True, True)
    assert not (tmp_path / "r.html").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_shows_the_page_and_runs_nothing(report):
    shown = chromium("--dump-dom", report.as_uri())
    assert_shows_everything_as_text(shown)
    assert "<title>EAGLE-3 training data" in shown
