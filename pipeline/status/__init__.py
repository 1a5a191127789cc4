"""Show how far each dataset is, and what the whole job will need. This is safe while a run is going."""

import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import UsageError

if TYPE_CHECKING:
    from pipeline.core.config import Dataset


def _parser() -> cli.Parser:
    parser = cli.Parser("status", __doc__, "--out data/out")
    parser.add_out()
    parser.add_datasets()
    add = parser.add_argument
    add("--config", type=cli.path, metavar="FILE", help="count and forecast all that this config asks for")
    add("--json", action="store_true", help="print JSON, for scripts")
    add("--check", action="store_true", help="print one line; exit 0 if the job is finished or making progress, else 1")
    add("--metrics-port", type=cli.whole(1, 65535), metavar="PORT", help="serve /metrics on loopback until stopped")
    return parser


def _status(flags: Namespace) -> int:
    from pipeline.status.printing import describe
    from pipeline.status.state import read_status, trouble_in
    from pipeline.store.heartbeat import read_beats

    if flags.metrics_port:
        return _serve_metrics(flags)
    is_one_line = flags.check and not flags.json
    # A run in trouble decides the answer, so there is no need to count the rows.
    if is_one_line and not flags.dataset and (trouble := trouble_in(read_beats(flags.out))):
        cli.say(f"{trouble.state}: {trouble.message}")
        return 1
    status = read_status(flags.out, flags.dataset, _configured(flags), _datasets_nearby(flags))
    if flags.json:
        cli.print_json(status.as_json())
    else:
        cli.say(f"{status.verdict.state}: {status.verdict.message}" if flags.check else describe(status))
    return 1 if flags.check and not status.verdict.is_healthy else 0


def _serve_metrics(flags: Namespace) -> int:
    from pipeline.status.metrics import Collector, serving
    from pipeline.store.opening import chosen_folders

    if flags.json or flags.check:
        raise UsageError("--metrics-port serves until it is stopped. Leave out --json and --check.")
    chosen_folders(flags.out, flags.dataset)  # a wrong --out is refused now, and not at the first scrape
    with serving(Collector(flags.out, flags.dataset, _configured(flags)), flags.metrics_port) as url:
        cli.say(f"Serving the metrics of {flags.out} at {url}")
        while True:
            time.sleep(3600)


def _configured(flags: Namespace) -> dict[str, "Dataset"] | None:
    """Return the chosen datasets of --config by name, or None without that flag."""
    from pipeline.core.config import load_config

    if not flags.config:
        return None
    datasets = load_config(flags.config).datasets
    return {name: dataset for name, dataset in datasets.items() if not flags.dataset or name in flags.dataset}


def _datasets_nearby(flags: Namespace) -> list[str]:
    """Return the dataset names in ./datasets.yaml, if no config is named and that file lists every dataset of OUT."""
    from pipeline.core.config import load_config
    from pipeline.store.layout import all_folders

    if Path("datasets.yaml").is_file() and not flags.config and not flags.dataset:
        with suppress(UsageError):  # the user did not name this file, so a mistake in it must not stop `status`
            names = list(load_config(None).datasets)
            if all(folder.name in names for folder in all_folders(flags.out)):
                return names
    return []


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _status, argv)
