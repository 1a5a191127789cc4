"""What this machine has for a round: GPUs, memory, disk, and the environments of SGLang and of the trainer."""

import csv
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import UsageError
from pipeline.core.text import one_line
from pipeline.export.speculators import TRAINER

OLDEST_SGLANG = (0, 5, 23)  # the first version that hands out hidden states without a drafter
BUSY_SHARE = 0.1  # A display takes less of a GPU's memory than this, and a server takes more.
_VERSION_OF = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"


@dataclass(frozen=True)
class Gpu:
    index: str
    memory: int  # in bytes
    used: int


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    host_memory: int
    free_disk: int


def read_machine(folder: Path) -> Machine:
    """Describe this machine. The disk is the one on which `folder` is, or will be."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Machine(_visible_gpus(), memory, shutil.disk_usage(existing).free)


def _visible_gpus() -> list[Gpu]:
    """Return the NVIDIA GPUs that CUDA_VISIBLE_DEVICES allows, in its order. Without nvidia-smi there are none."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.used", "--format=csv,noheader,nounits"]
    try:
        said = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        rows = list(csv.reader(said.splitlines(), skipinitialspace=True))
        gpus = {uuid: Gpu(index, int(total) << 20, int(used) << 20) for index, uuid, total, used in rows}
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values())
    names = filter(None, map(str.strip, visible.split(",")))
    return [gpu for name in names for uuid, gpu in gpus.items() if name == gpu.index or uuid.startswith(name)]


def require_idle(gpus: Sequence[Gpu]) -> None:
    if busy := [gpu for gpu in gpus if gpu.used > BUSY_SHARE * gpu.memory]:
        raise UsageError(
            f"Another program holds memory on the GPUs {', '.join(gpu.index for gpu in busy)}, such as "
            f"{busy[0].used / 1e9:.0f} GB on the first. `finetune` needs the GPUs, and never stops a server that it "
            "did not start. Stop that program, which nvidia-smi lists, or name other GPUs in CUDA_VISIBLE_DEVICES."
        )


def require_sglang(python: str) -> None:
    version = _answer(python, _VERSION_OF, "sglang")
    numbers = tuple(map(int, re.findall(r"\d+", version or "")[:3]))
    if not numbers or (0, 0, 0) < numbers < OLDEST_SGLANG:  # a build from source has the version 0.0.0
        found = f"SGLang {one_line(version)}" if version else "no SGLang"
        raise UsageError(
            f"{python} has {found}, and `finetune` needs {'.'.join(map(str, OLDEST_SGLANG))} or later. Name the Python "
            "of SGLang's environment with --sglang-python."
        )


def require_trainer(python: str, gpus: int) -> None:
    name, _, wanted = TRAINER.partition("==")
    if (version := _answer(python, _VERSION_OF, name)) != wanted:
        found = f"{name} {one_line(version)}" if version else f"no {name}"
        raise UsageError(
            f"{python} has {found}, and `finetune` needs {name} {wanted}. In the pipeline's folder, run "
            "`pip install '.[train]'`, or name another Python with --trainer-python."
        )
    if gpus and int(_answer(python, "import torch; print(torch.cuda.device_count())") or 0) < gpus:
        raise UsageError(
            f"The torch of {python} cannot use this machine's {gpus} GPUs. Install a build of torch for the version of "
            "CUDA that nvidia-smi shows."
        )


def _answer(python: str, program: str, *arguments: str) -> str | None:
    """Return the last word that a Python program prints, or None if it fails."""
    try:
        done = subprocess.run([python, "-c", program, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return "".join(done.stdout.split()[-1:])
