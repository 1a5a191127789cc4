"""Check every shard and every row, or every file of an export. Nothing changes without --quarantine."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import UsageError
from pipeline.core.text import table

if TYPE_CHECKING:
    from pipeline.store.layout import Folder
    from pipeline.store.verify import Selector, Verdict


def _time_ms(text: str) -> int:
    try:
        return int(datetime.fromisoformat(text).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise ArgumentTypeError(f"{text!r} is not a time such as 2026-03-01T14:30 or 2026-03-01T14:30Z") from None


def _parser() -> cli.Parser:
    parser = cli.Parser("validate", __doc__, "--dataset B1_glaive --quarantine")
    parser.add_argument("files", nargs="*", type=cli.path, metavar="FILE", help="audit another tool's JSONL instead")
    parser.add_datasets()
    parser.add_out()
    parser.add_argument(
        "--quarantine", action="store_true", help="move bad shards aside, keeping their intact conversations"
    )
    parser.add_argument("--json", action="store_true", help="for scripts")
    add = parser.add_argument_group("also count as bad (without --quarantine, to see what it would take)").add_argument
    add("--all", action="store_true", help="every row of the datasets that --dataset names")
    add("--server", metavar="URL", help="the rows from this server")
    add("--since", type=_time_ms, metavar="TIME", help="the rows from this time on: ISO 8601, local unless it says")
    add("--until", type=_time_ms, metavar="TIME", help="the rows up to this time")
    parser.add_audit()
    return parser


def _selector(flags: Namespace) -> "Selector | None":
    from pipeline.core.config import server_url

    narrowed = flags.server or flags.since is not None or flags.until is not None
    if flags.all and (narrowed or not flags.dataset):
        raise UsageError(
            "--all takes whole datasets. Name them with --dataset, and leave out --server, --since and --until."
        )
    if not flags.all and not narrowed:
        return None
    server = flags.server and server_url(flags.server)
    since, until = flags.since or 0, sys.maxsize if flags.until is None else flags.until
    if since > until:
        raise UsageError("--since is later than --until. Swap them.")
    return lambda made_by, made_ms: server in (None, made_by) and since <= made_ms <= until


def _print_problems(verdicts: Sequence["Verdict"], names: Sequence[str]) -> None:
    from pipeline.rules import checks
    from pipeline.store import verify

    rows = [
        (name, ascii(v.path.name)[1:-1], reason, number, f"{v.bad_rows:,} of {v.rows:,}" if v.rows else "-")
        for name, v in zip(names, verdicts, strict=True)
        for reason, number in v.problems.items()
    ]
    if rows:
        cli.say(table(("dataset", "file", "reason", "count", "bad rows"), rows) + "\n")
        meanings = {str(k): text for source in (checks, verify) for k, text in source.MEANINGS.items()}
        cli.say("\n".join(f"{reason}: {meanings[reason]}" for reason in dict.fromkeys(row[2] for row in rows)) + "\n")


def _print_json(verdicts: Sequence["Verdict"]) -> None:
    shards = [{**vars(verdict), "path": str(verdict.path)} for verdict in verdicts]
    cli.print_json({"ok": not any(verdict.problems for verdict in verdicts), "shards": shards})


def _advise_on_out(flags: Namespace, folders: Sequence["Folder"], verdicts: Sequence["Verdict"]) -> None:
    from pipeline.progress.counts import count

    shards = [verdict for verdict in verdicts if verdict.path.parent.name == "shards"]
    rows, bad = sum(v.rows for v in shards), sum(v.bad_rows for v in shards)
    cli.say(f"Checked {rows:,} rows in {len(shards):,} shards: {bad:,} bad.")
    for name, counts in ((folder.name, count(folder)) for folder in folders):
        if counts.unsealed:
            cli.say(f"{name}: {counts.unsealed:,} conversations are still in a journal, and the run seals them.")
        if counts.pending:
            cli.say(f"{name}: {counts.pending:,} prompts are pending.")
    if not any(verdict.problems for verdict in verdicts):
        cli.say("All good." if rows else "There is nothing to check yet.")
    elif flags.quarantine:
        cli.say(
            "The bad files are in each dataset's quarantine folder. Run `pipeline.run` again to regenerate their rows."
        )
    else:
        cli.say("Nothing was changed. To move the bad files aside, add --quarantine; then run `pipeline.run` again.")


def _validate_files(flags: Namespace) -> int:
    from pipeline.core.config import Config, Generation
    from pipeline.rescue import findings
    from pipeline.rescue.audit import Auditor

    if flags.quarantine or _selector(flags) or flags.dataset:
        raise UsageError("A FILE is only read. --quarantine, --dataset and the choice of rows are for --out.")
    config = Config(generation=Generation(reasoning=flags.reasoning or "required"))
    dataset = config.for_input(str(flags.files[0])).model_copy(update={"turns": flags.turns})
    auditor = Auditor(flags.files, dataset, flags.write_bad)
    auditor.run()
    bad_rows = sum(audit.bad_rows for audit in auditor.audits)
    if flags.json:
        cli.print_json({"ok": not bad_rows, "shards": [findings.as_json(one, flags.lines) for one in auditor.audits]})
        return 1 if bad_rows else 0
    for audit in auditor.audits:
        cli.say("\n".join(findings.describe(audit, flags.lines)))
    if bad_rows < sum(audit.rows for audit in auditor.audits):
        cli.say("To take the good rows into an output folder, see `python -m pipeline.ingest --help`.")
    if bad_rows:
        run_flags = ["--reasoning", flags.reasoning] if flags.reasoning else []
        cli.say("\n".join(findings.next_steps(auditor.bad_prompts, run_flags)))
    return 1 if bad_rows else 0


def _validate_out(flags: Namespace) -> int:
    from pipeline.store.layout import chosen_folders, read_lock
    from pipeline.store.quarantine import check_and_quarantine
    from pipeline.store.verify import check

    select = _selector(flags)
    folders = chosen_folders(flags.out, flags.dataset)
    with read_lock(flags.out):
        writing = [folder.name for folder in folders if folder.live_writers()]
    if writing and select and flags.quarantine:
        cli.warn(f"A run is writing {writing[0]}. Its unsealed rows stay: repeat this once it stops.")
    verdicts = (check_and_quarantine if flags.quarantine else check)(flags.out, folders, select)
    if flags.json:
        _print_json(verdicts)
    else:
        _print_problems(verdicts, [(*v.path.relative_to(flags.out).parts[:-1], "-")[0] for v in verdicts])
        _advise_on_out(flags, folders, verdicts)
    return 1 if any(verdict.problems for verdict in verdicts) else 0


def _validate_export(flags: Namespace) -> int:
    from pipeline.exports.manifest import check_export

    if flags.quarantine or _selector(flags) or flags.dataset:
        raise UsageError(
            f"{flags.out} is an export, which is only read. Leave out --quarantine and the choice of rows."
        )
    verdicts = check_export(flags.out)
    bad = [verdict for verdict in verdicts if verdict.problems]
    if flags.json:
        _print_json(verdicts)
    elif bad:
        cli.say(table(("file", "problem"), [(v.path.relative_to(flags.out), *v.problems) for v in bad]))
        cli.say("\nThis copy of the export is not whole. Copy those files again.")
    else:
        cli.say(f"Checked the {len(verdicts):,} files of this export: the copy is whole.")
    return 1 if bad else 0


def _validate(flags: Namespace) -> int:
    from pipeline.exports.manifest import is_export

    if flags.files:
        return _validate_files(flags)
    if flags.write_bad or flags.lines or flags.reasoning or flags.turns:
        raise UsageError("--write-bad, --lines, --reasoning and --turns go with another tool's FILE. Name the file.")
    return _validate_export(flags) if is_export(flags.out) else _validate_out(flags)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _validate, argv)


if __name__ == "__main__":
    sys.exit(main())
