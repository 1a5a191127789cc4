"""The HTML report: one page with no script and no link. Jinja escapes all text in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from pipeline.core.text import counted, printable
from pipeline.measure.results import Results
from pipeline.report import charts
from pipeline.report.curve import HEIGHT, WIDTH, Curve
from pipeline.report.dataset_stats import UNKNOWN, DatasetStats
from pipeline.show import display
from pipeline.store.schema import conversation_of

USUAL_LENGTHS = (2048, 4096, 8192, 16384, 32768, 65536, 131072)
SHOWN_CHARACTERS = 2000  # a longer text is shown without its middle


@dataclass(frozen=True)
class LengthCut:
    """What `export --max-length` would do to the rows at one length."""

    length: int
    rows_cut: int
    rows_dropped: int
    share_lost: float  # the share of the loss tokens that would be lost


@dataclass(frozen=True)
class DatasetCost:
    """What one dataset costs to train on, and what each length would cut from it."""

    name: str
    tokens_per_loss_token: float
    rows: int
    cuts: list[LengthCut]


def render(
    datasets: Sequence[DatasetStats],
    models: Sequence[str],
    max_length: int | None,
    measured: Mapping[str, Results],
    curve: Curve | None,
    verdict: Sequence[str],
) -> str:
    """Return the page as HTML. `measured` is keyed by file name, and `verdict` comes from `Curve.verdict`."""
    rows = np.concatenate([dataset.rows for dataset in datasets])
    exportable = rows[~rows["barred"]]
    generated = rows[~rows["ingested"]]  # an ingested row's time says nothing about the server
    lengths = sorted({*USUAL_LENGTHS, max_length} if max_length else USUAL_LENGTHS)
    template = _environment().get_template("report.html.jinja")
    return template.render(
        models=models,
        datasets=datasets,
        histograms=_histograms(rows) if len(rows) else [],
        cuts=[_cut(exportable, length) for length in lengths] if len(exportable) else [],
        costs=[_cost(one, lengths) for one in datasets if not one.rows["barred"].all()],
        max_length=max_length,
        throughput=charts.throughput(generated["created_ms"], generated["output"]) if len(generated) else None,
        measured=measured,
        curve=curve,
        verdict=verdict,
    )


def is_report(path: Path) -> bool:
    """Return whether `report` wrote this file, in this release or an earlier one, and may therefore replace it."""
    with path.open("rb") as file:
        return b"<title>EAGLE-3 training data: " in file.read(1000)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, number="{:,}".format, percent=_percent, shortened=_shortened)
    environment.globals.update(transcript=display, conversation_of=conversation_of, WIDTH=WIDTH, HEIGHT=HEIGHT)
    return environment


def _histograms(rows: NDArray[Any]) -> list[charts.Chart]:
    split = rows[rows["reasoning"] != UNKNOWN]
    return [
        charts.histogram("Prompt", rows["prompt"]),
        charts.histogram("Reasoning", split["reasoning"]),
        charts.histogram("Answer", split["output"] - split["reasoning"]),
    ]


def _cost(dataset: DatasetStats, lengths: Sequence[int]) -> DatasetCost:
    rows = dataset.rows[~dataset.rows["barred"]]
    cuts = [_cut(rows, length) for length in lengths]
    return DatasetCost(dataset.name, dataset.exported_tokens / rows["output"].sum(), len(rows), cuts)


def _cut(rows: NDArray[Any], length: int) -> LengthCut:
    kept = np.clip(length - rows["prompt"], 0, rows["output"])  # the loss tokens that each row keeps
    return LengthCut(
        length=length,
        rows_cut=int(((kept > 0) & (kept < rows["output"])).sum()),
        rows_dropped=int((kept == 0).sum()),
        share_lost=1 - kept.sum() / rows["output"].sum(),
    )


def _without_controls(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _percent(share: float | None, decimals: int = 0) -> str:
    return "-" if share is None else f"{share:.{decimals}%}"


def _shortened(text: str) -> str:
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
