"""`remove`: erase prompts from every file of OUT, and keep them out of later plans.

The hashes of the prompts are first written to removing.json. While that file exists, every other command refuses OUT,
and any `remove --yes` finishes the work. So after a kill, nobody uses a half-erased OUT.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.records import Exchange, Origin, Prompt
from pipeline.planning import plan
from pipeline.planning.choice import Choice, choose, entries
from pipeline.store import layout
from pipeline.store.attempts import ATTEMPTS
from pipeline.store.erasure import Sweep, entries_of_log, logs_of, shards_of, sweep, sweep_log
from pipeline.store.heartbeat import read_beats
from pipeline.store.layout import REMOVING, Folder, all_folders, has_our_name, write_lock
from pipeline.store.older_formats import EXCLUDED_IDS
from pipeline.store.opening import refuse_later_version
from pipeline.store.rejects import DISCARDED, RETRIED
from pipeline.store.removed import Removed, openings, read_removed, write_removed
from pipeline.store.schema import histories, prompt_of
from pipeline.store.settings import upgrade
from pipeline.store.shards import Tally
from pipeline.store.walk import walk_conversations

# Our files that hold only ids, counts and settings.
_WITHOUT_TEXT = {
    *(layout.SETTINGS, layout.STATE, layout.INFO, layout.REMOVED, REMOVING),
    *(plan.HEADER, EXCLUDED_IDS, layout.EXCLUSIONS, layout.HOLDOUT, layout.WITHHELD_LIST, DISCARDED, ATTEMPTS),
}
_OF_RUNS = (".run-", "..run-", ".speed-", "..speed-")  # heartbeats and speeds, and their temporary files


@dataclass
class Removal:
    """What was erased, or would be."""

    prompts: dict[str, set[str]]  # by dataset
    places: dict[str, Counter[str]] = field(default_factory=dict)  # by dataset: rows and lines, by file or folder
    unreadable: set[Path] = field(default_factory=set)
    stranded_replies: int = 0  # unfinished replies whose prompt has left the plan


def remove(folders: Sequence[Folder], choice: Choice, erase: bool) -> Removal:
    """Find the chosen prompts, and erase them if `erase` is set. Returns what was erased, or would be."""
    out = folders[0].out
    refuse_later_version(out)
    if erase:
        _refuse_live_runs(out)
    read_removed(out)  # raises if removed.json is damaged, before anything is changed
    with write_lock(out) if erase else nullcontext():
        # The search holds the lock too. Otherwise it could miss rows that `export --exclude` is moving between shards.
        wanted, unreadable = _to_remove(folders, choice)
        if erase:
            _finish(out)  # another `remove` may have been killed while this command waited for the lock
            write_removed(out, wanted, REMOVING)
        removal = _finish(out) if erase else _sweep(out, wanted, erase=False)
        if choice.matching:
            removal.stranded_replies = sum(_sweep_stranded(folder, erase) for folder in folders)
        removal.unreadable |= {*unreadable, *_unknown_files(out, folders)}
    return removal


def finish(out: Path) -> Removal | None:
    """Finish the removal that was cut short, if there is one."""
    if not files.exists(out / REMOVING):
        return None
    refuse_later_version(out)
    with write_lock(out):
        return _finish(out)


def _finish(out: Path) -> Removal:
    """Erase the prompts that removing.json names, and then delete that file. Call this under `write_lock`."""
    _refuse_live_runs(out)
    wanted = read_removed(out, REMOVING)
    if any(wanted.prompts.values()):
        upgrade(out)
        write_removed(out, read_removed(out) | wanted)
    removal = _sweep(out, wanted, erase=True)
    alive = {beat.path for beat in read_beats(out) if beat.is_alive}  # a run may be waiting for our lock
    for path in set(files.matching(out, ".run-*.json")) - alive:  # a run's last heartbeat may quote a prompt
        path.unlink()
        path.with_suffix(".lock").unlink(missing_ok=True)
    (out / REMOVING).unlink(missing_ok=True)
    files.sync_directory(out)
    return removal


def _refuse_live_runs(out: Path) -> None:
    if any(beat.is_alive for beat in read_beats(out)) or any(folder.live_writers() for folder in all_folders(out)):
        raise UsageError(
            f"A run is writing to {out}, and would bring erased rows back. Stop it, run the same command again, and "
            "then resume it. Nothing was changed."
        )


def _to_remove(folders: Sequence[Folder], choice: Choice) -> tuple[Removed, set[Path]]:
    """Return the prompt ids and texts to bar, and the shards that could not be searched.

    A text is barred only if the user chose it, by --matching alone or by id. A superseded prompt, for example, shares
    its texts with the prompt that replaced it, and that prompt must stay.
    """
    chosen = choose(folders, choice, everywhere=True)
    is_by_id = choice == Choice(choice.ids)
    prompts = {folder: set(map(prompt_of, ids)) for folder, ids in chosen.conversations.items()}
    texts = chosen.texts if choice.conditions == 1 else set()
    if is_by_id and (ids := set().union(*prompts.values())):  # the same prompt in another dataset has the same id
        for folder in folders:
            held = (prompt_of(one) for one, _ in entries(folder, True, lambda _: False, set()))
            prompts[folder] |= ids.intersection(held)
            for line in plan.read_lines(folder.path, None):
                if plan.id_of(line) in ids:
                    texts.update(list(openings(plan.decode(line)))[-1:])
            texts.update(_openings_of_sessions(folder, prompts[folder]))
    return Removed({folder.name: ids for folder, ids in prompts.items()}, texts), chosen.unreadable


def _openings_of_sessions(folder: Folder, ids: set[str]) -> Iterator[str]:
    """Yield a fingerprint of the user messages of each branch of these logged sessions.

    A session's id comes from its first request in the log. Once that file of the log is deleted, only the fingerprint
    keeps the session's later requests from being ingested again.
    """
    for stored in walk_conversations(
        folder, ids, needs_shard=lambda tally: tally.logged > 0, on_damage=lambda *_: None
    ):
        if stored.turns[0]["origin"] == Origin.LOGGED:
            chains = [list(openings(Prompt("", (Exchange(tuple(one)),), None))) for one in histories(stored.turns)]
            continued = {opening for chain in chains for opening in chain[:-1]}
            yield from (chain[-1] for chain in chains if chain and chain[-1] not in continued)


def _sweep(out: Path, wanted: Removed, erase: bool) -> Removal:
    removal = Removal(wanted.prompts)
    for name, prompts in wanted.prompts.items():
        folder = Folder(out, name)
        swept = sweep(folder, prompts, erase)
        swept.found[folder.path / plan.LINES] = sum(one in prompts for one in plan.prompt_ids(folder.path))
        if erase:
            plan.erase_prompts(folder.path, prompts)
            _delete_temporary_files(folder)
        if plan.is_damaged(folder.path):
            swept.unreadable.add(folder.path / plan.LINES)
        places = removal.places[name] = Counter()
        for path, number in swept.found.items():
            places += Counter({path.relative_to(folder.path).parts[0]: number})
        removal.unreadable |= swept.unreadable
    return removal


def _sweep_stranded(folder: Folder, erase: bool) -> int:
    """Count the prompts that have an unfinished reply but have left the plan, and with `erase` erase those replies.

    Such a reply holds its prompt only as token ids, which cannot be searched, and no run can continue it.
    """
    planned, stranded = set(plan.prompt_ids(folder.path)), set()
    for path in logs_of(folder):
        of_replies = (prompt_of(name) for name, entry in entries_of_log(path) if "ids" in entry)
        if prompts := set(of_replies) - planned:
            sweep_log(path, prompts, erase, Sweep())
            stranded |= prompts
    return len(stranded)


def _delete_temporary_files(folder: Folder) -> None:
    """Delete our temporary files, which may hold the prompts. A temporary file is never the only copy of a row."""
    for directory in (folder.path, folder.shards, folder.journals, folder.unfinished, folder.quarantine):
        for path in filter(_is_our_temporary_file, files.matching(directory, ".*.tmp")):
            path.unlink()
        if directory.exists():
            files.sync_directory(directory)


def _is_our_temporary_file(path: Path) -> bool:
    name = path.name[1:].removesuffix(".tmp")
    is_ours = has_our_name(path) or name in {*_WITHOUT_TEXT, plan.LINES, "rejects.jsonl", RETRIED}
    return is_ours and path == files.temporary_path(path.with_name(name))


def _unknown_files(out: Path, folders: Sequence[Folder]) -> Iterator[Path]:
    """Yield the files that another program or a person has put in OUT, such as the caches of `datasets`."""
    swept = {path for one in folders for path in (*logs_of(one), *shards_of(one), *one.replaced_files())}
    swept.update(folder.path / plan.LINES for folder in folders)
    not_chosen = {folder.path for folder in all_folders(out) if folder not in folders}
    for top in set(out.iterdir()) - not_chosen:
        for path in top.rglob("*") if top.is_dir() else [top]:
            is_bookkeeping = path.name in _WITHOUT_TEXT or path.name.startswith(_OF_RUNS)
            is_bookkeeping |= has_our_name(path) and path.suffix in (".json", ".lock")
            if (
                not (path in swept or is_bookkeeping or _is_our_temporary_file(path))
                and path.is_file()
                and path.stat().st_size
            ):
                yield path


def first_words(folder: Folder, prompts: set[str]) -> dict[str, str]:
    """Return the first user message of each of these prompts, so that a person can tell which prompts they are."""
    found: dict[str, str] = {}

    def has_a_missing_prompt(tally: Tally) -> bool:
        return not (prompts - found.keys()).isdisjoint(map(prompt_of, tally.prompt_ids))

    for conversation, entry in entries(folder, True, has_a_missing_prompt, set()):
        if (prompt := prompt_of(conversation)) in prompts - found.keys() and (text := _user_text(entry)):
            found[prompt] = text
    return found


def _user_text(entry: dict[str, Any]) -> str | None:
    try:
        messages = entry["exchanges"][0]["messages"] if "exchanges" in entry else orjson.loads(entry["new_messages"])
        return next(message["content"] for message in messages if message["role"] == "user")
    except (LookupError, TypeError, ValueError, StopIteration):
        return entry.get("last_message")
