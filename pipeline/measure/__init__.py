"""Measure a served drafter: its acceptance length on held-out prompts, its speed-up, and its gain over another."""

from argparse import Namespace
from collections.abc import Sequence

from pipeline import cli
from pipeline.core.errors import UsageError

CONCURRENCY = 8


def _parser() -> cli.Parser:
    example = "--base-url http://127.0.0.1:30000 --prompts data/train/holdout.jsonl"
    parser = cli.Parser("measure", __doc__, example)
    add = parser.add_argument_group("server (the API key comes from OPENAI_API_KEY)").add_argument
    add("--base-url", metavar="URL", help="SGLang with a drafter (default: the first server in the config)")
    add("--baseline", metavar="URL", help="the same model with no drafter, for the speed-up")
    add("--drafter", type=cli.path, metavar="DIR", help="a local copy of the served drafter's folder")
    add("--model", metavar="NAME", help="the model's name (default: the one that the server lists)")
    add("--concurrency", type=cli.whole(1), default=CONCURRENCY, metavar="N", help="requests in flight (default: 8)")
    add = parser.add_argument_group("prompts").add_argument
    sources = "an export's holdout.jsonl, or anything that `run --input` takes"
    add("--prompts", nargs="+", action="extend", required=True, metavar="FILE", help=sources)
    add("--limit", type=cli.whole(1), metavar="N", help="the first N prompts of each dataset")
    add("--column", metavar="NAME", help="the column that holds the prompt, as in `run`")
    add("--turns", choices=("all", "first", "last", "random"), help="which user turns to ask, as in `run`")
    parser.add_ignore_column()
    add = parser.add_argument_group("sampling (default: as in holdout.jsonl, else as in the config)").add_argument
    add("--config", type=cli.path, metavar="FILE", help="default: ./datasets.yaml, else the packaged one")
    add("--max-tokens", type=cli.whole(2), metavar="N")
    add("--temperature", type=float, metavar="T")
    add("--reasoning", choices=("required", "none"))
    add = parser.add_argument_group("results").add_argument
    add("--against", type=cli.path, metavar="FILE", help="compare with an earlier --json, of any drafter or of none")
    add("--no-split", action="store_true", help="do not measure reasoning and answer separately")
    add("--write-replies", type=cli.path, metavar="FILE", help="write each reply's counters and token ids to FILE")
    add("--json", action="store_true", help="print the result as JSON, which --against and `report` read")
    return parser


def _given(flags: Namespace, *names: str) -> dict[str, object]:
    return {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}


def _measure(flags: Namespace) -> int:
    import orjson

    from pipeline.core import files
    from pipeline.core.config import load_config, server_url
    from pipeline.core.event_loop import run_coroutine
    from pipeline.measure.analysis import reply_records, summarise
    from pipeline.measure.comparison import add_comparison
    from pipeline.measure.measurement import MeasureOptions, measure
    from pipeline.measure.printout import describe
    from pipeline.measure.prompts import load_questions
    from pipeline.measure.results import read_results

    if not 0 <= (flags.temperature or 0) < float("inf"):
        raise UsageError(f"--temperature {flags.temperature} is not a number of 0 or more.")
    if (replies := flags.write_replies) and (replies.exists() or not replies.parent.is_dir()):
        raise UsageError(f"--write-replies {replies} must be a new file in a folder that exists. Name another file.")
    overrides = _given(flags, "max_tokens", "temperature", "reasoning")
    config = load_config(flags.config, overrides)
    url = server_url(flags.base_url or config.server.base_url[0])
    baseline = flags.baseline and server_url(flags.baseline)
    reading = {**_given(flags, "column", "turns"), "ignore_columns": tuple(flags.ignore_column)}
    questions = load_questions(flags.prompts, config, overrides, reading, flags.limit)
    against = flags.against and read_results(flags.against, "--against")
    # The speed of a server with no drafter is of use only if it is saved, to be compared with later.
    only_saves = flags.json and not (baseline or against or flags.drafter)
    split = not flags.no_split
    options = MeasureOptions(url, baseline, flags.model, flags.concurrency, split, flags.drafter, against, only_saves)

    measurement = run_coroutine(measure(questions, options))
    results = summarise(measurement)
    if against:
        add_comparison(results, against)
    if flags.json:
        cli.print_json(results.model_dump(mode="json"))
    # A measurement takes long, so the summary is shown even when the result is saved as JSON.
    (cli.warn if flags.json else cli.say)(describe(results))
    if replies:
        with files.replacing(replies) as file:
            file.writelines(orjson.dumps(record) + b"\n" for record in reply_records(measurement.turns))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _measure, argv)
