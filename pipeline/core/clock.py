"""The clock of all scheduling. It is the event loop's, so the simulator's loop brings its own time."""

import asyncio


def now() -> float:
    return asyncio.get_running_loop().time()
