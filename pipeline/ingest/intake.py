"""Take another tool's good rows into OUT, through the same conversation logic, rules and writer as `run`."""

import asyncio
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import orjson

from pipeline.client.probe.model_identity import template_request
from pipeline.client.rendering import Renderer
from pipeline.core.config import Dataset
from pipeline.core.conversation import Conversation
from pipeline.core.errors import UsageError
from pipeline.core.identity import Identity, names_match
from pipeline.core.records import Origin, Prompt, Reason, Row, Share, conversation_id
from pipeline.core.text import storable
from pipeline.ingest.retokenize import Retokenizer
from pipeline.planning import exclusion
from pipeline.rules import checks
from pipeline.sources.transcript import Unusable
from pipeline.store.attribution import Source, note_source
from pipeline.store.gate import Barred, gate_for_prompts
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder, all_folders
from pipeline.store.opening import claim_out
from pipeline.store.quarantine import mend
from pipeline.store.recording import check_modes, note_config, update_settings
from pipeline.store.schema import to_record
from pipeline.store.settings import SETTINGS, Settings
from pipeline.store.writer import Writer
from pipeline.validate.audit import Auditor, Flaw
from pipeline.validate.foreign_rows import ForeignRow, PromptReader

BATCH = 64  # this many rows are written with one fsync


@dataclass(frozen=True)
class Destination:
    """Where the rows go, and which model wrote them."""

    out: Path
    dataset: Dataset
    tokenizer: str
    model: str | None
    accept_changes: bool

    @property
    def name(self) -> str:
        """Return the model's name.

        If the name comes from a tokenizer's folder, only the last part of the path is used. The name appears in an
        export's dataset card, which may be published.
        """
        folder = Path(self.tokenizer)
        return self.model or (folder.resolve().name if folder.is_dir() else self.tokenizer)


@dataclass
class Taken:
    """What an ingest has stored, and how many conversations it has left out."""

    model: str = ""
    conversations: int = 0
    rows: int = 0
    already_there: int = 0
    barred: Counter[Barred] = field(default_factory=Counter)


class _Refused(Exception):
    """A row cannot be ingested, for the reason in `problem`."""

    def __init__(self, problem: str) -> None:
        self.problem = problem


class Intake:
    def __init__(self, target: Destination, renderer: Renderer, auditor: Auditor) -> None:
        self.taken = Taken()
        self._target = target
        self._auditor = auditor
        self._folder = Folder(target.out, target.dataset.name)
        self._prompts = PromptReader(target.dataset)
        self._retokenizer = Retokenizer(renderer, target.dataset.generation)
        self._template, _ = renderer.render(template_request())
        self._names: list[str | None] = []  # the names by which a row's `model` column may refer to the model

    async def run(self) -> None:
        target = self._target
        change = exclusion.read_change(target.out, target.dataset.exclude)
        claim_out(target.out, [target.dataset.name])
        check_modes(target.out, [target.dataset], target.accept_changes)
        writer = await Writer.open(self._folder, Share())
        try:
            update_settings(target.out, self._admit)
            mend(self._folder, writer.shard_rows)
            exclusion.remember(target.out, change)
            batch: list[Row] = []
            for rows in self._new_conversations(writer):
                batch += rows
                if len(batch) >= BATCH:
                    await asyncio.gather(*map(writer.add, batch))
                    batch = []
            await asyncio.gather(*map(writer.add, batch))
        finally:
            await writer.close()
        self._auditor.finish()

    def _admit(self, settings: Settings) -> None:
        """Check that the tokenizer and the model's name match those of OUT, and record them and the source in OUT."""
        target = self._target
        known = [Identity(**identity) for identity in settings.identities]
        same_template = [identity for identity in known if identity.template in ([], self._template)]  # a log has none
        same = [identity for identity in same_template if names_match(target.name, *_names(identity))]
        if not same:
            if not target.accept_changes:
                self._refuse_unless_new(known, same_template)
            same = [Identity(target.name, None, self._template, provisional=True)]
            settings.identities.append(asdict(same[0]))
        self.taken.model = same[0].model
        self._names = [target.name, *settings.models, *_names(same[0])]
        settings.models = sorted({*settings.models, self.taken.model})
        if not settings.reasoning or target.accept_changes:
            settings.reasoning = list(dict.fromkeys([*settings.reasoning, target.dataset.generation.reasoning]))
        about = settings.datasets.setdefault(target.dataset.name, {"generations": []})
        names = ", ".join(storable(audit.path.name) for audit in self._auditor.audits)
        note_source(about, Source(names, target.dataset.licence), Origin.RETOKENIZED)
        note_config(about, target.dataset)

    def _refuse_unless_new(self, known: list[Identity], same_template: list[Identity]) -> None:
        """Raise UsageError if OUT already belongs to a model, so that rows of two models do not mix."""
        target = self._target
        if same_template:
            model = same_template[0].model
            raise UsageError(
                f"{target.out} holds rows of {model}, and these would be rows of {target.name}. That data must not "
                f"mix: use another --out. If {model} wrote them, pass --model {shlex.quote(model)}."
            )
        if known:
            raise UsageError(
                f"{target.out} holds {known[0].model}, whose chat template or tokenizer differs from that of "
                f"--tokenizer {target.tokenizer}: the same conversation gives other token ids. That data must not "
                "mix: check --tokenizer, or use another --out. To add the rows all the same, pass --accept-changes."
            )
        if any(folder.has_rows() for folder in all_folders(target.out)):
            raise UsageError(
                f"{target.out / SETTINGS} is missing or damaged, so nothing shows which model made the data there. "
                "Mend that first, with `run --accept-changes`."
            )

    def _new_conversations(self, writer: Writer) -> Iterator[list[Row]]:
        """Yield the rows of each good conversation that OUT does not have yet."""
        inventory = take_inventory(self._folder)
        stored, gate = set(inventory.done), gate_for_prompts(self._folder.out, self._target.dataset.keep_secrets)
        for audit, foreign in self._auditor.rows():
            try:
                prompt = self._prompt_of(foreign)
                prompt_id, sample = foreign.exported_as or (prompt.id, 0)
                key = conversation_id(prompt_id, sample)
                begun = inventory.unfinished.get(key, [])
                if key in stored or any(turn["origin"] != Origin.RETOKENIZED for turn in begun):
                    self.taken.already_there += 1
                    continue
                bar = gate.bars_prompt(self._folder.name, replace(prompt, id=prompt_id))
                rows = [] if bar else list(self._rows(foreign, prompt, prompt_id, sample))
                if bar := bar or gate.bars_rows([to_record(row) for row in rows]):
                    self.taken.barred[bar.reason] += 1
                    continue
            except _Refused as refused:
                self._auditor.note(audit, foreign, refused.problem)
                continue
            if begun:  # an earlier ingest was killed within this conversation
                writer.resume(begun)
            stored.add(key)
            self.taken.conversations += 1
            self.taken.rows += len(rows)
            yield rows

    def _prompt_of(self, foreign: ForeignRow) -> Prompt:
        """Return a row's prompt, or raise _Refused if the row fails a check that needs no token ids."""
        target = self._target
        if problem := self._auditor.problem_of(foreign):
            raise _Refused(problem)
        model = foreign.source.get("model")
        if isinstance(model, str) and not (target.accept_changes or _may_be(model, self._names)):
            raise _Refused(Flaw.OTHER_MODEL)
        try:
            reading = self._prompts.read(foreign)
        except Unusable:
            raise _Refused(Flaw.NO_PROMPT) from None
        if not foreign.is_conversation and len(reading.prompt.exchanges) > 1:
            raise _Refused(Flaw.UNCLEAR_TURNS)
        return reading.prompt

    def _rows(self, foreign: ForeignRow, prompt: Prompt, prompt_id: str, sample: int) -> Iterator[Row]:
        """Yield a row with token ids for each reply of `foreign`, or raise _Refused if a reply is bad."""
        dataset = self._target.dataset
        conversation = Conversation(prompt, max_turns=len(foreign.replies))
        ending = None
        for turn, reply in enumerate(foreign.replies):
            if ending or reply.question not in (None, conversation.history[-1]["content"]):
                raise _Refused(Flaw.UNCLEAR_TURNS)
            if reply.cut and (reply.tool_calls or dataset.generation.on_truncation == "drop"):
                raise _Refused(Reason.TRUNCATED)
            try:
                (reply.reasoning + reply.content).encode()  # this raises for a lone surrogate, which cannot be stored
                completion = self._retokenizer.completion(conversation.history, prompt.tools, reply)
            except Exception:  # a template may raise anything
                raise _Refused(Flaw.NOT_RENDERED) from None
            if reason := checks.check(completion, checks.prompt_text(conversation.history)):
                raise _Refused(reason)
            new_messages = orjson.dumps(conversation.new_messages).decode()
            ending = conversation.advance(completion)
            yield Row(
                dataset=dataset.name,
                prompt_id=prompt_id,
                turn=turn,
                new_messages=new_messages,
                completion=completion,
                ending=ending,
                model=self.taken.model,
                server="ingest",
                created_ms=time.time_ns() // 1_000_000,
                sample=sample,
                origin=Origin.RETOKENIZED,
            )


def _names(identity: Identity) -> tuple[str, str | None]:
    return identity.model, identity.model_path


def _may_be(name: str, names: list[str | None]) -> bool:
    """Return whether a row's `model` may be the model that has these names.

    "default" fits any model, because SGLang's examples send that name and the server echoes it.
    """
    return name.strip() in ("", "default") or names_match(name.strip(), *names)
