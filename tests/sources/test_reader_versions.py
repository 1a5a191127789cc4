"""A plan records which readers drew it, so that a corrected reader draws it again."""

from pipeline.core.config import Config
from pipeline.sources import versions
from pipeline.sources.census import Census
from pipeline.sources.loading import load_prompts


def test_only_a_correction_to_a_reader_that_was_used_outdates_a_plan(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("instruction\nName a colour.\n")
    census = Census()
    list(load_prompts(Config().for_input(str(tmp_path / "a.csv")), census))
    assert census.readers.keys() == {"table", "alpaca"}
    monkeypatch.setitem(versions.CORRECTIONS, "glaive", ("calls are kept",))
    assert versions.corrections_since(census.readers) == []
    monkeypatch.setitem(versions.CORRECTIONS, "table", (*versions.CORRECTIONS["table"], "quotes are kept"))
    assert versions.corrections_since(census.readers) == ["quotes are kept"]


def test_a_plan_that_records_no_readers_counts_as_corrected():
    census = Census.from_json({"rows": 3, "overlooked": ["hint"], "a field of another release": 1})
    assert census.rows == 3
    assert len(versions.corrections_since(census.readers)) == 1
