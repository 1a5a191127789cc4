"""The errors that end a command. Each class has an exit code, and each message says what is wrong and what to do."""

import difflib
import errno
from collections.abc import Iterable

INTERRUPTED = 130


class PipelineError(Exception):
    """Bad data was found, nothing usable was produced, or a write failed."""

    exit_code = 1


class UsageError(PipelineError):
    """A flag, the config or the input is wrong."""

    exit_code = 2


class NoServerError(PipelineError):
    """No server is fit for the job."""

    exit_code = 3


class Interrupted(PipelineError):
    """The command was stopped by Ctrl-C or another signal."""

    exit_code = INTERRUPTED


_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ENODEV)
_CURES: dict[int | None, str] = {
    **dict.fromkeys(_FULL, "Free some space"),
    **dict.fromkeys(_DISK_FAULTS, "Check the disk and its mount"),
    errno.ENOLINK: "Mount the disk that the link points to, or delete the link",
}


def explain_os_error(error: OSError) -> str:
    """Return the message for a failed read or write: what failed, where, and what to do."""
    where = f" ({error.filename})" if error.filename else ""
    cure = _CURES.get(error.errno, "Check the path and its permissions")
    return f"{error.strerror or error}{where}. What was stored is safe. {cure}, then run the same command again."


def suggest(typed: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `typed`, or lists all known names if none is near."""
    names = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(typed.lower(), names, n=1):
        return f"Did you mean {names[near[0]]}?"
    return f"Choose from: {', '.join(names.values()) or '(there are none)'}."
