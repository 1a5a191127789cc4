"""The frozen plan of one dataset.

plan.jsonl holds the prompts in order, and plan.json says what they were drawn from. A prompt that is erased or excluded
later leaves a placeholder, so that `count` and --limit go on meaning the same prompts.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
import xxhash

from pipeline.core import files
from pipeline.core.config import Dataset
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import Exchange, Prompt, ToolResult, conversation_id
from pipeline.core.text import storable
from pipeline.sources.locating import is_on_hub, local_files
from pipeline.sources.prompt_ids import ID_LENGTH, exchanges_as_json
from pipeline.sources.versions import corrections_since
from pipeline.store.gate import Barred, Gate
from pipeline.store.older_formats import current_plan_header, settings_known_to
from pipeline.store.removed import Removed, fingerprint

HEADER, LINES = "plan.json", "plan.jsonl"
VERSION = 3
MOST_CONVERSATIONS = 10_000_000  # for one dataset with `samples`, because a run holds all their ids in memory
_ID = slice(len('{"id":"'), len('{"id":"') + ID_LENGTH)
_NO_TOOLS = (b',"tools":null,"one_turn":true}\n', b',"tools":null,"one_turn":false}\n')
_PLACEHOLDER_END = b'","removed":true}\n'

Stamps = list[list[Any]]  # the name, size and time of each local file


@dataclass(frozen=True)
class Plan:
    """The contents of plan.json. The fields with a default are missing from the plans of earlier releases."""

    settings: dict[str, Any]  # from `plan_key`
    files: Stamps
    size: int
    planned: int  # how many of the lines a run has been asked for
    whole_source: bool
    has_tools: bool
    xxh3: str
    census: dict[str, Any]
    version: int = 1
    samples: int = 1  # the last run's `samples`
    count: int | None = None  # the last run's `count`
    exclusions: list[str] = field(default_factory=list)  # the digests of the evaluation sets that no prompt matches
    keep_secrets: bool | None = None  # None if the prompts were never checked for secrets
    barred: list[str] = field(default_factory=list)  # prompts that were planned or stored until the gate barred them

    def wanted(self, dataset: Dataset, limit: int | None) -> int:
        """Return how many of the plan's lines this `count` and this --limit ask for."""
        return min(self.size, dataset.count or self.size, limit or self.size)

    def has_settings(self, settings: dict[str, Any]) -> bool:
        return self.settings == settings_known_to(self.version, settings)

    def has_passed(self, gate: Gate) -> bool:
        """Return whether the prompts were already checked against everything that this gate bars."""
        return set(gate.digests) <= set(self.exclusions) and (gate.keep_secrets or self.keep_secrets is False)

    def is_long_enough(self, count: int | None) -> bool:
        return self.whole_source or (count is not None and count <= self.size)


def plan_key(dataset: Dataset) -> dict[str, Any]:
    """Return the settings that decide which prompts a plan holds. A plan with other settings is drawn again."""
    key: dict[str, Any] = {
        "source": dataset.source,
        "subset": dataset.subset,
        "split": dataset.split,
        "revision": dataset.revision,
        "format": dataset.format,
        "column": dataset.column,
        "turns": dataset.turns,
        "seed": dataset.seed,
        "drop_system": dataset.drop_system,
    }
    # A setting that is added here must count only when it is set, or every existing plan would become stale.
    added = {
        "template": dataset.template,
        "data_files": list(dataset.data_files),
        "ignore_columns": sorted(dataset.ignore_columns),
        "system": dataset.system and fingerprint(dataset.system),  # only a hash, as `remove` cannot erase it here
    }
    return key | {name: value for name, value in added.items() if value}


def encode(prompt: Prompt) -> bytes:
    """Return a prompt as a line of plan.jsonl. `id_of` and `freeze` rely on the order of the keys."""
    line = {
        "id": prompt.id,
        "exchanges": exchanges_as_json(prompt.exchanges),
        "tools": prompt.tools,
        "one_turn": prompt.one_turn,
    }
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def decode(line: bytes) -> Prompt:
    raw = orjson.loads(line)
    exchanges = []
    for exchange in raw["exchanges"]:
        results = (ToolResult(result["name"], result["arguments"], result["content"]) for result in exchange["results"])
        exchanges.append(Exchange(tuple(exchange["messages"]), tuple(results)))
    return Prompt(raw["id"], tuple(exchanges), raw["tools"], raw["one_turn"])


def id_of(line: bytes) -> str:
    return line[_ID].decode(errors="replace")


def planning(folder: Path) -> AbstractContextManager[None]:
    """Return the lock that must be held while a plan is written."""
    return files.locked(folder / ".plan.lock")


def read_plan(folder: Path) -> Plan | None:
    """Return the contents of plan.json, or None if the file is missing or damaged."""
    body = files.read_checked(folder / HEADER)
    if not body:
        return None
    body = current_plan_header(folder, body)
    return Plan(**{member.name: body[member.name] for member in fields(Plan) if member.name in body})


def read_lines(folder: Path, count: int | None) -> Iterator[bytes]:
    """Yield the first `count` lines of the plan, or all lines if `count` is None, without the placeholders."""
    return (line for line in islice(_every_line(folder), count) if not line.endswith(_PLACEHOLDER_END))


def _every_line(folder: Path) -> Iterator[bytes]:
    if files.exists(folder / LINES):
        with (folder / LINES).open("rb", 1 << 20) as file:
            yield from file


def prompt_ids(folder: Path, count: int | None = None) -> Iterator[str]:
    return map(id_of, read_lines(folder, count))


def planned_ids(folder: Path) -> Iterator[str]:
    """Yield the ids of the conversations that runs have asked for."""
    if plan := read_plan(folder):
        for prompt_id in prompt_ids(folder, plan.planned):
            for sample in range(plan.samples):
                yield conversation_id(prompt_id, sample)


def damaged(what: object, unknown: str) -> PipelineError:
    return PipelineError(
        f"{what} is damaged or missing, so it is not known {unknown}. "
        "Write it again: repeat your `run` command with --plan-only."
    )


def current_plan(folder: Path, dataset: Dataset, gate: Gate) -> Plan | None:
    """Return the frozen plan, or None if it is damaged, too short or stale. The source need not exist any more."""
    plan = read_plan(folder)
    if not plan or _why_stale(plan, dataset, gate) or not plan.is_long_enough(dataset.count):
        return None
    return plan if _is_intact(folder, plan) else None


def changes(folder: Path, dataset: Dataset, gate: Gate) -> list[str]:
    """Return a sentence for each setting that has changed since the last run, saying what follows from the change."""
    plan = read_plan(folder)
    if not plan:
        return []
    said = []
    if found := _why_stale(plan, dataset, gate):
        said.append(
            f"Since the last run, {'; '.join(found)}. The plan is drawn again. Stored rows stay, and only "
            "prompts that have none are generated."
        )
    counts = f"`count` was {plan.count or 'all'} and is now {dataset.count or 'all'}"
    before, now = min(plan.size, plan.count or plan.size), plan.wanted(dataset, None)
    if not plan.is_long_enough(dataset.count):
        said.append(f"{counts}. The source is read again, and only the added prompts are generated.")
    elif now > before:
        said.append(f"{counts}. Only the added prompts are generated.")
    elif now < before:
        said.append(f"{counts}. Prompts beyond it are not generated, and those already stored stay.")
    samples = f"`samples` was {plan.samples} and is now {dataset.samples}"
    if dataset.samples > plan.samples:
        said.append(f"{samples}. Only the added samples are generated.")
    elif dataset.samples < plan.samples:
        said.append(f"{samples}. Further samples are not generated, and those already stored stay.")
    return said


def freeze(
    folder: Path,
    dataset: Dataset,
    lines: Iterable[bytes],
    census: Callable[[], dict[str, Any]],
    barred: Callable[[], Collection[str]] = tuple,
    exclusions: Sequence[str] = (),
) -> Plan:
    """Write the plan. Call this under `planning`. `census` and `barred` are called once the lines have been read."""
    before = read_plan(folder)
    # Note the files' sizes and times before reading them, so that a file which changes meanwhile makes the plan stale.
    stamps = _stamps(dataset)
    digest, size, has_tools = xxhash.xxh3_64(), 0, False
    with files.replacing(folder / LINES) as file:
        for line in lines:
            file.write(line)
            digest.update(line)
            size += 1
            has_tools = has_tools or not line.endswith(_NO_TOOLS)
    plan = Plan(
        settings=plan_key(dataset),
        files=stamps,
        size=size,
        planned=min(before.planned, size) if before else 0,
        whole_source=dataset.count is None or size < dataset.count,
        has_tools=has_tools,
        xxh3=digest.hexdigest(),
        census=census(),
        version=VERSION,
        samples=before.samples if before else 1,
        count=dataset.count,
        exclusions=list(exclusions),
        keep_secrets=dataset.keep_secrets,
        barred=sorted(barred()),
    )
    _write_header(folder, plan)
    return plan


def barred_lines(folder: Path, plan: Plan, gate: Gate) -> dict[str, Barred]:
    """Return why the gate bars some prompts of a plan that was drawn without it, by prompt id."""
    if plan.has_passed(gate):
        return {}
    content_only = replace(gate, removed=Removed())  # `remove` has taken its prompts out of the plan already
    bars = ((one.id, content_only.bars_prompt(folder.name, one)) for one in map(decode, read_lines(folder, None)))
    return {prompt_id: bar.reason for prompt_id, bar in bars if bar}


def screen(folder: Path, gate: Gate) -> dict[str, Barred]:
    """Take the prompts that the gate bars out of a plan that stays in use, and return them. This needs no source."""
    with planning(folder):
        plan = read_plan(folder)
        if not plan or plan.has_passed(gate):
            return {}
        barred = barred_lines(folder, plan, gate)
        _write_header(folder, replace(plan, barred=sorted({*plan.barred, *barred})))
        erase_prompts(folder, barred)
        plan = read_plan(folder) or plan
        keep_secrets = gate.keep_secrets and plan.keep_secrets is not False
        _write_header(folder, replace(plan, exclusions=gate.digests, keep_secrets=keep_secrets))
    return barred


def describe_screening(barred: Mapping[str, Barred]) -> list[str]:
    return [f"{count:,} planned prompts are skipped: {reason}." for reason, count in Counter(barred.values()).items()]


def ask_for(folder: Path, dataset: Dataset, limit: int | None) -> None:
    """Record how much of the plan counts as planned: the highest --limit so far, up to `count`, times `samples`."""
    with planning(folder):
        if plan := read_plan(folder):
            highest = max(plan.planned, plan.wanted(dataset, limit))
            planned = min(highest, plan.wanted(dataset, None))
            check_samples(dataset, planned)
            asked = replace(plan, planned=planned, samples=dataset.samples, count=dataset.count)
            if asked != plan:
                _write_header(folder, asked)


def check_samples(dataset: Dataset, prompts: int) -> None:
    if dataset.samples > 1 and dataset.samples * prompts > MOST_CONVERSATIONS:
        raise UsageError(
            f"{dataset.samples:,} samples of each prompt would give {dataset.name} more than {MOST_CONVERSATIONS:,} "
            "conversations, which is the limit. Lower --samples (`samples`) or `count`."
        )


def erase_prompts(folder: Path, ids: Container[str]) -> None:
    """Replace these prompts with placeholders, and remove the header's quotations from excluded prompts.

    The header is written before the new lines take the place of the old lines. If the process is killed in between,
    repeating the call writes the same lines, which then match the header. A damaged plan keeps its old checksum, and so
    it still counts as damaged.
    """
    before, after = xxhash.xxh3_64(), xxhash.xxh3_64()
    has_any = any(one in ids for one in prompt_ids(folder))
    if has_any:
        with files.writing_temporary(folder / LINES) as file:
            for line in _every_line(folder):
                kept = line[: _ID.stop] + _PLACEHOLDER_END if id_of(line) in ids else line
                file.write(kept)
                before.update(line)
                after.update(kept)
    if plan := read_plan(folder):
        erased = replace(plan, census={key: value for key, value in plan.census.items() if key != "examples"})
        if plan.xxh3 == before.hexdigest():
            erased = replace(erased, xxh3=after.hexdigest())
        if has_any or plan.census.get("examples"):
            _write_header(folder, erased)
    if has_any:
        files.publish(folder / LINES)


def _write_header(folder: Path, plan: Plan) -> None:
    files.write_json(folder / HEADER, files.with_checksum(vars(plan)))


def differences(plan: Plan, dataset: Dataset) -> list[str]:
    """Return how the settings, files or readers differ from the plan's. A source that is gone is no difference."""
    before, now = plan.settings, settings_known_to(plan.version, plan_key(dataset))
    if before != now:
        names = [name for name in before | now if before.get(name) != now.get(name)]
        return [_change(name, before.get(name), now.get(name)) for name in names]
    if not (stamps := _stamps(dataset)):
        return []
    if stamps != plan.files:
        return ["the source's files have changed"]
    return corrections_since(plan.census.get("readers", {}))


def _why_stale(plan: Plan, dataset: Dataset, gate: Gate) -> list[str]:
    """Return the reasons why the plan must be drawn again from its source.

    A new exclusion does not force a source to be downloaded again, because `screen` can take the barred prompts out of
    the plan. The plan is drawn again, and so filled up to `count`, only if the source is local or if the job itself
    names the exclusion.
    """
    found = differences(plan, dataset)
    if not set(plan.exclusions) <= set(gate.digests):
        found.append("an exclusion has been lifted")
    if gate.keep_secrets and plan.keep_secrets is False:
        found.append("--keep-secrets has been turned on")
    named = {storable(source) for source in dataset.exclude} if plan.keep_secrets is not None else set()
    added = [one.source for one in gate.exclusions if one.digest not in plan.exclusions]
    if added and (named.intersection(added) or _stamps(dataset)):
        found.append(f"the prompts of {', '.join(dict.fromkeys(added))} have been excluded")
    return found


def _change(name: str, *settings: Any) -> str:
    before, now = ("not set" if setting is None else repr(setting) for setting in settings)
    return "`system` has changed" if name == "system" else f"`{name}` was {before} and is now {now}"


def _stamps(dataset: Dataset) -> Stamps:
    try:
        paths = [] if is_on_hub(dataset) else local_files(dataset)
    except UsageError:  # the split, the subset or the data_files are not in the folder
        return []
    return [[ascii(path.name), path.stat().st_size, path.stat().st_mtime_ns] for path in paths]


def is_damaged(folder: Path) -> bool:
    """Return whether the plan is damaged. A dataset that has no plan at all, as after `ingest`, is not damaged."""
    plan = read_plan(folder)
    return not _is_intact(folder, plan) if plan else files.exists(folder / HEADER) or files.exists(folder / LINES)


def _is_intact(folder: Path, plan: Plan) -> bool:
    if not files.exists(folder / LINES):
        return False
    digest = xxhash.xxh3_64()
    with (folder / LINES).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest() == plan.xxh3
