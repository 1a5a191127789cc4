"""The clock that all scheduling uses. It reads the event loop's time, so that the simulator can supply its own."""

import asyncio


def now() -> float:
    return asyncio.get_running_loop().time()
