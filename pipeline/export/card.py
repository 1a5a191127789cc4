"""Describe an export: in a summary for the terminal, and in its data set card, README.md."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from pipeline.core.records import Origin
from pipeline.core.text import counted, one_line, table
from pipeline.export.training_set import Contents, LeftOut, Options, Totals
from pipeline.export_files import holdout_file
from pipeline.export_files.manifest import CARD_TITLE
from pipeline.rules.secrets import masked
from pipeline.store.gate import Barred
from pipeline.store.settings import Settings

_CURES = {
    LeftOut.TOO_LONG: "Raise --max-length.",
    LeftOut.TRUNCATED: "Continue the truncated replies with `run --redo truncated` and a higher --max-tokens.",
    Barred.HELD_OUT: "Hold out fewer prompts, with --new-holdout and a lower --holdout.",
}
MOST_SAMPLINGS = 20  # The card lists this many settings for a dataset. In a server's log, each client has its own.
_LOADERS = {".arrow": "arrow", ".jsonl": "json", ".parquet": "parquet"}  # by suffix, the loader of `datasets`


def superseded(contents: Contents) -> list[str]:
    """Return a line that counts the superseded conversations in the export, if there are any."""
    if not (conversations := contents.superseded):
        return []
    return [
        f"{conversations.total():,} superseded conversations are included ({one_line(counted(conversations))}): their "
        "prompts have left the plan, and --keep-superseded was given."
    ]


def summary(options: Options, contents: Contents) -> list[str]:
    """Return the lines that the terminal shows for a finished export."""
    lines = _figures(options, contents)
    lines += ["", _by_dataset(options, contents)]
    if left_out := _left_out(contents):
        lines += ["", "Left out:", *(f"  {line}" for line in left_out)]
    return lines


def _by_dataset(options: Options, contents: Contents) -> str:
    """Return a table of the datasets. It also has a dataset of which --max-length has left nothing."""
    titles = ["dataset", "conversations", "rows", "loss tokens", "share", "tokens per loss token"]
    cuts = options.max_length and not options.windows
    titles += ["too long", "loss tokens cut"] if cuts else []
    rows = []
    for name in sorted({*contents.datasets, *contents.lost_tokens}):
        totals, lost = contents.datasets.get(name, Totals()), contents.lost_tokens[name]
        cost = f"{totals.tokens / totals.loss_tokens:.1f}" if totals.loss_tokens else "-"
        row = [name, totals.conversations, totals.rows, totals.loss_tokens, _share(totals.loss_tokens, contents), cost]
        if cuts:
            dropped = contents.left_out.get(LeftOut.TOO_LONG, Counter[str]())[name]
            row += [
                f"{dropped:,} of {dropped + totals.generations:,}",
                f"{lost / (lost + totals.loss_tokens or 1):.1%}",
            ]
        rows.append(row)
    return table(titles, rows)


def why_empty(contents: Contents) -> list[str]:
    """Return the lines that explain why there is nothing to export, and what would help."""
    if not (left_out := _left_out(contents)):
        return ["There are no shards yet."]
    cures = [cure for reason, cure in _CURES.items() if reason in contents.left_out]
    return ["Left out:", *(f"  {line}" for line in left_out), *cures]


def without_local_paths(options: Options) -> Options:
    """Return the options for the card's training command, which is run inside the export's folder."""
    return replace(options, to=Path(), target=replace(options.target, path=public_name(options.target.path)))


def public_name(name: str) -> str:
    """Return a Hub id unchanged, or only the last part of a local path, because the card may be published."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)", name):
        return f"{cached[1]}/{cached[2]}"
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return name if is_hub_id else PurePosixPath(name).name or name


def render(
    options: Options, contents: Contents, settings: Sequence[Settings], data: str, advice: str, commands: list[str]
) -> str:
    """Return the text of the card.

    `settings` holds the settings of each OUT, and `data` is the name of the file of rows. `advice` is our own Markdown,
    so it is not escaped.
    """
    # A dataset has one description for each OUT that it is in.
    described = {name: [s.datasets[name] for s in settings if name in s.datasets] for name in sorted(contents.datasets)}
    # Without this header the Hub would take every file for data.
    header = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": data}]}]}
    lines = [
        f"---\n{yaml.safe_dump(header)}---",
        f"{CARD_TITLE} {_escaped(', '.join(map(public_name, contents.models)))}",
        "",
        "The replies were generated by the models below, and their licences may apply to them. "
        "The prompts are the work of the authors of the sources below, under their licences.",
        "",
        f"Format: {options.format}. Shuffled by conversation with seed {options.seed}.",
        *map(_escaped, [*superseded(contents), *_figures(options, contents)]),
    ]
    where = "Run the commands in this folder. If they name a model that is not on the Hub, put in the model's path."
    sections = {
        "Opening it": _opening(data),
        "Models": _models(settings, contents),
        "Sources": _sources(contents),
        "Left out": [f"- {_escaped(line)}" for line in _left_out(contents)],
        "Discarded while generating": _discarded(contents),
        "Sampling": _sampling(described, contents),
        "Training": [advice, "", where, "", *(f"    {one_line(command)}" for command in commands)],
    }
    for title, body in sections.items():
        if body:
            lines += ["", f"## {title}", "", *body]
    return masked("\n".join([*lines, ""]))


def _figures(options: Options, contents: Contents) -> list[str]:
    """Return the sentences with the export's sizes, which the terminal and the card share."""
    conversations = sum(totals.conversations for totals in contents.datasets.values())
    lines = [
        f"{contents.rows:,} rows from {conversations:,} conversations, with {contents.loss_tokens:,} loss tokens. "
        f"The longest row has {contents.longest_row:,} tokens."
    ]
    if (generations := sum(totals.generations for totals in contents.datasets.values())) > contents.merged_rows:
        tokens, unmerged = contents.merged_tokens, contents.unmerged_tokens
        lines.append(
            f"{generations:,} generations were merged into {contents.merged_rows:,} rows, which have {tokens:,} tokens "
            f"in place of {unmerged:,}. That saves {1 - tokens / unmerged:.0%}."
        )
    if options.windows:
        lines.append(
            f"Rows made into windows of {options.max_length:,} tokens: {contents.windowed_rows:,}. No loss token is "
            "lost. Only `capture` can store the hidden states of a window."
        )
    elif options.max_length:
        dropped = sum(contents.left_out.get(LeftOut.TOO_LONG, {}).values())
        lines.append(
            f"Rows cut at {options.max_length:,} tokens: {contents.cut_rows:,}. "
            f"Rows dropped because they cannot be cut to that length: {dropped:,}."
        )
    lines += _drafter(options, contents)
    if retokenized := +Counter(
        {name: totals.origins[Origin.RETOKENIZED] for name, totals in contents.datasets.items()}
    ):
        lines.append(
            f"{retokenized.total():,} rows are retokenized ({one_line(counted(retokenized))}): their ids were built "
            "from another tool's text, and did not come from the server."
        )
    if logged := +Counter({name: totals.origins[Origin.LOGGED] for name, totals in contents.datasets.items()}):
        lines.append(
            f"{logged.total():,} generations are from a server's request log ({one_line(counted(logged))}), so they "
            "hold what its users typed."
        )
    if contents.held_out_prompts:
        lines.append(
            f"{contents.held_out_prompts:,} prompts are held out in {holdout_file.FILE}, for pipeline.measure."
        )
    if contents.mix_limited_by:
        lines.append(
            f"The mix is limited by {one_line(contents.mix_limited_by)}, all of which is used. For a larger export, "
            "generate more of that dataset or lower its share."
        )
    return lines


def _drafter(options: Options, contents: Contents) -> list[str]:
    """Return a line that names the drafter to fine-tune and says what its vocabulary covers, if either applies."""
    start, size = options.warm_start, options.draft_vocab_size
    said = [f"The drafter to fine-tune is {one_line(public_name(start.name))}."] if start else []
    if size:
        coverage = contents.vocabulary.coverage(start.vocabulary if start else contents.vocabulary.most_common(size))
        said.append(f"{'Its' if start else 'A draft'} vocabulary of {size:,} covers {coverage:.2%} of the loss tokens.")
    elif start:
        said.append(f"It is of the kind {start.kind.KIND}.")
    return [" ".join(said)] if said else []


def _opening(data: str) -> list[str]:
    loader = _LOADERS[PurePosixPath(data).suffix]
    return [
        "In this folder, with no need of torch:",
        "",
        f'    import datasets; rows = datasets.load_dataset("{loader}", data_files="{data}", split="train")',
        "",
        "`python -m pipeline.validate --out FOLDER` checks that a copy is whole.",
    ]


def _models(settings: Sequence[Settings], contents: Contents) -> list[str]:
    """List each model that generated rows, with every path and weight version that was served under its name."""
    identities = [identity for of_out in settings for identity in of_out.identities]
    lines = []
    for name, rows in contents.models.items():
        weights = _distinct(_weights(identity) for identity in identities if identity["model"] == name)
        lines.append(_escaped(f"- {public_name(name)}: {rows:,} rows" + (f", from {weights}" if weights else "")))
    return lines


def _weights(identity: dict[str, Any]) -> str:
    version = identity.get("weight_version")
    name = public_name(identity.get("model_path") or "unknown weights")
    return name + (f" (weight version {public_name(str(version))})" if version else "")


def _left_out(contents: Contents) -> list[str]:
    return [
        f"{rows.total():,} rows ({one_line(counted(rows))}): {reason}"
        for reason in (*Barred, *LeftOut)
        if (rows := contents.left_out.get(reason))
    ]


def _discarded(contents: Contents) -> list[str]:
    if not contents.tokens_discarded:
        return []
    total = contents.tokens_discarded.total()
    return [f"{total:,} generated tokens were not stored: {_escaped(counted(contents.tokens_discarded))}."]


def _share(loss_tokens: int, contents: Contents) -> str:
    return f"{loss_tokens / contents.loss_tokens:.1%}"


def _sources(contents: Contents) -> list[str]:
    lines = [
        "| dataset | source | licence | conversations | rows | loss tokens | share |",
        "|---|---|---|--:|--:|--:|--:|",
    ]
    for (name, source), totals in sorted(contents.sources.items(), key=lambda item: (item[0][0], item[0][1].name)):
        details = ", ".join(f"{key} {value}" for key in ("subset", "revision") if (value := getattr(source, key)))
        cells = [
            name,
            source.name + (f" ({details})" if details else ""),
            source.licence,
            *(f"{totals[count]:,}" for count in ("conversations", "rows", "loss_tokens")),
            _share(totals["loss_tokens"], contents),
        ]
        lines.append(f"| {' | '.join(map(_escaped, cells))} |")
    return lines


def _sampling(described: dict[str, list[dict[str, Any]]], contents: Contents) -> list[str]:
    """List the sampling settings of each dataset's rows.

    Older rows do not record their settings. For those rows, all the settings that their dataset was generated with are
    listed.
    """
    lines = []
    for name, descriptions in described.items():
        for (thinking, sampling), rows in contents.datasets[name].samplings.most_common(MOST_SAMPLINGS):
            mode = {"reasoning": "required" if thinking else "none"}
            known = [generation for about in descriptions for generation in about.get("generations", [])]
            used = [json.loads(sampling) | mode] if sampling else [one for one in known if one.items() >= mode.items()]
            shown = (json.dumps({**one, "extra_body": _without_texts(one.get("extra_body", {}))}) for one in used)
            lines.append(f"    {one_line(name)}, {rows:,} rows: {' or '.join(shown) or 'not recorded'}")
    return lines


def _without_texts(value: Any) -> Any:
    """Return `extra_body` with only its numbers and booleans, because any text could be a credential or a path."""
    if isinstance(value, dict):
        return {key: _without_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_texts(item) for item in value]
    return "(not shown)" if isinstance(value, str) else value


def _distinct(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def _escaped(text: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it literally."""
    return re.sub(r"[\\`*\[\]<>|&~]", r"\\\g<0>", one_line(text))
