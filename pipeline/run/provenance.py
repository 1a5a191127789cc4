"""Keep different models, chat templates and thinking modes from mixing in an OUT, and record what made the data."""

import asyncio
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.client.probe.advice import Finding, Problem, of_failure
from pipeline.client.probe.diagnosis import Diagnosis
from pipeline.client.probe.model_identity import differences_at
from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.identity import Identity
from pipeline.core.records import Failure, Origin
from pipeline.core.text import storable
from pipeline.rules.redaction import without_credentials
from pipeline.run.job import Job
from pipeline.sources.locating import is_on_hub
from pipeline.store.attribution import Source, note_source
from pipeline.store.inventory import sealed_tallies
from pipeline.store.layout import all_folders
from pipeline.store.recording import note_config, update_settings
from pipeline.store.settings import SETTINGS, Settings

CURE = "That data must not mix: use another --out. If this really is the same model, pass --accept-changes."
log = logging.getLogger(__name__)


def _source_of(dataset: Dataset) -> Source:
    if is_on_hub(dataset):
        return Source(dataset.source, dataset.licence, dataset.subset, dataset.revision)
    return Source(storable(Path(dataset.source).name), dataset.licence, dataset.subset)


class Provenance:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._admitted: set[str] = set()
        self._turn = asyncio.Lock()
        self.started = False  # once true, a server with a different model is paused instead of ending the run

    async def admit(self, diagnosis: Diagnosis) -> Finding | None:
        """Return why this server, which has passed the probe, must not add data to OUT. Return None if it may."""
        async with self._turn:
            try:
                found = await self._compare(diagnosis)
            except Failure as failure:
                return of_failure(failure)
        if not found:
            self._admitted.add(diagnosis.url)
            return None
        holder = ", ".join(sorted(self._admitted - {diagnosis.url})) or self._job.out
        seen = f"does not serve what {holder} has: {found}."
        if not self.started:
            raise UsageError(f"{diagnosis.url} {seen}\n{CURE}")
        return Finding(Problem.OTHER_MODEL, seen, CURE)

    async def record(self, dataset: Dataset) -> None:
        """Record the dataset's source and settings for the card, and warn if the settings have changed."""
        current = {
            "generation": dataset.generation.model_dump(mode="json"),
            "variants": [variant.model_dump(mode="json") for variant in dataset.variants],
        }

        def change(settings: Settings) -> None:
            about = settings.datasets.get(dataset.name, {})
            used = list(about.get("generations", []))
            if used and (changed := _changes(about.get("last") or {"generation": used[-1], "variants": []}, current)):
                log.warning("%s: Since the last run, %s", dataset.name, changed)
            for generation in (each.model_dump(mode="json") for each in dataset.generations):
                if generation not in used:
                    used.append(generation)
            note_source(about, _source_of(dataset), Origin.GENERATED)
            note_config(about, dataset)
            source = dataset.model_dump(include={"source", "subset", "split", "revision", "licence", "turns"})
            settings.datasets[dataset.name] = {**about, **source, "generations": used, "last": current}

        await asyncio.to_thread(update_settings, self._job.out, change)

    async def _compare(self, diagnosis: Diagnosis) -> str:
        """Return how the server differs from the models that OUT has accepted, or "" if the server may be used."""
        assert diagnosis.capabilities
        identity, route = diagnosis.capabilities.identity, diagnosis.capabilities.client.route
        known = (
            await asyncio.to_thread(update_settings, self._job.out, lambda settings: self._start(settings, identity))
        ).identities
        found = [await differences_at(route, Identity(**other), identity) for other in known]
        if not all(found):
            await asyncio.to_thread(
                update_settings, self._job.out, lambda settings: _complete(settings, found.index([]), identity)
            )
            return ""
        if self._job.accept_changes and diagnosis.url not in self._admitted:
            await asyncio.to_thread(update_settings, self._job.out, lambda settings: _accept(settings, identity))
            return ""
        return "; ".join(found[0])

    def _start(self, settings: Settings, identity: Identity) -> None:
        """Record the model and the thinking modes, if OUT has none yet. With --accept-changes, add new modes too.

        The first server that passes its probe thereby decides which model OUT holds.
        """
        if not settings.identities:
            folders = [folder for folder in all_folders(self._job.out) if folder.has_rows()]
            if folders and not (self._job.accept_changes or self.started):
                raise UsageError(
                    f"{self._job.out / SETTINGS} is missing or damaged, so nothing shows which model made the data "
                    "there. If this server has that model, pass --accept-changes."
                )
            settings.models = sorted({m for folder in folders for t in sealed_tallies(folder) for m in t.models})
            _accept(settings, identity)
        if not settings.reasoning or self._job.accept_changes:
            modes = [each.reasoning for dataset in self._job.datasets for each in dataset.generations]
            settings.reasoning = list(dict.fromkeys([*settings.reasoning, *modes]))


def _accept(settings: Settings, identity: Identity) -> None:
    settings.identities.append(asdict(identity))
    settings.models = sorted({*settings.models, identity.model})


def _complete(settings: Settings, index: int, identity: Identity) -> None:
    """Fill in what the stored identity at `index` lacks from the matching server, so that a later change is noticed.

    An identity that `ingest` stored has only a template and a name. An identity from format 1 has no weight version.
    """
    for known in settings.identities[index : index + 1]:
        if known.get("provisional"):
            known.update(asdict(identity))
            settings.models = sorted({*settings.models, identity.model})
        known["weight_version"] = known.get("weight_version") or identity.weight_version


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Return a message that names the changed settings and their consequences, or "" if nothing has changed."""
    old, new = before["generation"], now["generation"]
    changed = [key for key in new if old.get(key, new[key]) != new[key]]
    old, new = without_credentials(old), without_credentials(new)
    said = [f"{key} has changed from {old[key]} to {new[key]}" for key in changed]
    if _own_settings(before) != _own_settings(now):
        said.append("the variants have changed")
    if not said:
        return ""
    then = "Stored rows stay as they are, and each row records its own sampling."
    if set(changed) & {"temperature", "top_p", "extra_body"}:
        then += " Unfinished replies start again."
    if new["max_tokens"] > old.get("max_tokens", new["max_tokens"]):
        then += " To continue the truncated replies, add --redo truncated."
    return f"{'; '.join(said)}. {then}"


def _own_settings(recorded: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
    """Return each variant's share, with the settings in which the variant differs from its dataset."""
    base = recorded["generation"]
    return [
        (variant["share"], {key: value for key, value in variant["generation"].items() if base.get(key) != value})
        for variant in recorded["variants"]
    ]
