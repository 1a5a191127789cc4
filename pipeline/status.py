"""Show how far each dataset is, and what the whole job will need. It is safe while a run is going."""

import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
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
    add("--config", type=cli.path, metavar="FILE", help="forecast this config's datasets, `count` and `samples`")
    add("--json", action="store_true", help="for scripts")
    add("--check", action="store_true", help="print one line; exit 0 if the job is finished or making progress, else 1")
    return parser


def _status(flags: Namespace) -> int:
    from pipeline.progress import outlook
    from pipeline.progress.counts import count
    from pipeline.progress.forecast import forecast
    from pipeline.progress.verdict import describe, judge, trouble_in
    from pipeline.store.heartbeat import read_beats
    from pipeline.store.inventory import take_inventory
    from pipeline.store.layout import chosen_folders

    beats = read_beats(flags.out)
    is_one_line = flags.check and not flags.json
    # Counting waits for OUT's lock, which a frozen run may hold.
    if is_one_line and not flags.dataset and (trouble := trouble_in(beats)):
        cli.say(f"{trouble.state}: {trouble.message}")
        return 1
    folders = chosen_folders(flags.out, flags.dataset)
    inventories = {folder.name: take_inventory(folder) for folder in folders}
    counts = {folder.name: count(folder, inventories[folder.name]) for folder in folders}
    verdict = judge(read_beats(flags.out), counts, is_all_of_out=not flags.dataset)
    if is_one_line:
        cli.say(f"{verdict.state}: {verdict.message}")
    else:
        ahead = forecast(flags.out, inventories, counts, _configured(flags, counts))
        if flags.json:
            datasets = {name: asdict(c) for name, c in counts.items()}
            cli.print_json({**asdict(verdict), "datasets": datasets, "forecast": asdict(ahead)})
        else:
            parts = (describe(counts), outlook.describe(ahead, counts), verdict.message)
            cli.say("\n\n".join(filter(None, parts)))
    return 1 if flags.check and not verdict.is_healthy else 0


def _configured(flags: Namespace, shown: Collection[str]) -> dict[str, "Dataset"]:
    """The datasets of --config. Without that flag, those of ./datasets.yaml that have never been run."""
    from pipeline.core.config import load_config

    if flags.config:
        datasets = load_config(flags.config).datasets
        return {name: dataset for name, dataset in datasets.items() if name in shown or not flags.dataset}
    if Path("datasets.yaml").is_file() and not flags.dataset:
        with suppress(UsageError):  # it was not asked for, and may be another job's
            datasets = load_config(None).datasets
            if set(shown) <= set(datasets):
                return {name: dataset for name, dataset in datasets.items() if name not in shown}
    return {}


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _status, argv)


if __name__ == "__main__":
    sys.exit(main())
