"""Train a drafter on the rows of an output folder, on one node, and say whether it beats the present drafter.

This exports the rows, measures the present drafter, stores the model's hidden states, trains, converts, and measures
the new drafter. It needs the node's GPUs, so stop your own server first. After a crash, run the same command again.

Flags that are not listed here go to `serve`, such as --tp-size, --port and --sglang-python, and from there to SGLang.
"""

import argparse
import shlex
from argparse import Namespace
from collections.abc import Sequence

from pipeline import cli
from pipeline.export import add_choices
from pipeline.serve import PassingParser


def _parser() -> cli.Parser:
    parser = PassingParser("finetune", __doc__, "--from-drafter z-lab/Kimi-K2.6-DFlash --to data/round1")
    add = parser.add_argument
    add("--to", type=cli.path, required=True, metavar="DIR", help="a new folder for every step's result, on a big disk")
    add("--dry-run", action="store_true", help="print the plan, and write and start nothing")
    add_choices(parser, size="what fits on the disk", length="what fits on the GPUs", long_rows="window")
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=cli.whole(1), metavar="N", help="default: 3 to fine-tune, and 6 for a new drafter")
    meaning = "more flags for `speculators train`, as in --train-flags='--lr 2e-4'"
    add("--train-flags", type=_shell_words, default=[], metavar="TEXT", help=meaning)
    add("--trainer-python", metavar="PATH", help="the Python that has speculators (default: this one)")
    add = parser.add_argument_group("measuring").add_argument
    add("--concurrency", type=cli.whole(1), metavar="N", help="the load that you serve (default: 8 requests)")
    add("--max-tokens", type=cli.whole(2), metavar="N", help="default: as the held-out prompts were asked")
    add("--temperature", type=cli.number(0), metavar="T", help="default: as the held-out prompts were asked")
    parser.set_defaults(format="speculators")
    return parser


def _shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise argparse.ArgumentTypeError("a quotation mark is not closed") from None


def _finetune(flags: Namespace) -> int:
    from pipeline.finetune.machine import read_machine
    from pipeline.finetune.plan import make_plan, resumed_plan
    from pipeline.finetune.round import Round, UnusableDrafter
    from pipeline.finetune.servers import Servers
    from pipeline.finetune.verdict import write_refusal, write_report
    from pipeline.finetune.work import Work

    work = Work(flags.to.absolute())
    work.require_ours()
    machine = read_machine(work.folder)
    servers = Servers(flags.passed_on, machine)
    plan, export = resumed_plan(work, flags, servers), None
    if not plan:
        plan, export = make_plan(flags, work, machine, servers)
    steps = Round(flags, plan, work, servers, machine)
    cli.say("\n".join([*plan.description, *steps.describe(), ""]))
    if flags.dry_run:
        cli.say("This was a dry run. The two environments, the port and the GPUs are checked when the real run starts.")
        return 0
    steps.require_ready()
    with work.claimed():
        try:
            steps.run(export)
        except UnusableDrafter as error:
            cli.say(write_refusal(plan, work, servers, str(error)))
            return error.exit_code
        cli.say(write_report(plan, work, servers))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _finetune, argv)
