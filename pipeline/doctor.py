"""Say whether a server is fit for this job, and everything that has to change if it is not."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.errors import NoServerError

if TYPE_CHECKING:
    from pipeline.server.probe import Diagnosis


def _parser() -> cli.Parser:
    parser = cli.Parser("doctor", __doc__, "--base-url http://127.0.0.1:30000")
    parser.add_datasets()
    parser.add_server()
    parser.add_argument("--wait", type=cli.seconds, default=0, metavar="SECONDS", help="for a server that is starting")
    return parser


def _report(diagnosis: "Diagnosis", tools: bool) -> str:
    if diagnosis.findings or not diagnosis.client:
        return str(diagnosis)
    facts, client = diagnosis.facts, diagnosis.client
    lines = {
        "model": client.model + (f" ({facts.model_path})" if facts.model_path not in (None, client.model) else ""),
        "server": f"{facts.engine} {facts.version}" if facts.version else "does not say",
        "context": f"{client.context:,} tokens" if client.context else "does not say",
        "reasoning": "as the config asks" + (f" (parser {facts.reasoning_parser})" if facts.reasoning_parser else ""),
        "tool calls": " ".join(diagnosis.warnings) or ("parsed" if tools else "not needed"),
        "token ids": f"from {client.route.name}",
    }
    return "\n".join([f"{diagnosis.url} is fit for this job.", *(f"  {key:12}{text}" for key, text in lines.items())])


def _doctor(flags: Namespace) -> int:
    import asyncio
    from dataclasses import replace

    from pipeline.config import load_config
    from pipeline.prompts.loading import may_declare_tools
    from pipeline.server.checkup import check_all
    from pipeline.server.needs import Needs

    config = load_config(flags.config)
    datasets = config.select(flags.dataset) if config.datasets or flags.dataset else []
    needs = Needs.of([d.generation for d in datasets] or [config.generation], flags, config.server.timeout)
    needs = replace(needs, tools=any(map(may_declare_tools, datasets)))
    diagnoses = asyncio.run(check_all(config.urls(flags.base_url), needs, flags.wait))
    print("\n\n".join(_report(diagnosis, needs.tools) for diagnosis in diagnoses))
    return NoServerError.exit_code if any(diagnosis.findings for diagnosis in diagnoses) else 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _doctor, argv)


if __name__ == "__main__":
    sys.exit(main())
