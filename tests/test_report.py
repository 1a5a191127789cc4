import re
import shutil
from html.parser import HTMLParser

import pytest

from lab.browser import chromium
from support import flip, last_text, questions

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


@pytest.fixture
def report(project, server):
    server.model = HOSTILE
    server.faults_of = lambda body: {"loop"} if last_text(body) == f"Bad {HOSTILE}" else ()
    project.prompts([{"prompt": HOSTILE}, {"prompt": f"Bad {HOSTILE}"}, *questions(2)]).run()
    flip(project.shards()[0], -1)
    project.run()
    assert project("report", "--to", project.folder / "r.html", "--max-length", 60).code == 0
    return project.folder / "r.html"


def assert_shows_everything_as_text(html):
    page = Page(html)
    assert not {"script", "img", "link"} & set(page.tags)
    assert {("span", HOSTILE), ("span", f"Bad {HOSTILE}"), ("mark", "I think of a red cat."), ("td", "loop 1")} <= set(
        page.texts
    )
    assert any(tag == "td" and "changed_bytes" in text for tag, text in page.texts)
    assert page.tags.count("svg") == 4


def test_the_page_is_self_contained_and_model_text_stays_text(report):
    assert_shows_everything_as_text(report.read_text())
    assert "http" not in report.read_text().replace("http-equiv", "")


def test_the_cut_that_it_shows_is_the_cut_that_export_makes(report, project):
    cut, dropped = re.search(r"<b>60</b></td><td[^>]*>(\d+)</td><td[^>]*>(\d+)", report.read_text()).groups()
    assert (
        f"tokens: {cut}. Rows dropped, as nothing whole was left to learn: {dropped}."
        in project("export", "--max-length", 60).out
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_shows_the_page_and_runs_nothing(report):
    shown = chromium("--dump-dom", report.as_uri())
    assert_shows_everything_as_text(shown)
    assert "<title>EAGLE-3 training data" in shown
