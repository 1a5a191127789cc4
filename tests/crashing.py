"""Run a command in a forked child that dies just before its Nth write, rename, delete or sync.

Start this script, and send it one JSON line [N, arguments] on stdin for each child. It prints each child's exit code.
"""

import itertools
import json
import os
import sys

import pipeline.planning.counts
import pipeline.run.runner
import pipeline.store.quarantine  # noqa: F401
from pipeline.__main__ import main

CRASHED = 99


def arm(number):
    calls = itertools.count()

    def guarded(name):
        real = getattr(os, name)

        def call(*arguments, **options):
            if next(calls) == number:
                if name == "write":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                os._exit(CRASHED)
            return real(*arguments, **options)

        return call

    for name in ("write", "replace", "rename", "unlink", "fsync"):
        setattr(os, name, guarded(name))


if __name__ == "__main__":
    for line in sys.stdin:
        number, arguments = json.loads(line)
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            arm(number)
            os._exit(main(arguments))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
