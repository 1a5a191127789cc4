"""Create virtual environments on first use.

This module needs only the standard library, so that a script can import it before anything is installed.
"""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAB = Path(os.environ.get("PIPELINE_LAB", ROOT / ".lab"))
TORCH = "torch==2.13.0"
# The packages that each SGLang version needs in addition to, or in place of, those in requirements/sglang.txt.
SGLANG = {
    "0.5.9": (
        *("transformers==4.57.1", "tokenizers==0.22.1", "huggingface-hub==0.36.0", "xgrammar==0.1.27"),
        "compressed-tensors==0.13.0",
    ),
    "0.5.23": (),
    "1.0.1": ("blake3", "grpcio", "meteorjson", "protobuf"),
}
TRAINERS = ("speculators==0.9.0", "hs-connectors==0.9.0", "specforge==0.2.0")
TRAINERS_NEED = (
    *("datasets<=5.1.0", "transformers<=5.19.0", "aiohttp", "click", "httpx", "loguru", "openai", "pillow", "protobuf"),
    *("psutil", "pydantic", "pydantic-settings", "rich", "typer"),
)


def unsupported() -> str | None:
    """Return the reason why real SGLang cannot run on this machine, or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"SGLang on the CPU needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}."
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        return f"SGLang on the CPU needs Python 3.11 to 3.13, and this is {platform.python_version()}."
    return None


def once(folder: Path, recipe: str, make: Callable[[], object], label: str = "") -> Path:
    """Call `make` to fill `folder`, unless an earlier call with the same `recipe` finished. Return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    stamp, digest = folder / f".made{label}", hashlib.sha256(recipe.encode()).hexdigest()
    with (folder / ".making").open("w") as lock:  # uv uses the name .lock itself
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"Setting up {os.path.relpath(folder)} ...", file=sys.stderr, flush=True)
            try:
                make()
            except subprocess.CalledProcessError:
                sys.exit(f"Setting up {folder} failed: see above. Check the network and the disk, then run this again.")
            stamp.write_text(digest)
    return folder


def _with_pip(folder: Path, *packages: str) -> Path:
    def make() -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        quiet = ("-qq", "--no-compile", "--disable-pip-version-check")
        subprocess.run([folder / "bin/python", "-m", "pip", "install", *quiet, *packages], check=True)

    return once(folder, f"{sys.version} {folder} {packages}", make)


def uv() -> Path:
    return _with_pip(LAB / "uv", "uv") / "bin/uv"


def _install(folder: Path, *arguments: str) -> None:
    subprocess.run([uv(), "pip", "install", "-q", "--python", folder / "bin/python", *arguments], check=True)


def _environment(name: str, *installs: tuple[str, ...], torch: bool = False) -> Path:
    """Create an environment, and return its Python.

    The environments share one torch. It is installed with pip and not uv, so that pip's settings can choose a CPU
    build.
    """
    folder = LAB / name

    def make() -> None:
        venv.create(folder, symlinks=True)
        for arguments in installs:
            _install(folder, *arguments)
        if torch:
            (shared,) = _with_pip(LAB / "torch", TORCH).glob("lib/*/site-packages")
            (next(folder.glob("lib/*/site-packages")) / "shared_torch.pth").write_text(str(shared))

    return once(folder, f"{sys.version} {folder} {installs} {TORCH}", make) / "bin/python"


def product(*extras: str) -> Path:
    """Install this checkout into .venv, and return that environment's Python."""
    folder, target = ROOT / ".venv", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)

    def make() -> None:
        if not (folder / "bin/python").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        _install(folder, "--compile-bytecode", "-e", target)

    return once(folder, target + (ROOT / "pyproject.toml").read_text(), make, "".join(extras)) / "bin/python"


def sglang(version: str = "0.5.23") -> Path:
    """Return the Python of an environment that has this version of SGLang."""
    lines = (Path(__file__).parent / "requirements/sglang.txt").read_text().splitlines()
    pins = [*(line for line in lines if not line.startswith("#")), f"sglang=={version}", *SGLANG[version]]
    latest = {pin.partition("==")[0]: pin for pin in pins}
    return _environment(f"sglang-{version}", ("--no-deps", *latest.values()), torch=True)


def trainers() -> Path:
    """Return the Python of an environment that has speculators and SpecForge."""
    return _environment("trainers", TRAINERS_NEED, ("--no-deps", *TRAINERS), torch=True)


def router(package: str, version: str) -> Path:
    """Return the Python of an environment that has this router."""
    return _environment(f"{package}-{version}", (f"{package}=={version}",))


def enter_product(*extras: str) -> None:
    """Run the calling script again inside .venv."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This needs Python 3.11 or later, and this is {platform.python_version()}.")
    python = product(*extras)
    if Path(sys.prefix).resolve() != python.parents[1].resolve():
        os.execv(python, [str(python), *sys.argv])
