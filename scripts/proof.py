"""Train a general drafter on a CPU, log the traffic that real SGLang serves with it, and fine-tune it on that log.

With no flags it uses the toy model, and takes minutes. It then also trains and serves a drafter of each other kind, and
exits 1 if a check of any served drafter fails. With --conversations it uses a small real model, and takes over an hour.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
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
    add("--draft-vocab-size", type=int, default=256, metavar="N", help="of the toy EAGLE-3 drafter (default: 256)")
    add("--base-url", metavar="URL", help="generate on this server, which has the model and no drafter")
    return parser


def _report(result: dict[str, Any]) -> Iterator[str]:
    """Yield the report of the fine-tuning, and what it has cost on general prompts."""
    from pipeline.measure.results import Results

    yield result["tuned"]["report"]
    if "cost" in result:
        found = Results(**result["cost"])
        yield f"On held-out general prompts, the acceptance length is now {found.accept_length:.3f}: {found.against}."


def _checks(result: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    """Yield, for each check of the toy experiment, whether it passed and a sentence that describes it."""
    yield (
        result["tuned"]["measured"]["against"]["verdict"] == "better",
        "the fine-tuned drafter is accepted more than the general one",
    )
    for kind, found in result["kinds"].items():
        yield from ((holds, f"{kind}: {what}") for holds, what in _checks_of_a_kind(found))


def _checks_of_a_kind(found: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    drafts, round_trip = found["drafts"], found["round_trip"]
    same, asked = drafts["same_as_without_drafter"], drafts["replies"]
    yield same == asked, f"{same} of {asked} greedy replies equal those with no drafter"
    measured, counted = round_trip["measured"]["accept_length"], round_trip["server_accept_length"]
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
    model, conversations = flags.model or real.SMOLLM2, flags.conversations
    experiment = real_model(model, conversations) if conversations else toy(flags.draft_vocab_size)
    with tempfile.TemporaryDirectory() as temporary:
        result = Proof(experiment, flags.work or Path(temporary), flags.base_url).run()
    checks = list(_checks(result)) if experiment.is_toy else []
    print("\n".join([*_report(result), *(f"{'ok' if holds else 'FAILED':8}{what}" for holds, what in checks)]))
    return 0 if all(holds for holds, _ in checks) else 1


if __name__ == "__main__":
    _parser().parse_args()  # so that --help installs nothing
    environments.enter_product()
    sys.exit(main())
