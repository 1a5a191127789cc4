"""Add rows to OUT that cost no generation: the requests in SGLang's log, or another tool's good rows.

A log has the server's own token ids, and needs only --model. Another tool's rows have only text, so their token ids are
built with the model's --tokenizer.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.text import DEFAULT_OUT, one_line

if TYPE_CHECKING:
    from pipeline.core.config import Dataset
    from pipeline.ingest.intake import Taken
    from pipeline.validate.audit import Auditor

TRAFFIC = "traffic"  # the default dataset of a log


def _parser() -> cli.Parser:
    example = "/var/log/sglang --model moonshotai/Kimi-K2.6"
    parser = cli.Parser("ingest", __doc__, example)
    add = parser.add_argument
    add("files", nargs="+", type=cli.path, metavar="FILE", help="files or folders of the log, or files of rows")
    parser.add_out()
    add("--dataset", metavar="NAME", help="the dataset to add to (default: traffic, or the stem of a file of rows)")
    add("--config", type=cli.path, metavar="FILE", help="default: ./datasets.yaml, else the packaged one")
    add = parser.add_argument_group("the model that wrote the rows").add_argument
    add("--tokenizer", metavar="NAME", help="the model's Hub id or folder; a log does not need it")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code, as Kimi's must")
    add(
        "--model",
        type=cli.words,
        metavar="NAME",
        help="the model's name on the server (default: the name of --tokenizer)",
    )
    add(
        "--accept-changes",
        action="store_true",
        help="add to OUT although the model, its weights or its template differ",
    )
    add = parser.add_argument_group("the prompt of another tool's row").add_argument
    add("--column", metavar="NAME", help="the column that holds the prompt (default: found by its name)")
    add("--template", metavar="TEXT", help='the user message from columns: "{passage}\\n\\n{question}"')
    parser.add_ignore_column()
    parser.add_keep_secrets()
    parser.add_audit()
    return parser


def _dataset(flags: Namespace, default_name: str | None = None) -> "Dataset":
    """Return the dataset to add to.

    If the config has a dataset of that name, its generation settings apply. How the rows are read is decided by the
    file and the flags, and not by that dataset's source.
    """
    from pipeline.core.config import checked_name, load_config

    config = load_config(flags.config, {"reasoning": flags.reasoning} if flags.reasoning else {})
    given = config.for_input(str(flags.files[0]))
    name = checked_name(flags.dataset or default_name or given.name)
    configured = config.datasets.get(name, given) if flags.dataset or default_name else given
    changes = {"name": name, "generation": configured.generation, "variants": (), "exclude": config.every_exclude}
    changes["licence"] = configured.licence_of(flags.files[0]) if len(flags.files) == 1 else given.licence
    changes["keep_secrets"] = flags.keep_secrets or configured.keep_secrets
    changes["ignore_columns"] = (*configured.ignore_columns, *flags.ignore_column)
    return given.model_copy(update=changes | {key: getattr(flags, key) for key in ("column", "template", "turns")})


def _ingest(flags: Namespace) -> int:
    from pipeline.ingest.log_files import is_log

    logs = [path for path in flags.files if is_log(path)]
    if logs and (others := [path for path in flags.files if path not in logs]):
        raise UsageError(f"{logs[0]} is a request log, and {others[0]} is not. Check that path, or ingest each alone.")
    if not logs and not flags.tokenizer:
        missing = [path for path in flags.files if not path.exists()]
        raise UsageError(
            f"{missing[0]} does not exist. Check the path."
            if missing
            else f"{flags.files[0]} is not SGLang's request log, so it has no token ids. To build them from the rows' "
            "text, name the model's Hub id or folder with --tokenizer."
        )
    return _ingest_logs(flags) if logs else _ingest_rows(flags)


def _ingest_logs(flags: Namespace) -> int:
    from pipeline.core.event_loop import run_coroutine
    from pipeline.core.text import counted
    from pipeline.ingest.log_files import find_logs
    from pipeline.ingest.traffic import TrafficIntake
    from pipeline.ingest.traffic_summary import describe

    for name in ("column", "template", "ignore_column", "write_bad", "lines", "reasoning", "turns"):
        if getattr(flags, name):
            raise UsageError(f"--{name.replace('_', '-')} is for another tool's rows, and not for a log. Leave it out.")
    logs = find_logs(flags.files)
    if not flags.model:
        raise UsageError("SGLang's log does not name its model. Pass --model, such as --model moonshotai/Kimi-K2.6.")
    dataset = _dataset(flags, TRAFFIC)
    result = run_coroutine(TrafficIntake(flags.out, dataset, flags.model, flags.accept_changes).run(logs))
    cli.say("\n".join(describe(result, flags.out / dataset.name)))
    if result.other_versions:
        raise UsageError(
            f"{result.other_versions.total():,} requests were left out, because they have another weight version than "
            f"the rows in {flags.out} ({one_line(counted(result.other_versions)):.200}). A drafter learns one model, "
            "so ingest the files with the new version into another --out. To mix the versions, pass --accept-changes."
        )
    if result.broke_rules and not (result.rows or result.already_there):
        raise PipelineError("No request is good, so nothing was ingested.")
    return 0


def _ingest_rows(flags: Namespace) -> int:
    from pipeline.client.rendering import SGLANG_0_5_23, NoExactIds, Renderer
    from pipeline.core.event_loop import run_coroutine
    from pipeline.ingest.intake import Destination, Intake
    from pipeline.validate.audit import Auditor
    from pipeline.validate.foreign_rows import check_columns

    dataset = _dataset(flags)
    auditor = Auditor(flags.files, dataset, flags.write_bad)
    check_columns(flags.files, dataset)
    try:
        renderer = Renderer(flags.tokenizer, flags.trust_remote_code)
    except NoExactIds as error:
        raise UsageError(str(error)) from None
    renderer.tool_style = SGLANG_0_5_23
    intake = Intake(
        Destination(flags.out, dataset, flags.tokenizer, flags.model, flags.accept_changes), renderer, auditor
    )
    run_coroutine(intake.run())
    _summarise(flags, dataset, auditor, intake.taken)
    if not (intake.taken.conversations or intake.taken.already_there or intake.taken.barred):
        raise PipelineError("No row is good, so nothing was ingested.")
    return 0


def _summarise(flags: Namespace, dataset: "Dataset", auditor: "Auditor", taken: "Taken") -> None:
    from pipeline.validate import findings

    for audit in auditor.audits:
        cli.say("\n".join(findings.describe(audit, flags.lines, taken.model)))
    cli.say(
        f"Ingested {taken.conversations:,} conversations ({taken.rows:,} rows) into "
        f"{one_line(flags.out / dataset.name)}, as retokenized rows of {one_line(taken.model)}."
    )
    if taken.already_there:
        cli.say(f"{taken.already_there:,} more were left out, because the dataset has their prompts already.")
    for reason, number in taken.barred.items():
        cli.say(f"{number:,} were left out, because {reason}.")
    if any(audit.bad_rows for audit in auditor.audits):
        run_flags = ["--dataset", dataset.name] + ["--out", str(flags.out)] * (flags.out != DEFAULT_OUT)
        for name in ("config", "column", "template", "reasoning"):
            if value := getattr(flags, name):
                run_flags += [f"--{name}", str(value)]
        run_flags += ["--ignore-column", *flags.ignore_column] * bool(flags.ignore_column)
        cli.say("\n".join(findings.next_steps(auditor.bad_prompts, run_flags)))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _ingest, argv)
