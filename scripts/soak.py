"""Kill a run at random moments, on a stand-in server whose replies come out of order, and count what that cost."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments

if TYPE_CHECKING:  # the script starts outside .venv, so modules that need .venv are imported late
    from lab.standin.server import StandIn

TURNS, CONCURRENCY = 3, 16
PROMPTS_PER_KILL = 80
INTERRUPTED = 130  # the exit code of an interrupted run
MEAN_TOKENS, SPEED = 40, 1000
LONG_EVERY = 200  # one conversation in this many has a reply of three seconds, which outlasts several runs


@dataclass(frozen=True)
class Figures:
    kills: int
    kills_in_mid_reply: int
    rows: int
    continued: int  # requests that continued an unfinished reply from its token ids
    lost: int  # turns that are not stored at the end
    doubled: int  # turns that are stored twice
    altered: int  # rows whose ids are not those of an uninterrupted reply
    regenerated: int  # turns that were on disk at a kill, and were asked for again
    repeated: int  # requests that were sent again, having been in flight at a kill


def on_disk(out: Path) -> list[tuple[str, list[int]]]:
    """Return the question and the output ids of each row in the shards and the journals."""
    from pipeline.store.journal import read_journal
    from pipeline.store.layout import Folder
    from pipeline.store.shards import read_rows

    folder = Folder(out, "soak")
    records = [record for shard in folder.sealed() for record, _ in read_rows(shard.read_bytes())]
    records += [record for path in folder.journal_files() for record in read_journal(path)]
    return [
        (json.loads(record["new_messages"])[-1]["content"], record["input_ids"][record["prompt_tokens"] :].tolist())
        for record in records
    ]


def uninterrupted(question: str) -> list[int] | None:
    """Return the output ids that the stand-in gives for this question when nothing interrupts it."""
    from lab.standin import language, replies

    if question.endswith("at length"):
        return [*language.encode(replies.long_reply_to(question).text(thinking=True)), language.END]
    return language.reply_to({"messages": [{"role": "user", "content": question}]}, MEAN_TOKENS, spread=1).ids


def kill_at_random(child: "subprocess.Popen[bytes]", server: "StandIn", random: Random) -> bool:
    """Kill the run at a random moment, and return whether replies were being generated then."""
    if random.random() < 0.2:  # during start-up and recovery
        time.sleep(random.uniform(0, 2))
    else:
        while not any(last_text(body).startswith("Question") for body in server.bodies) and child.poll() is None:
            time.sleep(0.005)
        time.sleep(random.uniform(0, 1))
    in_mid_reply = bool(server.engine.running)
    # A preempted node sends SIGTERM first, so the kill may come while the unfinished replies are being stored.
    if random.random() < 0.4:
        child.terminate()
        time.sleep(random.uniform(0, 0.3))
    child.kill()
    return in_mid_reply


def last_text(body: dict[str, Any]) -> str:
    return body["messages"][-1]["content"]


def soak(folder: Path, kills: int, seed: int) -> Figures:
    """Kill the run up to `kills` times, let it finish, and count what was lost, doubled or changed."""
    from lab.standin.engine import Hardware
    from lab.standin.server import StandIn

    random, out = Random(seed), folder / "out"
    dialogues = [[f"Question {n}.{turn}" for turn in range(TURNS)] for n in range(PROMPTS_PER_KILL * kills)]
    for turns in dialogues[::LONG_EVERY]:
        turns[1] += " at length"
    (folder / "soak.jsonl").write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in dialogues))
    sent, stored = Counter[str](), set[str]()
    killed = in_mid_reply = continued = regenerated = 0
    with StandIn(Hardware(slots=CONCURRENCY, speed=SPEED), mean_tokens=MEAN_TOKENS) as server:
        server.faults_of = lambda body: ["thinks_long_about_it"] if last_text(body).endswith("at length") else []
        run = [sys.executable, "-m", "pipeline.run", "--input", "soak.jsonl", "--out", "out", "--base-url", server.url]
        run += ["--concurrency", str(CONCURRENCY), "--shard-rows", "30", "--grace", "0"]
        while True:
            child = subprocess.Popen(run, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            was_generating = killed < kills and kill_at_random(child, server, random)
            code = child.wait()
            bodies, server.bodies = server.bodies, []
            texts = [last_text(body) for body in bodies]
            sent.update(text for text in texts if text.startswith("Question"))
            continued += sum(bool(body["continued"]) for body in bodies)
            regenerated += len(stored.intersection(texts))
            stored.update(question for question, _ in on_disk(out))
            if 0 <= code < INTERRUPTED:
                break
            killed += 1
            in_mid_reply += was_generating
    subprocess.run([sys.executable, "-m", "pipeline.validate", "--out", out], check=True, stdout=subprocess.DEVNULL)
    rows = on_disk(out)
    answered = {question for question, _ in rows}
    return Figures(
        kills=killed,
        kills_in_mid_reply=in_mid_reply,
        rows=len(rows),
        continued=continued,
        lost=len({text for turns in dialogues for text in turns} - answered),
        doubled=len(rows) - len(answered),
        altered=sum(ids != uninterrupted(question) for question, ids in rows),
        regenerated=regenerated,
        repeated=sent.total() - len(sent),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    environments.enter_product()
    with tempfile.TemporaryDirectory() as folder:
        figures = soak(Path(folder), flags.kills, flags.seed)
    print(", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in vars(figures).items()))
    return int(bool(figures.lost or figures.doubled or figures.altered or figures.regenerated))


if __name__ == "__main__":
    sys.exit(main())
