"""Measure each candidate in turn, keep the results, and name the fastest."""

import shlex
import subprocess
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from pipeline import cli
from pipeline.core import files
from pipeline.core.errors import NoServerError, UsageError
from pipeline.core.text import table
from pipeline.serve.process import require_free_port
from pipeline.serve.shown import secrets_in, split_flags
from pipeline.tune.candidates import Candidate
from pipeline.tune.trial import JobFinished, TrialFailed, TrialSpeed, measure, run_command

START_MINUTES = 10  # how long SGLang takes to load Kimi-K2.5
UNLIKE_CONTEXTS = 1.3  # if two candidates' mean contexts differ by this factor, they did not do comparable work
_OLD_SCRIPT = "scripts/launch_server.sh"  # the launch command in the results that an earlier release stored


def search(candidates: Sequence[Candidate], flags: Namespace) -> int:
    """Measure the candidates that have no result yet, print the ranking, and return the exit code."""
    if "--base-url" in split_flags(flags.passed_on):
        raise UsageError(
            '`tune` starts the server itself, so leave --base-url out. For another port, pass --launch="--port N".'
        )
    if secrets_in({}, flags.passed_on):  # `run` would repeat the key in its complaint about an unknown flag
        raise UsageError("A key is a flag of the server, so put it inside --launch. The run then gets the key too.")
    results, failures = _read(flags.results), {}
    left = [each for each in candidates if each.launch_line not in results]
    launches = {each.launch_line: each.launch() for each in left}  # a mistake is reported before any server starts
    for launch in launches.values():
        require_free_port(launch)
    if results:
        _write(flags.results, results)  # this removes any key that an earlier release stored
    cli.say(
        f"{len(left)} candidates to try, for {flags.minutes:g} minutes each. With {START_MINUTES} minutes for each "
        f"start, that is about {len(left) * (flags.minutes + START_MINUTES):g} minutes. "
        "The job keeps all that is generated meanwhile."
    )
    if left and (
        code := subprocess.run([*run_command(flags.out, flags.passed_on), "--plan-only"], check=False).returncode
    ):
        return code
    for candidate in left:
        cli.say(f"\n{candidate.name}: {candidate.launch_line}")
        log = flags.results.with_name(f"{flags.results.stem}-{candidates.index(candidate) + 1}.log")
        try:
            launch = launches[candidate.launch_line]
            results[candidate.launch_line] = measure(launch, flags.out, flags.passed_on, 60 * flags.minutes, log)
        except TrialFailed as failure:
            failures[candidate.name] = str(failure)
            cli.say(f"This candidate is skipped: {failure}.")
        except JobFinished:
            cli.say("The job is finished, so there is no work left to measure the other candidates with.")
            break
        _write(flags.results, results)
    measured = [(each, results[each.launch_line]) for each in candidates if each.launch_line in results]
    cli.say("\n".join(["", *_verdict(measured), *(f"{name}: {why}." for name, why in failures.items())]))
    return 0 if measured else NoServerError.exit_code


def _read(path: Path) -> dict[str, TrialSpeed]:
    try:
        stored = TypeAdapter(dict[str, TrialSpeed]).validate_python(files.read_json(path) if path.exists() else {})
        return {_as_launch_line(line): speed for line, speed in stored.items()}
    except ValueError:
        raise UsageError(f"{path} does not hold results of `tune`. Name another file with --results.") from None


def _as_launch_line(line: str) -> str:
    """Translate a launch line that an earlier release stored. A line of this release is returned unchanged."""
    words = shlex.split(line)
    if _OLD_SCRIPT not in words:
        return line
    script = words.index(_OLD_SCRIPT)
    variables = dict(word.split("=", 1) for word in words[:script])
    return Candidate("", tuple(words[script + 1 :]), variables).launch_line


def _write(path: Path, results: dict[str, TrialSpeed]) -> None:
    files.write_json(path, {line: asdict(speed) for line, speed in results.items()})


def _verdict(measured: Sequence[tuple[Candidate, TrialSpeed]]) -> list[str]:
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
            lines.append(f"{each.name} may be as fast. To find out, raise --minutes and name a new --results file.")
        elif best.context and speed.context and speed.context > UNLIKE_CONTEXTS * best.context:
            lines.append(f"{each.name} had longer replies, whose tokens cost more. Raise --minutes to even that out.")
    return lines
