"""Probe several servers once, outside any run, and compare their models."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from pipeline.records import Failure
from pipeline.server.advice import Finding, Problem, of_failure
from pipeline.server.connection import Connection
from pipeline.server.identity import differences
from pipeline.server.needs import Needs
from pipeline.server.probe import Diagnosis, examine


async def check_all(urls: Sequence[str], needs: Needs, wait: float) -> list[Diagnosis]:
    async with AsyncExitStack() as exits:
        connections = [Connection(url) for url in urls]
        for connection in connections:
            exits.push_async_callback(connection.close)
        diagnoses = await asyncio.gather(*(_once_up(connection, needs, wait) for connection in connections))
        fit = [(d, d.identity, d.client) for d in diagnoses if d.identity and d.client]
        for diagnosis, identity, client in fit[1:]:
            try:
                if found := await differences(fit[0][1], identity, client):
                    seen = f"does not serve what {fit[0][0].url} has: {'; '.join(found)}."
                    diagnosis.findings.append(Finding(Problem.OTHER_MODEL, seen, "All must serve the same model."))
            except Failure as failure:
                diagnosis.findings.append(of_failure(failure))
    return diagnoses


async def _once_up(connection: Connection, needs: Needs, wait: float) -> Diagnosis:
    deadline = time.monotonic() + wait
    while True:
        diagnosis = await examine(connection, needs)
        if time.monotonic() >= deadline or not (diagnosis.has(Problem.NO_SERVER) or diagnosis.has(Problem.BUSY)):
            return diagnosis
        await asyncio.sleep(1)
