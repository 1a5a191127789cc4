"""A program that takes the place of SGLang's Python, and serves the stand-in."""

import sys

from lab.environments import ROOT

# Like SGLang, it logs its flags. --slots sets its size, and with CRASH in its environment it dies after 500 tokens.
PROGRAM = f"""#!{sys.executable}
import os, sys, time
sys.path.insert(0, {str(ROOT)!r})
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
print(*sys.argv[1:], os.environ.get("NCCL_PROTO"), os.environ["PATH"], flush=True)
given = dict(zip(sys.argv, sys.argv[1:]))
options = dict(port=int(given["--port"]), key=given.get("--api-key"))
options["faults"] = set() if given["--reasoning-parser"] == "kimi_k2" else {{"wrong_parser"}}
if "--slots" in given:
    options.update(hardware=Hardware(slots=int(given["--slots"]), speed=400), mean_tokens=300)
deadline = time.monotonic() + 300
with StandIn(**options) as server:
    while time.monotonic() < deadline and ("CRASH" not in os.environ or server.generated < 500):
        time.sleep(0.1)
    os._exit(1)
"""


def fake_sglang(folder):
    path = folder / "fake-bin/python"
    path.parent.mkdir()
    path.write_text(PROGRAM)
    path.chmod(0o755)
    return path
