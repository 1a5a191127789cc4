"""Headless Chromium, kept off the network."""

import os
import subprocess
import tempfile

QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)


def chromium(*arguments: str) -> str:
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it does not start as root otherwise
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        line = ["chromium", *flags, *QUIET, *as_root, *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
