"""Write one self-contained HTML page about the data."""

import sys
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
    parser.add_argument("--measured", type=cli.path, metavar="FILE", help="also plot this output of `measure --json`")
    return parser


def _report(flags: Namespace) -> int:
    from pipeline.core import files
    from pipeline.reporting.dataset_stats import gather
    from pipeline.reporting.measured import read_measured
    from pipeline.reporting.page import render
    from pipeline.store.layout import chosen_folders
    from pipeline.store.settings import Settings, read_settings

    if flags.to.suffix.lower() not in (".html", ".htm") or flags.to.is_dir():
        raise UsageError(f"--to {flags.to} does not name an HTML file. Give it a name such as report.html.")
    measured = read_measured(flags.measured) if flags.measured else None
    datasets = [gather(folder) for folder in chosen_folders(flags.out, flags.dataset)]
    settings = read_settings(flags.out) or Settings()
    page = render(datasets, settings.models, flags.max_length, measured)
    flags.to.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(flags.to) as file:
        file.write(page.encode(errors="replace"))
    cli.say(f"Wrote {flags.to}. Open it in a browser.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _report, argv)


if __name__ == "__main__":
    sys.exit(main())
