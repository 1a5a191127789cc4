"""Give each candidate its turn, keep the results, and name the fastest."""

import subprocess
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from lab.processes import answers
from lab.tuning.candidates import Candidate
from lab.tuning.trial import JobFinished, Speed, TrialFailed, measure, run_command, server_url
from pipeline import cli
from pipeline.core import files
from pipeline.core.errors import NoServerError, UsageError
from pipeline.core.text import table

START_MINUTES = 10  # of Kimi-K2.5
UNLIKE_CONTEXTS = 1.3  # the ratio from which two candidates have not done the same kind of work


def search(candidates: Sequence[Candidate], flags: Namespace) -> int:
    if any(word.startswith("--base-url") for word in flags.run):
        raise UsageError("This starts the server itself. Leave --base-url out, and set PORT if need be.")
    if answers(f"{server_url()}/health"):
        raise UsageError(f"A server is running at {server_url()}. Stop it, since each candidate needs the GPUs.")
    results, failures = _read(flags.results), {}
    left = [each for each in candidates if each.launch_line not in results]
    cli.say(
        f"{len(left)} candidates to try, for {flags.minutes:g} minutes each. With {START_MINUTES} minutes for each "
        f"start, that is about {len(left) * (flags.minutes + START_MINUTES):g} minutes. "
        "Only the starts are lost to the job."
    )
    if left and (code := subprocess.run([*run_command(flags.out, flags.run), "--plan-only"], check=False).returncode):
        return code
    for candidate in left:
        cli.say(f"\n{candidate.name}: {candidate.launch_line}")
        log = flags.results.with_name(f"{flags.results.stem}-{candidates.index(candidate) + 1}.log")
        try:
            results[candidate.launch_line] = measure(candidate, flags.out, flags.run, 60 * flags.minutes, log)
        except TrialFailed as failure:
            failures[candidate.name] = str(failure)
            cli.say(f"Passed over: {failure}.")
        except JobFinished:
            cli.say("The run has ended by itself, so nothing is left to measure with.")
            break
        files.write_json(flags.results, {line: asdict(speed) for line, speed in results.items()})
    measured = [(each, results[each.launch_line]) for each in candidates if each.launch_line in results]
    cli.say("\n".join(["", *_verdict(measured), *(f"{name}: {why}." for name, why in failures.items())]))
    return 0 if measured else NoServerError.exit_code


def _read(path: Path) -> dict[str, Speed]:
    try:
        return {line: Speed(**speed) for line, speed in files.read_json(path).items()} if path.exists() else {}
    except (AttributeError, TypeError):
        raise UsageError(f"{path} does not hold this script's results. Name another file with --results.") from None


def _verdict(measured: Sequence[tuple[Candidate, Speed]]) -> list[str]:
    if not measured:
        return ["No candidate was measured."]
    ranked = sorted(measured, key=lambda pair: -pair[1].tokens_per_second)
    rows = [
        (
            each.name,
            round(s.tokens_per_second),
            round(s.margin),
            round(s.running or 0) or "-",
            round(s.context or 0) or "-",
        )
        for each, s in ranked
    ]
    (winner, best), *others = ranked
    lines = [table(("candidate", "stored tokens/s", "+/- (95%)", "running", "mean context"), rows), ""]
    lines += [f"Fastest: {winner.name}. Start it with:", f"  {winner.launch_line}"]
    for each, speed in others:
        if best.tokens_per_second - speed.tokens_per_second <= (best.margin**2 + speed.margin**2) ** 0.5:
            lines.append(f"{each.name} may be as fast. More --minutes, with new --results, would tell.")
        elif best.context and speed.context and speed.context > UNLIKE_CONTEXTS * best.context:
            lines.append(f"{each.name} had longer replies to work on, which are dearer. More --minutes evens that out.")
    return lines
