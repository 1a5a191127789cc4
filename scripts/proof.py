"""Train a general drafter on a CPU, fine-tune it on other traffic, and compare the two drafters on real SGLang.

With no flags it uses the toy model, and takes minutes. It then also trains and serves a drafter of each other kind, and
exits 1 if a check of any served drafter fails. With --conversations it uses a small real model, takes hours, and gives
the learning curve.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments, real


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--conversations", type=Path, nargs="+", metavar="FILE", help="general prompts, in OpenAI or ShareGPT JSONL")
    add("--model", metavar="NAME", help=f"with --conversations: a Hub id or a folder (default: {real.SMOLLM2})")
    add("--work", type=Path, metavar="DIR", help="keep every stage and the report here; the same command resumes")
    add("--draft-vocab-size", type=int, metavar="N", help="default: 256 for the toy model, and 8192 for a real model")
    add("--base-url", metavar="URL", help="generate on this server, which has the model and no drafter")
    return parser


def _report(result: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of the table of acceptance lengths, and then the learning curve."""
    from pipeline.measure.results import Results

    for prompts in ("traffic", "general"):
        drafters = {name: Results(**found[prompts]) for name, found in result["drafters"].items() if prompts in found}
        if drafters:
            yield f"Acceptance length on held-out {prompts} prompts, and the difference from `general`:"
        for name, found in drafters.items():
            export = found.drafter.training.export
            assert export and found.interval
            figure = "{:.3f} ({:.3f} to {:.3f})".format(found.accept_length, *found.interval)
            yield f"  {name:11}{export.loss_tokens:8,} loss tokens  {figure}  {found.against or ''}"
    yield from result["curve"].splitlines()[1:]


def _checks(result: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    """Yield, for each check of the toy experiment, whether it passed and a sentence that describes it."""
    gain = result["drafters"]["tuned-100"]["traffic"]["against"]
    yield gain["interval"][0] > 0, "the fine-tuned drafter is accepted more than the general one"
    for kind, found in result["kinds"].items():
        yield from ((holds, f"{kind}: {what}") for holds, what in _checks_of_a_kind(found))


def _checks_of_a_kind(found: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    drafts, round_trip = found["drafts"], found["round_trip"]
    same, asked = drafts["same_as_without_drafter"], drafts["replies"]
    yield same == asked, f"{same} of {asked} greedy replies equal those with no drafter"
    measured, counted = found["traffic"]["accept_length"], found["server_accept_length"]
    yield abs(measured / counted - 1) <= 0.01, f"`measure` says {measured:.3f}, and the server's total {counted:.3f}"
    for fault, matches in drafts["matches"].items():
        said = f"{matches} of {asked} replies accept the drafts that speculators' model predicts"
        yield (matches == asked, said) if fault == "none" else (matches < asked, f"with a fault in {fault}, {said}")
    yield round_trip["same_tensors"], "--from-drafter, no training step and `convert` give the same tensors"
    same, asked = round_trip["same_drafts"], round_trip["replies"]
    yield same == asked, f"that drafter has the same drafts accepted in {same} of {asked} replies"


def main(argv: Sequence[str] | None = None) -> int:
    from lab.proof.experiment import real_model, toy
    from lab.proof.stages import Proof

    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.model and not flags.conversations:
        parser.error("--model needs --conversations FILE...")
    if why := environments.unsupported():
        raise SystemExit(why)
    experiment = real_model(flags.model or real.SMOLLM2, flags.conversations) if flags.conversations else toy()
    experiment = replace(experiment, draft_vocab_size=flags.draft_vocab_size or experiment.draft_vocab_size)
    with tempfile.TemporaryDirectory() as temporary:
        result = Proof(experiment, flags.work or Path(temporary), flags.base_url).run()
    checks = list(_checks(result)) if experiment.is_toy else []
    print("\n".join([*_report(result), *(f"{'ok' if holds else 'FAILED':8}{what}" for holds, what in checks)]))
    return 0 if all(holds for holds, _ in checks) else 1


if __name__ == "__main__":
    _parser().parse_args()  # so that --help installs nothing
    environments.enter_product()
    sys.exit(main())
