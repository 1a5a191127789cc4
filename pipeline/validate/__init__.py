"""Check every shard and every row, or every file of an export. Nothing changes without --quarantine."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.text import command_line, one_line, table

if TYPE_CHECKING:
    from pipeline.planning.counts import Counts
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
        "--quarantine",
        action="store_true",
        help="move bad shards aside, keeping intact conversations; forget a --dataset whose folder is gone",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add = parser.add_argument_group(
        "also count as bad (leave out --quarantine to see which rows would be moved)"
    ).add_argument
    add("--all", action="store_true", help="every row of the datasets that --dataset names")
    add("--server", metavar="URL", help="the rows from this server")
    add("--since", type=_time_ms, metavar="TIME", help="the rows from this time on: ISO 8601, local by default")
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


def _advise_on_out(flags: Namespace, counted: dict[str, "Counts"], verdicts: Sequence["Verdict"]) -> None:
    from pipeline.status.printing import withheld_note
    from pipeline.store.verify import Damage

    shards = [verdict for verdict in verdicts if verdict.path.parent.name == "shards"]
    rows, bad = sum(v.rows for v in shards), sum(v.bad_rows for v in shards)
    cli.say(f"Checked {rows:,} rows in {len(shards):,} shards: {bad:,} bad.")
    for name, counts in counted.items():
        if counts.unsealed:
            cli.say(f"{name}: {counts.unsealed:,} conversations are still in a journal, and the run seals them.")
        if counts.pending:
            cli.say(f"{name}: {counts.pending:,} prompts are pending.")
        if counts.withheld:
            cli.say(f"{name} {withheld_note(counts)}.")
    found = {problem for verdict in verdicts for problem in verdict.problems}
    beyond_quarantine = {Damage.BAD_PLAN, Damage.BAD_EXCLUSIONS, Damage.BAD_HOLDOUT, Damage.BAD_REMOVED}
    if not found:
        cli.say("All good." if rows else "There is nothing to check yet.")
    elif found <= beyond_quarantine:
        cli.say("No row is bad, and --quarantine cannot mend these files. The lines above say how to mend them.")
    elif found == {Damage.NOT_WITHHELD}:
        cli.say("Nothing was changed. To move those conversations out of the views, add --quarantine.")
    elif flags.quarantine:
        cli.say(
            "The bad files are in each dataset's quarantine folder. Run `pipeline.run` again to regenerate their rows."
        )
    else:
        cli.say("Nothing was changed. To move the bad files aside, add --quarantine; then run `pipeline.run` again.")


def _validate_files(flags: Namespace) -> int:
    from pipeline.core.config import Config, Generation
    from pipeline.validate import findings
    from pipeline.validate.audit import Auditor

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
    from pipeline.planning.counts import count, has_bad_plan
    from pipeline.planning.plan import LINES
    from pipeline.store.inventory import take_inventory
    from pipeline.store.opening import chosen_folders
    from pipeline.store.quarantine import forget_missing
    from pipeline.store.verify import Damage, Verdict

    select = _selector(flags)
    forgotten = forget_missing(flags.out, flags.dataset) if flags.quarantine and flags.dataset else []
    for name in forgotten:
        _note(flags, f"{flags.out} has forgotten the dataset {one_line(name)}. A run would generate it from the start.")
    names = [name for name in flags.dataset or () if name not in forgotten]
    folders = chosen_folders(flags.out, names) if names or not forgotten else []
    verdicts = (_quarantine if flags.quarantine else _check)(flags, folders, select) if folders else []
    counted = {}
    for folder in folders:
        inventory = take_inventory(folder)
        if has_bad_plan(folder, inventory):
            verdicts.append(Verdict(folder.path / LINES, problems=Counter([Damage.BAD_PLAN])))
        elif not flags.json:
            counted[folder.name] = count(folder, inventory)
    if flags.json:
        _print_json(verdicts)
    elif folders:
        _print_problems(verdicts, [(*v.path.relative_to(flags.out).parts[:-1], "-")[0] for v in verdicts])
        _advise_on_out(flags, counted, verdicts)
    return 1 if any(verdict.problems for verdict in verdicts) else 0


def _note(flags: Namespace, line: str) -> None:
    """Print a line for people. With --json it goes to stderr, so that stdout stays JSON."""
    (cli.warn if flags.json else cli.say)(line)


def _check(flags: Namespace, folders: Sequence["Folder"], select: "Selector | None") -> list["Verdict"]:
    from pipeline.store.gate import read_gate
    from pipeline.store.layout import EXCLUSIONS
    from pipeline.store.older_formats import is_older_format
    from pipeline.store.validation import check
    from pipeline.store.verify import Damage, Verdict

    try:
        gate, gate_error = read_gate(flags.out), None
    except PipelineError as error:  # the rows can still be checked
        gate, gate_error = None, error
    verdicts = check(flags.out, folders, select, gate)
    if gate_error and not any(Damage.BAD_EXCLUSIONS in verdict.problems for verdict in verdicts):
        _note(flags, str(gate_error))  # an earlier format keeps the file elsewhere, and the error names it
        verdicts.append(Verdict(flags.out / EXCLUSIONS, problems=Counter([Damage.BAD_EXCLUSIONS])))
    # Earlier formats had no withheld shards, so such an OUT is whole although its views list these conversations.
    if is_older_format(flags.out) and (listed := sum(v.problems.pop(Damage.NOT_WITHHELD, 0) for v in verdicts)):
        _note(
            flags,
            f"The views list {listed:,} conversations that are excluded or hold a secret. "
            f"`{command_line('validate', flags.out, '--quarantine')}` or the next `run` moves them out of the views.",
        )
    return verdicts


def _quarantine(flags: Namespace, folders: Sequence["Folder"], select: "Selector | None") -> list["Verdict"]:
    from pipeline.store.layout import writer_of
    from pipeline.store.quarantine import check_and_quarantine
    from pipeline.store.validation import selected_unsealed

    for folder in folders:
        live = folder.live_writers()
        if live and select and any(writer_of(verdict.path) in live for verdict in selected_unsealed(folder, select)):
            raise UsageError(
                f"A run is writing {one_line(folder.name)}, and holds some of the chosen rows that are not in a shard "
                "yet. They would stay in OUT. Stop the run, repeat this command, and then resume the run. Nothing "
                "was changed."
            )
    return check_and_quarantine(flags.out, folders, select)


def _validate_export(flags: Namespace) -> int:
    from pipeline.export_files.manifest import check_export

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
    from pipeline.export_files.manifest import is_export

    if flags.files:
        return _validate_files(flags)
    if flags.write_bad or flags.lines or flags.reasoning or flags.turns:
        raise UsageError("--write-bad, --lines, --reasoning and --turns go with another tool's FILE. Name the file.")
    return _validate_export(flags) if is_export(flags.out) else _validate_out(flags)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _validate, argv)
