"""Keep one model, chat template and thinking mode to an OUT, and record what made its data."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from pipeline.config import Dataset
from pipeline.errors import UsageError
from pipeline.generate.job import Job
from pipeline.records import Failure
from pipeline.server.advice import Finding, Problem, of_failure
from pipeline.server.identity import Identity, differences
from pipeline.server.probe import Diagnosis
from pipeline.store.inventory import sealed_tallies
from pipeline.store.layout import Folder, all_folders, changing
from pipeline.store.settings import SETTINGS, Settings, read_settings, write_settings

CURE = "That data must not mix: use another --out. If it is the same model all the same, pass --accept-changes."


class Provenance:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._admitted: set[str] = set()
        self._turn = asyncio.Lock()
        self.started = False  # from here on another model pauses its server, and does not end the run

    def check_modes(self) -> None:
        """Call this before claiming any dataset. An OUT that holds nothing, and that nobody is using, starts afresh."""
        out = self._job.out
        with changing(out):
            settings, folders = read_settings(out), all_folders(out)
            if not any(folder.has_rows() or folder.live_writers() for folder in folders):
                (out / SETTINGS).unlink(missing_ok=True)
                return
        if not settings or self._job.accept_changes:
            return
        for dataset in self._job.datasets:
            recorded = settings.datasets.get(dataset.name, {}).get("generations")
            own = [used["reasoning"] for used in recorded] if recorded and Folder(out, dataset.name).has_rows() else []
            if dataset.generation.reasoning not in (modes := own or settings.reasoning):
                raise UsageError(
                    f"{out} was generated with `reasoning: {modes[0]}`, and {dataset.name} now asks for "
                    f"`reasoning: {dataset.generation.reasoning}`. That data must not mix: use another --out, or pass "
                    "--accept-changes."
                )

    async def admit(self, diagnosis: Diagnosis) -> Finding | None:
        async with self._turn:
            try:
                found = await self._compare(diagnosis)
            except Failure as failure:
                return of_failure(failure)
        if not found:
            self._admitted.add(diagnosis.url)
            return None
        seen = (
            f"does not serve what {', '.join(sorted(self._admitted - {diagnosis.url})) or self._job.out} has: {found}."
        )
        if not self.started:
            raise UsageError(f"{diagnosis.url} {seen}\n{CURE}")
        return Finding(Problem.OTHER_MODEL, seen, CURE)

    async def record(self, dataset: Dataset) -> None:
        """For the data set card."""

        def change(settings: Settings) -> None:
            used = settings.datasets.get(dataset.name, {}).get("generations", [])
            generation = dataset.generation.model_dump(mode="json")
            source = dataset.model_dump(include={"source", "subset", "split", "revision", "licence", "turns"})
            settings.datasets[dataset.name] = {**source, "generations": used + [generation] * (generation not in used)}

        await asyncio.to_thread(self._update, change)

    async def _compare(self, diagnosis: Diagnosis) -> str:
        """What differs from everything that OUT has accepted; nothing, where the server may be used."""
        identity, client = diagnosis.identity, diagnosis.client
        assert identity and client
        known = (await asyncio.to_thread(self._update, lambda settings: self._found(settings, identity))).identities
        found = [await differences(Identity(**other), identity, client) for other in known]
        if not all(found):
            return ""
        if self._job.accept_changes and diagnosis.url not in self._admitted:
            await asyncio.to_thread(self._update, lambda settings: _accept(settings, identity))
            return ""
        return "; ".join(found[0])

    def _found(self, settings: Settings, identity: Identity) -> None:
        """The first server to pass its probe decides what OUT holds."""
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
            modes = [dataset.generation.reasoning for dataset in self._job.datasets]
            settings.reasoning = list(dict.fromkeys([*settings.reasoning, *modes]))

    def _update(self, change: Callable[[Settings], None]) -> Settings:
        with changing(self._job.out):
            settings = read_settings(self._job.out) or Settings()
            before = asdict(settings)
            change(settings)
            if asdict(settings) != before:
                write_settings(self._job.out, settings)
        return settings


def _accept(settings: Settings, identity: Identity) -> None:
    settings.identities.append(asdict(identity))
    settings.models = sorted({*settings.models, identity.model})
