"""Run a real SGLang server on the CPU, with the toy model or a small real model, and real routers in front of it."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab import environments
from lab.environments import ROOT
from lab.processes import executable, free_port, running

HERE = Path(__file__).parent
NAME = "toy-think"
REASONING_PARSER = ("--reasoning-parser", "kimi_k2")
PARSERS = (*REASONING_PARSER, "--tool-call-parser", "kimi_k2")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = ("--device", "cpu", "--attention-backend", "torch_native", "--max-total-tokens", "65536", "--sleep-on-idle")
ROUTERS = {"sglang-router": ("0.3.2", "sglang_router"), "smg": ("1.13.0", "smg")}


def toy_model() -> Path:
    """Return the folder of the toy model, which is trained on first use."""
    recipe = "".join(path.read_text() for path in sorted(HERE.glob("toy_*")))
    return _made(environments.LAB / NAME, recipe, "lab.toy_model")


def kimi_shaped() -> Path:
    """Return the folder of the tiny model in Kimi-K2.5's shape, which is written on first use."""
    toy = toy_model()
    recipe = (HERE / "kimi_shaped.py").read_text() + (toy / "tokenizer.json").read_text()
    return _made(environments.LAB / "kimi-shaped", recipe, "lab.kimi_shaped", toy)


def _made(folder: Path, recipe: str, module: str, *inputs: Path) -> Path:
    """Return the folder of a model that `module` writes. The module runs in SGLang's environment, on first use."""
    env = {
        **os.environ,
        "PYTHONPATH": f"{HERE / 'shim'}:{ROOT}",
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
    }
    command = [str(environments.sglang()), "-m", module, *map(str, inputs), str(folder)]
    return environments.once(folder, recipe, lambda: subprocess.run(command, env=env, check=True))


def hub_model(repo: str = SMOLLM2) -> Path:
    """Return the folder of a model from the Hub, which is downloaded on first use."""
    folder = environments.LAB / repo.rpartition("/")[2]

    def download() -> None:
        from huggingface_hub import hf_hub_download, model_info

        # Files are fetched one by one, because snapshot_download silently returns an empty folder when it cannot list
        # the repository.
        for file in model_info(repo).siblings or ():
            if "/" not in file.rfilename and file.rfilename.endswith((".json", ".jinja", ".txt", ".safetensors")):
                hf_hub_download(repo, file.rfilename, local_dir=folder)

    return environments.once(folder, repo, download)


def cpu_environment(scratch: str, fast: bool) -> dict[str, str]:
    """Return the variables with which SGLang runs on a CPU. Each start needs a `scratch` folder of its own."""
    return {
        "PYTHONPATH": str(HERE / "shim"),
        "PYTHONDONTWRITEBYTECODE": "",  # compiling torch anew would double every start
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CACHE_DIR": scratch,
        "HF_MODULES_CACHE": scratch,  # where a model's own code is copied to
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        # Without these two, torch's rendezvous listens on every interface, whatever --host says.
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        "TRITON_INTERPRET": "1",  # DFlash2 and DSpark verify sampled drafts with a Triton kernel
        # SGLang wraps parts of the draft loop in torch.compile, which is slow to start and needs a C++ compiler.
        **({"LAB_CPU_DRAFTING": "1", "TORCHDYNAMO_DISABLE": "1"} if fast else {}),
    }


def flags_of_serve(folder: Path, version: str = "0.5.23", dtype: str = "float32") -> list[str]:
    """Return the flags with which `serve` and `finetune` start SGLang on the CPU. They name a script in `folder`."""
    variables = cpu_environment("$scratch", fast=True)
    variables["PYTHONPATH"] += "${PYTHONPATH:+:$PYTHONPATH}"
    exports = " ".join(f'{name}="{value}"' for name, value in variables.items())
    script = f'scratch=$(mktemp -d -p "{folder}")\nexport {exports}\nexec "{environments.sglang(version)}" "$@"'
    python = executable(folder / f"sglang-{version}-python", script)
    drafting = ("--speculative-draft-attention-backend", "torch_native")
    where = ("--sglang-python", str(python), "--port", str(free_port()), "--tp-size", "1")
    return [*where, *ON_A_CPU, "--dtype", dtype, *drafting, "--skip-server-warmup"]


@contextmanager
def sglang(
    *flags: str,
    version: str = "0.5.23",
    port: int | None = None,
    model: Path | None = None,
    fast: bool = False,
    dtype: str | None = "float32",
) -> Iterator[str]:
    """Run SGLang and yield its URL. It serves the toy model, or the folder `model` under that folder's name.

    With `fast`, or with a drafter, shim/cpu_drafting.py supplies a faster attention, and stands in for MLA. float32
    is the fastest dtype on most CPUs. With `dtype=None`, SGLang takes the dtype from the configs, as it does for users.
    """
    model = model or toy_model()
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        *(environments.sglang(version), "-m", "sglang.launch_server", "--model-path", model),
        *("--served-model-name", model.name, "--host", "127.0.0.1", "--port", port, "--context-length", 4096),
        *(*ON_A_CPU, *(("--dtype", dtype) if dtype else ()), *flags),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        env = cpu_environment(scratch, fast or "--speculative-algorithm" in flags)
        if "--speculative-draft-attention-backend" in flags:  # the backend that `convert` prints needs a GPU
            command += ["--speculative-draft-attention-backend", "torch_native"]
        with running(command, f"{url}/health", env):
            yield url


@contextmanager
def router(package: str, worker: str) -> Iterator[str]:
    """Run a router in front of the SGLang at the URL `worker`, and yield the router's URL."""
    version, module = ROUTERS[package]
    port = free_port()
    command = [
        *(environments.router(package, version), "-m", f"{module}.launch_router", "--worker-urls", worker),
        *("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
    ]
    with running(command, f"http://127.0.0.1:{port}/readiness", {"HF_HUB_OFFLINE": "1"}):
        yield f"http://127.0.0.1:{port}"
