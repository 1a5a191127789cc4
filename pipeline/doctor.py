"""Say whether a server is fit for this job, and everything that has to change if it is not."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import NoServerError
from pipeline.core.text import one_line

if TYPE_CHECKING:
    from pipeline.server.probe.diagnosis import Diagnosis
    from pipeline.server.request import Route


def _parser() -> cli.Parser:
    parser = cli.Parser("doctor", __doc__, "--base-url http://127.0.0.1:30000")
    parser.add_datasets()
    parser.add_server()
    parser.add_sampling()
    parser.add_argument("--wait", type=cli.seconds, default=0, metavar="SECONDS", help="for a server that is starting")
    return parser


def _watching(route: "Route") -> str:
    if not route.streams:
        return (
            "no, they come whole. A hang is seen late, a loop runs to max_tokens, a proxy's idle timeout cuts long "
            "replies, and a stop loses those in flight. SGLang 0.5.23 and later can stream with ids."
        )
    if route.continues:
        return "yes, and an interrupted reply is continued"
    return "yes, but an interrupted reply starts again. SGLang's own URL allows continuing it, and costs it less CPU."


def _report(diagnosis: "Diagnosis", tools: bool) -> str:
    if not diagnosis.fit:
        return str(diagnosis)
    facts, client = diagnosis.facts, diagnosis.fit.client
    lines = {
        "model": client.model + (f" ({facts.model_path})" if facts.model_path not in (None, client.model) else ""),
        "server": f"{facts.engine} {facts.version}" if facts.version else "does not say",
        "context": f"{client.context:,} tokens" if client.context else "does not say",
        "reasoning": "as the config asks" + (f" (parser {facts.reasoning_parser})" if facts.reasoning_parser else ""),
        "tool calls": ("not seen" if diagnosis.warnings and not facts.tool_parser else "parsed")
        if tools
        else "not needed",
        "token ids": f"from {client.route.name}",
        "streamed": _watching(client.route),
    }
    table = [f"  {key:12}{one_line(text)}" for key, text in lines.items()]
    warnings = [f"It {warning}" for warning in diagnosis.warnings]
    return "\n".join([f"{diagnosis.url} is fit for this job.", *table, *warnings])


def _doctor(flags: Namespace) -> int:
    import asyncio
    from dataclasses import replace

    from pipeline.core.config import load_config
    from pipeline.prompts.loading import may_declare_tools
    from pipeline.server.probe.diagnosis import examine_all
    from pipeline.server.probe.requirements import Requirements

    config = load_config(flags.config, cli.sampling_flags(flags))
    datasets = config.select(flags.dataset) if config.datasets or flags.dataset else []
    generations = [each for dataset in datasets for each in dataset.generations] or [config.generation]
    tools = any(map(may_declare_tools, datasets))
    requirements = replace(Requirements.of(generations, flags, config.server), tools=tools)
    diagnoses = asyncio.run(examine_all(config.urls(flags.base_url), requirements, flags.wait))
    cli.say("\n\n".join(_report(diagnosis, tools) for diagnosis in diagnoses))
    return NoServerError.exit_code if any(diagnosis.findings for diagnosis in diagnoses) else 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _doctor, argv)


if __name__ == "__main__":
    sys.exit(main())
