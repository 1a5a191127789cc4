"""Do the shards train a drafter? Generate on real SGLang, then train speculators' EAGLE-3 model on the CPU.

One drafter learns from the stored ids, and one from the same conversations rendered again through the chat template.
Both are scored on held-out rows as the server generated them. The model is a toy, and so is the result.
"""

import argparse
import json
import tempfile
from pathlib import Path
from random import Random
from statistics import mean

from lab import environments, real, toy_language
from lab.commands import pipeline, with_trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    environments.enter_product()
    random = Random(1)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prompts = (toy_language.in_words(random)[0] for _ in range(flags.prompts))
        (folder / "proof.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
        out = ("--out", folder / "out")
        with real.sglang(*real.PARSERS) as url:
            pipeline("run", "--input", folder / "proof.jsonl", "--base-url", url, "--max-tokens", 128, *out)
        pipeline("export", "--format", "speculators", "--to", folder / "tokens", *out)
        pipeline("export", "--format", "messages", "--to", folder / "messages", *out)
        paths = {"model": real.toy_model(), "tokens": folder / "tokens", "messages": folder / "messages"}
        job = {**{name: str(path) for name, path in paths.items()}, "steps": flags.steps, "seeds": flags.seeds}
        results = with_trainers("-m", "lab.drafter", json.dumps(job))
    print(
        "Held out: {held_out} rows, {reasoning_tokens} reasoning and {answer_tokens} answer tokens.".format(
            **results[0]
        )
    )
    for name in dict.fromkeys(result["data"] for result in results):
        runs = [result for result in results if result["data"] == name]
        scores = {part: [run[part] for run in runs] for part in ("reasoning", "answer")}
        said = (f"{part} {mean(s):.1%} ({min(s):.1%} to {max(s):.1%})" for part, s in scores.items())
        print(f"{name}, {runs[0]['rows']} rows: {', '.join(said)}")


if __name__ == "__main__":
    main()
