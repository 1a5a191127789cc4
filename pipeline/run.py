"""Generate what is pending. After a crash or a Ctrl-C, the same command goes on where it stopped."""

import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.errors import PipelineError, UsageError

if TYPE_CHECKING:
    from pipeline.config import Config, Dataset
    from pipeline.generate.job import Job


def _concurrency(text: str) -> int | None:
    return None if text.lower() == "auto" else cli.whole(1)(text)


def _parser() -> cli.Parser:
    parser = cli.Parser("run", __doc__, "--dataset B1_glaive --base-url http://127.0.0.1:30000")
    parser.add_datasets()
    parser.add_out()
    parser.add_server()
    add = parser.add_argument_group("prompts").add_argument
    add("--input", metavar="FILE", help="a file, folder or glob in place of a configured dataset, named after its stem")
    add("--column", metavar="NAME", help="the column of --input that holds the prompt (default: recognised)")
    add("--turns", choices=("all", "first", "random"), help="which turns of --input to generate (default: all)")
    add("--limit", type=cli.whole(1), metavar="N", help="prompts per dataset")
    add("--retry-rejected", action="store_true", help="try the rejected prompts again")
    add("--dry-run", action="store_true", help="show the counts and a sample request; needs no server, writes nothing")
    add("--plan-only", action="store_true", help="freeze the plan and stop; needs no server")
    add = parser.add_argument_group("generation").add_argument
    add("--concurrency", type=_concurrency, metavar="N|auto", help="requests in flight per server (default: auto)")
    add("--max-tokens", type=cli.whole(1), metavar="N", help="per reply (default: the config's)")
    add("--shard-rows", type=cli.whole(1), metavar="N", help="default: a twentieth of the dataset, from 16 to 1,000")
    add(
        "--wait", type=cli.seconds, metavar="SECONDS", help="for an unfit server (default: 0, and 1800 once generating)"
    )
    add(
        "--grace", type=cli.seconds, default=30, metavar="SECONDS", help="for replies in flight on a stop (default: 30)"
    )
    add(
        "--accept-changes", action="store_true", help="add to OUT although the model, template or thinking mode differs"
    )
    add = parser.add_argument_group("several writers on one OUT").add_argument
    add("--rank", type=cli.whole(0), metavar="N", help="this writer's number, from 0")
    add("--world-size", type=cli.whole(1), metavar="N", help="the number of writers (with --ray: one per node)")
    add("--ray", action="store_true", help="run the ranks as tasks on a Ray cluster")
    return parser


def _datasets(config: "Config", flags: Namespace) -> list["Dataset"]:
    from pipeline.config import checked_name

    if flags.input is None:
        if flags.column or flags.turns:
            raise UsageError("--column and --turns go with --input. For a configured dataset, set them in the config.")
        datasets = config.select(flags.dataset)
    else:
        if len(flags.dataset or ()) > 1:
            raise UsageError("--input is one dataset. Give --dataset one name for it, or none.")
        given = config.for_input(flags.input)
        name = checked_name(flags.dataset[0]) if flags.dataset else given.name
        changes = {"name": name, "base": given.base, "source": given.source}
        changes |= {key: value for key in ("column", "turns") if (value := getattr(flags, key))}
        datasets = [(config.datasets.get(name, given) if flags.dataset else given).model_copy(update=changes)]
    if not flags.max_tokens:
        return datasets
    limit = {"max_tokens": flags.max_tokens}
    return [d.model_copy(update={"generation": d.generation.model_copy(update=limit)}) for d in datasets]


def _job(flags: Namespace) -> "Job":
    from pipeline.config import load_config
    from pipeline.generate.job import Job
    from pipeline.records import Share
    from pipeline.server.needs import Needs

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
    config = load_config(flags.config)
    datasets = _datasets(config, flags)
    passed = ("out", "limit", "concurrency", "shard_rows", "wait", "grace", "retry_rejected", "accept_changes")
    return Job(
        datasets=tuple(datasets),
        urls=config.urls(flags.base_url),
        needs=Needs.of([dataset.generation for dataset in datasets], flags, config.server.timeout),
        share=Share() if flags.rank is None else Share(flags.rank, flags.world_size),
        **{name: getattr(flags, name) for name in passed},
    )


def _run(flags: Namespace) -> int:
    import asyncio

    from pipeline.counts import count
    from pipeline.generate import on_ray, preview, runner
    from pipeline.generate.job import Work
    from pipeline.reporting import summary
    from pipeline.store.layout import Folder

    job, work, started = _job(flags), Work(), time.monotonic()
    if flags.dry_run:
        for line in preview.preview(job):
            print(line, flush=True)
        return 0
    ended = False
    try:
        if flags.ray and not flags.plan_only:
            asyncio.run(on_ray.run_on_ray(job, work, flags.world_size))
        else:
            asyncio.run(runner.run_job(job, work, flags.plan_only))
        ended = True
    finally:
        if ended or work.rows or work.finished:
            counts = {dataset.name: count(Folder(job.out, dataset.name)) for dataset in job.datasets}
            print(summary.summarise(job, work, counts, time.monotonic() - started), flush=True)
    if barren := [name for name, c in counts.items() if c.rejected and not c.done and not c.pending]:
        raise PipelineError(f"Every prompt of {', '.join(barren)} was rejected. Its rejects.jsonl says why.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
