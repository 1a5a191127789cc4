"""A command's coroutine behaves in a notebook's running loop as it does in a script."""

import asyncio
import signal

import pytest

from pipeline.core.errors import UsageError
from pipeline.core.event_loop import on_stop_signals, run_coroutine


def in_a_notebook(coroutine):
    async def cell():
        before = signal.getsignal(signal.SIGINT)
        try:
            return run_coroutine(coroutine)
        except KeyboardInterrupt:
            return "interrupted"
        finally:
            assert signal.getsignal(signal.SIGINT) is before

    return asyncio.run(cell())


def test_the_result_and_the_error_reach_the_caller():
    async def fail():
        raise UsageError("Wrong.")

    assert in_a_notebook(asyncio.sleep(0, "result")) == "result"
    with pytest.raises(UsageError, match="Wrong"):
        in_a_notebook(fail())


def test_ctrl_c_goes_to_the_coroutines_handler_and_otherwise_cancels_it():
    seen = []

    async def command():
        with on_stop_signals(seen.append):
            signal.raise_signal(signal.SIGINT)
            async with asyncio.timeout(10):
                while not seen:
                    await asyncio.sleep(0.01)
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(10)
        finally:
            seen.append("cleaned up")

    assert (in_a_notebook(command()), seen) == ("interrupted", [signal.SIGINT, "cleaned up"])
