"""Run headless Chromium with no access to the network."""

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
    """Run Chromium with these arguments in a new profile, and return its stdout."""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium's sandbox does not start as root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        line = ["chromium", *flags, *QUIET, *as_root, *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
