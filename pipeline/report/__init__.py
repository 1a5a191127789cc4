"""Write one self-contained HTML page about the data."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pipeline import cli
from pipeline.core.errors import UsageError


def _parser() -> cli.Parser:
    parser = cli.Parser("report", __doc__, "--to report.html --max-length 8192")
    parser.add_out()
    parser.add_datasets()
    parser.add_argument("--to", type=cli.path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    parser.add_argument("--max-length", type=cli.whole(2), metavar="N", help="also show what this length would cut")
    measured = "also plot this output of `measure --json`; several give the learning curve, against the first"
    parser.add_argument("--measured", type=cli.path, nargs="+", action="extend", metavar="FILE", help=measured)
    return parser


def _report(flags: Namespace) -> int:
    from pipeline.core import files
    from pipeline.measure.results import read_results
    from pipeline.report.curve import Curve
    from pipeline.report.dataset_stats import gather
    from pipeline.report.page import is_report, render
    from pipeline.store.opening import chosen_folders
    from pipeline.store.settings import Settings, read_settings
    from pipeline.store.speed import read_speed

    if flags.to.suffix.lower() not in (".html", ".htm") or flags.to.is_dir():
        raise UsageError(f"--to {flags.to} does not name an HTML file. Give it a name such as report.html.")
    if flags.to.exists() and flags.to.stat().st_size and not is_report(flags.to):
        raise UsageError(f"{flags.to} exists, and is not a report of this pipeline. Move it, or pass another --to.")
    measured = {str(path): read_results(path, "--measured") for path in flags.measured or ()}
    curve = Curve(measured) if len(measured) > 1 else None
    datasets = [gather(folder) for folder in chosen_folders(flags.out, flags.dataset)]
    settings = read_settings(flags.out) or Settings()
    stored, speed = sum(dataset.counts.completion_tokens for dataset in datasets), read_speed(flags.out)
    verdict = curve.verdict(stored, speed.tokens_per_second if speed else None) if curve else []
    page = render(datasets, settings.models, flags.max_length, measured, curve, verdict)
    flags.to.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(flags.to) as file:
        file.write(page.encode(errors="replace"))
    cli.say("\n".join([f"Wrote {flags.to}. Open it in a browser.", *verdict]))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _report, argv)
