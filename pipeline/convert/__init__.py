"""Turn a trainer's checkpoint into a drafter that SGLang serves, and print the launch command."""

import shlex
from argparse import Namespace
from collections.abc import Sequence

from pipeline import cli
from pipeline.core.text import one_line


def _parser() -> cli.Parser:
    parser = cli.Parser("convert", __doc__, "output/checkpoints --to data/drafter")
    add = parser.add_argument
    add("checkpoint", type=cli.path, metavar="CHECKPOINT", help="one checkpoint, or the trainer's --save-path")
    add("--to", type=cli.path, metavar="DIR", help="a new folder; not needed for a drafter that SGLang already loads")
    return parser


def _convert(flags: Namespace) -> int:
    from pipeline.convert.conversion import convert
    from pipeline.drafters.serving import context_flags, default_context, dtype_flags

    converted = convert(flags.checkpoint, flags.to)
    drafter, target = converted.drafter, converted.target
    if drafter.folder == converted.source:
        cli.say(f"{one_line(drafter.folder)} needs no conversion: SGLang loads it as it is. Nothing was written.")
    else:
        cli.say(f"Converted {one_line(converted.source)} to {one_line(drafter.folder)}.")
    for note in drafter.serving_notes():
        cli.warn(f"note: {note}")
    server = ["python", "-m", "sglang.launch_server", "--model-path", target.path or "MODEL"]
    server += [*drafter.speculative_flags(), *dtype_flags(drafter, target), *context_flags(drafter, target)]
    serve = ["python", "-m", "pipeline.serve", "--model", target.path or "MODEL", "--drafter", str(drafter.folder)]
    if drafter.context_length < default_context(target):
        serve += ["--context-length", str(drafter.context_length)]
    cli.say("\nServe it on SGLang 0.5.23 or later:")
    cli.say(f"  {shlex.join(serve)}")
    cli.say("Or start SGLang yourself, and add the model's usual flags, such as its parsers and --tp-size:")
    cli.say(f"  {shlex.join(server)}")
    cli.say("Then measure it on the prompts from `export --holdout N`:")
    cli.say("  python -m pipeline.measure --base-url http://127.0.0.1:30000 --prompts EXPORT/holdout.jsonl")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _convert, argv)
