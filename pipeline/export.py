"""Freeze a checked, shuffled training set in a trainer's format."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from pipeline import cli
from pipeline.errors import PipelineError, UsageError

FORMATS = ("speculators", "specforge", "messages")
DRAFT_VOCAB_SIZE = 32000


def _parser() -> cli.Parser:
    parser = cli.Parser("export", __doc__, "--format speculators --to data/train --max-length 8192")
    parser.add_out()
    parser.add_datasets()
    add = parser.add_argument
    add("--format", choices=FORMATS, type=str.lower, default=FORMATS[0], help="default: speculators")
    add("--to", type=cli.path, metavar="DIR", help="a new folder (default: beside OUT, named after the format)")
    add("--max-length", type=cli.whole(2), metavar="N", help="cut rows to this many tokens (default: no cut)")
    add("--seed", type=cli.whole(0), default=0, metavar="N", help="of the shuffle (default: 0)")
    add("--draft-vocab-size", type=cli.whole(1), metavar="N", help="default: 32000, or the model's if that is smaller")
    add("--target-vocab-size", type=cli.whole(1), metavar="N", help="default: from the model's config.json")
    return parser


def _export(flags: Namespace) -> int:
    from pathlib import Path

    from pipeline.counts import count
    from pipeline.exports.base import Export
    from pipeline.exports.freezing import freeze
    from pipeline.exports.vocabulary import target_size
    from pipeline.store.layout import chosen_folders
    from pipeline.store.settings import SETTINGS, read_settings

    folders = sorted(chosen_folders(flags.out, flags.dataset), key=lambda folder: folder.name)
    settings = read_settings(flags.out)
    if not settings:
        raise PipelineError(
            f"{flags.out} has no rows yet, or its {SETTINGS} is damaged. `pipeline.validate` says which."
        )
    model = settings.identities[0].get("model_path") or settings.identities[0]["model"]
    target = flags.target_vocab_size
    if not target and (flags.format == "specforge" or Path(model).is_dir()):  # only t2d is worth the network
        target = target_size(model)
    draft = flags.draft_vocab_size or min(DRAFT_VOCAB_SIZE, target or DRAFT_VOCAB_SIZE)
    if target and draft > target:
        raise UsageError(f"--draft-vocab-size {draft} is larger than the model's vocabulary of {target}. Lower it.")
    for name, counts in ((folder.name, count(folder)) for folder in folders):
        if left_out := counts.pending + counts.unsealed:
            print(f"{name}: {left_out:,} prompts are not in a shard yet, and are left out.", file=sys.stderr)
    to = flags.to or flags.out.resolve().with_name(f"{flags.out.resolve().name}-{flags.format}")
    export = Export(to, model, flags.seed, flags.max_length, draft, target)
    print("\n".join(freeze(flags.format, folders, settings, export)))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _export, argv)


if __name__ == "__main__":
    sys.exit(main())
