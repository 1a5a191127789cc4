"""Say whether a server is fit for this job, and list everything that has to change if it is not."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import NoServerError
from pipeline.core.text import one_line

if TYPE_CHECKING:
    from pipeline.client.load import Load
    from pipeline.client.probe.diagnosis import Diagnosis
    from pipeline.client.request import Route
    from pipeline.core.config import Dataset
    from pipeline.planning.counts import ReplyLength

FULL_BATCH = 128  # In published benchmarks, throughput still rises steeply up to this many running requests.


def _parser() -> cli.Parser:
    parser = cli.Parser("doctor", __doc__, "--base-url http://127.0.0.1:30000")
    parser.add_datasets()
    parser.add_out()
    parser.add_server()
    parser.add_sampling()
    parser.add_argument(
        "--wait", type=cli.seconds, default=0, metavar="SECONDS", help="wait this long for a server to start"
    )
    return parser


def _streaming(route: "Route") -> str:
    """Return the report's line on whether replies are streamed, and what follows from that."""
    if not route.streams:
        return (
            "no, replies come whole. So a hang is noticed late, a loop runs to max_tokens, a proxy's idle timeout cuts "
            "long replies, and stopping a run loses the replies in flight. SGLang 0.5.23 and later can stream with ids."
        )
    if route.continues:
        return "yes, and an interrupted reply is continued"
    return (
        "yes, but an interrupted reply starts again. To have it continued, give SGLang's own URL and not a router's. "
        "That is not possible in a prefill-decode (PD) deployment."
    )


def _room(load: "Load | None", length: "ReplyLength") -> dict[str, str]:
    """Return the report's lines on how many replies the server can generate at once."""
    from pipeline.client.load import MORE_KV

    if not load or not load.kv_tokens:
        return {"KV pool": "does not say. SGLang reports its size, but a router does not pass that on."}
    replies = load.kv_tokens // length.held
    is_limit = replies < min(load.slots or FULL_BATCH, FULL_BATCH)
    lines = {
        "KV pool": f"{load.kv_tokens:,} tokens: room for about {replies:,} replies of {length.held:,} ({length.basis})",
        "slots": f"{load.slots:,} (max_running_requests)" if load.slots else "does not say",
    }
    return lines | ({"limit": f"the KV pool. {MORE_KV}"} if is_limit else {})


def _report(diagnosis: "Diagnosis", tools: bool, length: "ReplyLength") -> str:
    if not diagnosis.capabilities:
        return str(diagnosis)
    facts, client = diagnosis.facts, diagnosis.capabilities.client
    tool_calls = "not seen" if any("--tool-call-parser" in warning for warning in diagnosis.warnings) else "parsed"
    lines = {
        "model": client.model + (f" ({facts.model_path})" if facts.model_path not in (None, client.model) else ""),
        "server": f"{facts.engine} {facts.version}" if facts.version else "does not say",
        "context": f"{client.context:,} tokens" if client.context else "does not say",
        "reasoning": "as the config asks" + (f" (parser {facts.reasoning_parser})" if facts.reasoning_parser else ""),
        "tool calls": tool_calls if tools else "not needed",
        "token ids": f"from {client.route.name}",
        "streamed": _streaming(client.route),
        **_room(diagnosis.load, length),
    }
    table = [f"  {key:12}{one_line(text)}" for key, text in lines.items()]
    warnings = [f"The server {warning}" for warning in diagnosis.warnings]
    return "\n".join([f"{diagnosis.url} is fit for this job.", *table, *warnings])


def _doctor(flags: Namespace) -> int:
    from dataclasses import replace

    from pipeline.client.probe.diagnosis import examine_all
    from pipeline.client.probe.requirements import Requirements
    from pipeline.core.config import load_config
    from pipeline.core.event_loop import run_coroutine
    from pipeline.planning.counts import reply_length

    config = load_config(flags.config, cli.sampling_flags(flags))
    datasets = config.select(flags.dataset) if config.datasets or flags.dataset else []
    generations = [each for dataset in datasets for each in dataset.generations] or [config.generation]
    tools = any(map(_may_declare_tools, datasets))
    requirements = replace(Requirements.of(generations, flags, config.server), tools=tools)
    length = reply_length(flags.out, flags.dataset, max(each.max_tokens for each in generations))
    diagnoses = run_coroutine(examine_all(config.urls(flags.base_url), requirements, flags.wait))
    cli.say("\n\n".join(_report(diagnosis, tools, length) for diagnosis in diagnoses))
    return NoServerError.exit_code if any(diagnosis.findings for diagnosis in diagnoses) else 0


def _may_declare_tools(dataset: "Dataset") -> bool:
    """Return whether a source has tools, judged without the network: by its first prompts, or else by its format."""
    from pipeline.sources.census import Census
    from pipeline.sources.loading import load_prompts
    from pipeline.sources.locating import is_on_hub, local_files

    if is_on_hub(dataset) or not local_files(dataset):
        return dataset.format == "glaive"
    return any(prompt.tools for prompt in islice(load_prompts(dataset, Census()), 1000))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _doctor, argv)


if __name__ == "__main__":
    sys.exit(main())
