"""Generate what is pending. After a crash or a Ctrl-C, the same command goes on where it stopped."""

import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import PipelineError, UsageError

if TYPE_CHECKING:
    from pipeline.core.config import Config, Dataset
    from pipeline.run.job import Job, Runtime


def _concurrency(text: str) -> int | None:
    return None if text.lower() == "auto" else cli.whole(1)(text)


def _parser() -> cli.Parser:
    parser = cli.Parser("run", __doc__, "--dataset B1_glaive --base-url http://127.0.0.1:30000")
    parser.add_datasets()
    parser.add_out()
    parser.add_server()
    parser.add_sampling()
    parser.add_ignore_column()
    parser.add_exclude()
    parser.add_argument("--forget-excludes", action="store_true", help="drop the exclusions that OUT remembers")
    parser.add_keep_secrets()
    add = parser.add_argument_group("prompts").add_argument
    add("--input", metavar="FILE", help="a file, folder or glob in place of a configured dataset, named after its stem")
    add("--column", metavar="NAME", help="the column of --input that holds the prompt; write a.b for a nested column")
    add("--template", metavar="TEXT", help='the prompt from several columns of --input: "{passage}\\n\\n{question}"')
    add("--turns", choices=("all", "first", "last", "random"), help="which turns of --input to generate (default: all)")
    add("--samples", type=cli.whole(1), metavar="N", help="conversations for each prompt (default: 1)")
    add("--limit", type=cli.whole(1), metavar="N", help="prompts per dataset")
    add("--retry-rejected", action="store_true", help="try the rejected prompts and the failed later turns again")
    add("--redo", choices=("truncated",), help="continue the replies that ran out of tokens, under a higher limit")
    add("--dry-run", action="store_true", help="show the counts and a sample request; needs no server, writes nothing")
    add("--plan-only", action="store_true", help="freeze the plan and stop; needs no server")
    add = parser.add_argument_group("running").add_argument
    add("--concurrency", type=_concurrency, metavar="N|auto", help="requests in flight per server (default: auto)")
    add("--shard-rows", type=cli.whole(1), metavar="N", help="rows in a shard (default: 5%% of all, from 16 to 1,000)")
    wait = "how long to wait for a server that fails the probe (default: 0, and 1800 once the run is generating)"
    add("--wait", type=cli.seconds, metavar="SECONDS", help=wait)
    add("--accept-changes", action="store_true", help="add to OUT although the model or the thinking mode differs")
    add("--on-event", metavar="COMMAND", help="run when the job pauses, stalls or ends, with JSON on its stdin")
    add = parser.add_argument_group("stopping").add_argument
    add("--max-hours", type=cli.positive, metavar="H", help="end cleanly within this time")
    add("--token-budget", type=cli.whole(1), metavar="N", help="end cleanly after this many output tokens")
    grace = "how long the replies in flight may go on after a signal (default: 30)"
    add("--grace", type=cli.seconds, default=30, metavar="SECONDS", help=grace)
    add(
        "--max-reject-rate",
        type=cli.number(0, 1),
        default=0.25,
        metavar="SHARE",
        help="stop when more of a dataset's recent prompts fail (default: 0.25; 1 turns it off)",
    )
    add = parser.add_argument_group("several writers on one OUT").add_argument
    add("--rank", type=cli.whole(0), metavar="N", help="this writer's number, from 0")
    add("--world-size", type=cli.whole(1), metavar="N", help="the number of writers (with --ray: one per node)")
    add("--ray", action="store_true", help="run the ranks as tasks on a Ray cluster")
    return parser


def _datasets(config: "Config", flags: Namespace) -> list["Dataset"]:
    if flags.input is not None:
        datasets = [_input_dataset(config, flags)]
    elif flags.column or flags.template or flags.turns:
        raise UsageError(
            "--column, --template and --turns go with --input. For a configured dataset, set them in the config."
        )
    else:
        datasets = config.select(flags.dataset)
    return [
        dataset.model_copy(
            update={
                "exclude": (*config.every_exclude, *flags.exclude),
                "keep_secrets": flags.keep_secrets or dataset.keep_secrets,
                "samples": flags.samples or dataset.samples,
                "ignore_columns": (*dataset.ignore_columns, *flags.ignore_column),
            }
        )
        for dataset in datasets
    ]


def _input_dataset(config: "Config", flags: Namespace) -> "Dataset":
    from pipeline.core.config import checked_name

    if len(flags.dataset or ()) > 1:
        raise UsageError("--input is one dataset. Give --dataset one name for it, or none.")
    given = config.for_input(flags.input)
    name = checked_name(flags.dataset[0]) if flags.dataset else given.name
    dataset = config.datasets.get(name, given) if flags.dataset else given
    changes = {"name": name, "base": given.base, "source": given.source, "turns": flags.turns or dataset.turns}
    changes["licence"] = dataset.licence_of(Path(given.source))
    if flags.column or flags.template:
        changes.update(column=flags.column, template=flags.template)
    return dataset.model_copy(update={**changes, "data_files": ()})


def _job(flags: Namespace, started: float) -> "Job":
    from pipeline.client.probe.requirements import Requirements
    from pipeline.core.config import load_config
    from pipeline.core.records import Share
    from pipeline.run.job import Job

    if flags.ray and flags.rank is not None:
        raise UsageError("With --ray, Ray runs every rank. Leave --rank out.")
    if not flags.ray and (flags.rank is None) != (flags.world_size is None):
        raise UsageError("--rank and --world-size go together, for example: --rank 0 --world-size 4.")
    if flags.rank is not None and flags.rank >= flags.world_size:
        raise UsageError(
            f"Ranks count from 0, so with --world-size {flags.world_size} the last is {flags.world_size - 1}."
        )
    if flags.out.exists() and not flags.out.is_dir():
        raise UsageError(f"--out {flags.out} is a file. Name a folder.")
    config = load_config(flags.config, cli.sampling_flags(flags))
    datasets = _datasets(config, flags)
    passed = (
        *("out", "limit", "concurrency", "shard_rows", "wait", "grace", "retry_rejected", "accept_changes"),
        *("max_reject_rate", "on_event", "token_budget"),
    )
    return Job(
        datasets=tuple(datasets),
        urls=config.urls(flags.base_url),
        requirements=Requirements.of([each for d in datasets for each in d.generations], flags, config.server),
        redo_truncated=flags.redo == "truncated",
        deadline=flags.max_hours and started + 3600 * flags.max_hours,
        share=Share() if flags.rank is None else Share(flags.rank, flags.world_size),
        **{name: getattr(flags, name) for name in passed},
    )


def _run(flags: Namespace, runtime: "Runtime | None") -> int:
    started = time.time()
    from pipeline.planning import exclusion
    from pipeline.planning.counts import count
    from pipeline.run import on_ray, preview, runner, summary
    from pipeline.run.job import RunStats, Runtime
    from pipeline.store.layout import Folder
    from pipeline.store.opening import claim_out, refuse_half_erased

    job, stats, runtime = _job(flags, started), RunStats(), runtime or Runtime()
    change = exclusion.read_change(job.out, job.datasets[0].exclude, flags.forget_excludes)
    if flags.dry_run:
        for line in preview.preview(job.out, job.datasets, change, job.limit, job.share, flags.model):
            cli.say(line)
        return 0
    claim_out(job.out, [dataset.name for dataset in job.datasets])
    refuse_half_erased(job.out)
    exclusion.remember(job.out, change)
    ended = False
    try:
        if flags.ray and not flags.plan_only:
            runtime.run(on_ray.run_on_ray(job, stats, flags.world_size, cli.start_logging))
        else:
            runtime.run(runner.run_job(job, stats, flags.plan_only, runtime.connect))
        ended = True
    finally:
        if ended or stats.received or stats.finished:
            counts = {dataset.name: count(Folder(job.out, dataset.name)) for dataset in job.datasets}
            cli.say(summary.summarise(job, stats, counts, time.time() - started))
    if barren := [name for name, c in counts.items() if c.rejected and not c.done and not c.pending]:
        raise PipelineError(f"Every prompt of {', '.join(barren)} was rejected. Its rejects.jsonl says why.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return _main(argv, None)


def _main(argv: Sequence[str] | None, runtime: "Runtime | None") -> int:
    """Run the command with the given runtime. The simulator calls this to supply its own clock and connections."""
    return cli.execute(_parser(), lambda flags: _run(flags, runtime), argv)
