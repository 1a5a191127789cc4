"""The whole loop on a CPU: generate on real SGLang, export, `speculators train`, convert, serve and measure.

With no flags it uses the toy model, and takes minutes. With --conversations it uses a small real model, and compares
our rows with the files' own answers. It exits 1 if a check of the served drafter fails.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lab import environments, real


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--conversations", type=Path, nargs="+", metavar="FILE", help="JSONL in OpenAI or ShareGPT form, with answers")
    add("--model", metavar="NAME", help=f"with --conversations: a Hub id or a folder (default: {real.SMOLLM2})")
    add("--work", type=Path, metavar="DIR", help="keep every stage here; the same command again is the resume")
    add("--holdout", type=int, metavar="N", help="prompts of each dataset (default: 20 for the toy, else 25)")
    add("--epochs", type=int, metavar="N", help="default: 2 for the toy, else 4")
    add("--no-control", action="store_true", help="train no drafter on rendered text to compare with")
    add("--base-url", metavar="URL", help="generate on this server, which has the model and no drafter")
    return parser


def _figure(found: dict[str, Any]) -> str:
    interval = " ({:.3f} to {:.3f})".format(*found["interval"]) if found["interval"] else ""
    return f"{found['accept_length']:.3f}{interval}"


def _report(result: dict[str, Any], control: str) -> Iterator[str]:
    names = {"ours": "the stored ids", "control": control, "random": "nothing (random weights)"}
    yield f"Trained with: {result['command']}\nAcceptance length, with its 95% interval:"
    for arm, measured in result["drafters"].items():
        tokens = f" ({result['loss_tokens'][arm]:,} loss tokens)" if arm in result["loss_tokens"] else ""
        yield f"  trained on {names[arm]}{tokens}: {_figure(measured)} over {measured['replies']} replies"
        for name, found in {**measured["datasets"], **measured["parts"]}.items():
            yield f"    {name}: {_figure(found)}"
    for arm, (gap, margin) in result["ours_minus"].items():
        yield f"Prompt by prompt, the stored ids against {names[arm]}: {gap:+.3f}, margin {margin:.3f}"


def _checks(result: dict[str, Any]) -> Iterator[tuple[bool, str]]:
    ours, drafts = result["drafters"]["ours"], result["drafts"]
    gap, margin = result["ours_minus"]["random"]
    yield gap > margin, "the drafter is accepted more than a random one"
    same, asked = ours["same_as_without_drafter"], ours["asked"]
    yield same == asked, f"{same} of {asked} greedy replies equal those with no drafter"
    measured, counted = ours["accept_length"], ours["server_accept_length"]
    yield abs(measured / counted - 1) <= 0.01, f"`measure` says {measured:.3f}, and the server's total {counted:.3f}"
    for fault, matches in drafts["matches"].items():
        said = f"{matches} of {drafts['replies']} replies accept the drafts that speculators' model predicts"
        is_exact = matches == drafts["replies"]
        yield (is_exact, said) if fault == "none" else (not is_exact, f"with a fault in {fault}, {said}")


def main(argv: Sequence[str] | None = None) -> int:
    from lab.proof.experiment import real_model, toy
    from lab.proof.stages import Proof

    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.model and not flags.conversations:
        parser.error("--model needs --conversations FILE...")
    if any(number is not None and number < 1 for number in (flags.holdout, flags.epochs)):
        parser.error("--holdout and --epochs must be 1 or more")
    if why := environments.unsupported():
        raise SystemExit(why)
    experiment = real_model(flags.model or real.SMOLLM2, flags.conversations) if flags.conversations else toy()
    with tempfile.TemporaryDirectory() as temporary:
        proof = Proof(experiment.resized(flags.holdout, flags.epochs), flags.work or Path(temporary), flags.base_url)
        result = proof.run(("ours", "random") if flags.no_control else ("ours", "control", "random"))
    print("\n".join(_report(result, "the sources' answers" if flags.conversations else "the text, rendered again")))
    checks = list(_checks(result))
    print("\n".join(f"{'ok' if holds else 'FAILED':8}{what}" for holds, what in checks))
    return 0 if all(holds for holds, _ in checks) else 1


if __name__ == "__main__":
    _parser().parse_args()  # so that --help installs nothing
    environments.enter_product()
    sys.exit(main())
