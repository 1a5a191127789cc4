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

from lab import environments

TURNS, CONCURRENCY = 3, 16
PROMPTS_PER_KILL = 80


@dataclass(frozen=True)
class Figures:
    kills: int
    rows: int
    lost: int  # turns that are not stored at the end
    doubled: int
    regenerated: int  # turns that were on disk at a kill, and were asked for again
    repeated: int  # requests that were sent again, having been in flight at a kill


def on_disk(out: Path) -> list[str]:
    """The question of each row, in shards and journals."""
    from pipeline.store.journal import read_journal
    from pipeline.store.layout import Folder
    from pipeline.store.shards import read_rows

    folder = Folder(out, "soak")
    records = [record for shard in folder.sealed() for record, _ in read_rows(shard.read_bytes())]
    records += [record for path in folder.journal_files() for record in read_journal(path)]
    return [json.loads(record["new_messages"])[-1]["content"] for record in records]


def soak(folder: Path, kills: int, seed: int) -> Figures:
    from lab.standin.engine import Hardware
    from lab.standin.server import StandIn

    random, out = Random(seed), folder / "out"
    dialogues = [[f"Question {n}.{turn}" for turn in range(TURNS)] for n in range(PROMPTS_PER_KILL * kills)]
    (folder / "soak.jsonl").write_text("".join(json.dumps({"turns": turns}) + "\n" for turns in dialogues))
    sent, stored, killed, regenerated = Counter[str](), set[str](), 0, 0
    with StandIn(Hardware(slots=CONCURRENCY, speed=500), mean_tokens=40) as server:
        run = [sys.executable, "-m", "pipeline.run", "--input", "soak.jsonl", "--out", "out", "--base-url", server.url]
        run += ["--concurrency", str(CONCURRENCY), "--shard-rows", "30"]
        while True:
            child = subprocess.Popen(run, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            if killed < kills:
                # Four kills in five fall during generation. The others fall during start-up and recovery.
                generating = random.random() < 0.8
                while generating and len(server.bodies) < 8 and child.poll() is None:
                    time.sleep(0.005)
                time.sleep(random.uniform(0, 1 if generating else 2))
                child.kill()
            code = child.wait()
            texts = [body["messages"][-1]["content"] for body in server.bodies]
            server.bodies.clear()
            sent.update(text for text in texts if text.startswith("Question"))
            regenerated += len(stored.intersection(texts))
            stored.update(on_disk(out))
            if code >= 0:
                break
            killed += 1
    subprocess.run([sys.executable, "-m", "pipeline.validate", "--out", out], check=True, stdout=subprocess.DEVNULL)
    rows = on_disk(out)
    lost = len({text for turns in dialogues for text in turns} - set(rows))
    return Figures(killed, len(rows), lost, len(rows) - len(set(rows)), regenerated, sent.total() - len(sent))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    environments.enter_product()
    with tempfile.TemporaryDirectory() as folder:
        figures = soak(Path(folder), flags.kills, flags.seed)
    print(", ".join(f"{name} {value:,}" for name, value in vars(figures).items()))
    return int(bool(figures.lost or figures.doubled or figures.regenerated))


if __name__ == "__main__":
    sys.exit(main())
