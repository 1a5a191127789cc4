"""Which drafter an export is for: a new one of some kind, or one to fine-tune. A choice that cannot work is refused.

These checks come before any row is read, because a mistake would otherwise show only after days of training.
"""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.errors import UsageError
from pipeline.core.families import family_of
from pipeline.core.identity import names_match
from pipeline.core.text import one_line
from pipeline.drafters.checkpoint import DEFAULT_KIND, kind_named, why_not_servable
from pipeline.drafters.interface import Checkpoint, Recipe
from pipeline.drafters.target import TargetModel
from pipeline.drafters.warm_start import WarmStart, load_warm_start

DRAFT_VOCAB_SIZE = 32000
_VERSION = r"\d+(?:\.\d+)*"


@dataclass(frozen=True)
class DrafterChoice:
    recipe: Recipe  # how speculators is to train the drafter
    draft_vocab_size: int | None  # None if the drafter uses the model's whole vocabulary
    warm_start: WarmStart | None


def choose_drafter(
    flags: Namespace, target: TargetModel, target_vocab_size: int | None, served_names: Sequence[str]
) -> DrafterChoice:
    """Return the drafter that --from-drafter, --drafter-kind and --draft-vocab-size describe."""
    kind = kind_named(flags.drafter_kind) if flags.drafter_kind is not None else None
    if flags.format != "speculators" and (flags.from_drafter or kind not in (None, DEFAULT_KIND)):
        flag = "--from-drafter" if flags.from_drafter else f"--drafter-kind {flags.drafter_kind}"
        raise UsageError(f"{flag} prepares a training with speculators. Leave out --format {flags.format}.")

    def check(drafter: Checkpoint) -> None:
        if kind and type(drafter) is not kind:
            raise UsageError(f"{flags.from_drafter} is of the kind {drafter.KIND}. Leave out --drafter-kind.")
        if not flags.force:
            _require_servable(type(drafter), target)
            _require_same_model(flags.from_drafter, drafter.notes.target, target, served_names)

    if flags.from_drafter is not None:
        warm_start = load_warm_start(flags.from_drafter, target, check)
        size = len(warm_start.vocabulary) if warm_start.kind.HAS_OWN_VOCABULARY else None
        return DrafterChoice(warm_start.recipe, size, warm_start)
    new = kind or DEFAULT_KIND
    if not flags.force and flags.format != "messages":  # that format is for no drafter in particular
        _require_servable(new, target)
    size = _draft_vocab_size(new, flags.draft_vocab_size, target_vocab_size)
    return DrafterChoice(new.recipe_for_new(target, size), size, None)


def _draft_vocab_size(kind: type[Checkpoint], asked: int | None, target_size: int | None) -> int | None:
    if not kind.HAS_OWN_VOCABULARY:
        if asked:
            raise UsageError(
                f"SGLang serves a {kind.KIND} drafter with the model's whole vocabulary. Leave out --draft-vocab-size."
            )
        return None
    size = asked or min(DRAFT_VOCAB_SIZE, target_size or DRAFT_VOCAB_SIZE)
    if target_size and size > target_size:
        raise UsageError(f"--draft-vocab-size {size} is larger than the model's vocabulary of {target_size}. Lower it.")
    return size


def _require_servable(kind: type[Checkpoint], target: TargetModel) -> None:
    if why := why_not_servable(kind, target):
        raise UsageError(f"{why}\nIf you will serve the drafter in another way, pass --force. Nothing was written.")


def _require_same_model(name: str, made_for: str | None, target: TargetModel, served_names: Sequence[str]) -> None:
    """Refuse a drafter whose config names another model. If the config names none, the drafter's own name is read.

    The sizes cannot show this mistake, because two versions of a model often have the same sizes.
    """
    # A server can be given any name, so those names count only if the path says nothing about the model.
    ours = [target.path] if family_of(target.path) else [target.path, *served_names]
    if made_for and not (names_match(made_for, *ours) or any(names_match(one, made_for) for one in ours)):
        sign = f"Its config names the model {one_line(made_for)}"
    elif not made_for and (version := _other_version(name, ours)):
        sign = f"Its name says {one_line(version)}"
    else:
        return
    raise UsageError(
        f"The drafter {one_line(name)} seems to be for another model. {sign}, and the rows are from "
        f"{one_line(target.path)}. A drafter reads its own model's hidden states, so another model's drafter is a poor "
        "start.\nName a drafter for this model. If the model is the same, or you want to adapt this drafter to it, "
        "pass --force. Nothing was written."
    )


def _other_version(drafter: str, models: Sequence[str]) -> str | None:
    """Return "kimi-k2.5" for the drafter z-lab/Kimi-K2.5-DFlash if the model is Kimi-K2.6, or None if they agree."""
    drafter, other = drafter.rstrip("/").rpartition("/")[2].lower(), None
    for model in models:
        if ours := re.match(rf"(\D{{3,}})({_VERSION})", model.rstrip("/").rpartition("/")[2].lower()):
            theirs = re.search(rf"{re.escape(ours[1])}({_VERSION})", drafter)
            if theirs and theirs[1].replace(".", "") == ours[2].replace(".", ""):
                return None
            other = other or (theirs and theirs[0])
    return other
