"""Store the hidden states that an export's drafter is trained on, from a server that `serve --capture` has started.

The states go to EXPORT/hidden_states, where speculators reads them. After a crash, run the same command again.
"""

from argparse import Namespace
from collections.abc import Sequence

from pipeline import cli

URL = "http://127.0.0.1:30000"


def _parser() -> cli.Parser:
    parser = cli.Parser("capture", __doc__, "data/train")
    add = parser.add_argument
    add("export", type=cli.path, metavar="EXPORT", help="a folder that `export --format speculators` wrote")
    add("--base-url", default=URL, metavar="URL", help=f"default: {URL}; the API key comes from OPENAI_API_KEY")
    return parser


def _capture(flags: Namespace) -> int:
    from tqdm import tqdm

    from pipeline.capture.capturing import capture
    from pipeline.capture.needs import Needs
    from pipeline.core import files
    from pipeline.core.config import server_url
    from pipeline.core.errors import UsageError
    from pipeline.core.event_loop import run_coroutine
    from pipeline.core.text import one_line

    needs = Needs.of(flags.export)
    if files.is_held(lock := flags.export / ".capture.lock"):
        raise UsageError(f"Another `capture` of {flags.export} is running. Wait for it to end.")
    with files.locked(lock):
        captured = run_coroutine(capture(needs, server_url(flags.base_url)))
    cli.say(
        f"All {needs.manifest.rows:,} rows have their hidden states in {one_line(needs.folder)}, which takes "
        f"{tqdm.format_sizeof(captured.size, 'B')}. This run stored {captured.rows:,} of them."
    )
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _capture, argv)
