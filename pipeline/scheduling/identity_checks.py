"""Identity checks: no reply is stored until its server was seen to have the job's model after the reply began.

A reply comes from one server process, so a single check covers the whole reply, and all other replies that had begun by
then. A check reads the server's info pages, which costs no GPU time. The same check shows whether the server is down.
"""

import asyncio
from contextlib import suppress

from pipeline.client.probe.model_identity import Fingerprint, read_fingerprint
from pipeline.core.clock import now
from pipeline.core.records import Completion, Failure, Reason
from pipeline.scheduling.server import LOST_CONNECTION, InFlight, Loss, Period, Server

CHECK_EVERY = 10  # ticks, since weights can also be replaced under a running reply


async def send_and_confirm(sent: InFlight, counts_against_server: bool = False) -> Completion:
    """Return a good reply from the job's model, or raise a Failure.

    By the time a Failure is raised, the request's period has ended if the server has gone down or changed its model.
    """
    try:
        completion = await sent.server.send(sent, counts_against_server)
    except Failure as failure:
        if failure.reason in LOST_CONNECTION:
            sent.period.drops.append(sent.ended_at)
            sent.server.template.on_lost_connection()
            await _wait_for_check(sent, since=sent.ended_at)
        elif sent.has_begun:
            await _wait_for_check(sent, since=sent.begun_at)
        raise
    sent.begun_at = min(sent.begun_at, sent.ended_at)
    await _wait_for_check(sent, since=sent.ended_at if _names_other_weights(sent) else sent.begun_at)
    if not is_confirmed(sent):
        detail = "the server changed or went down before it could be shown that the job's model made the reply"
        raise Failure(Reason.OTHER_MODEL, detail, completion)
    return completion


def is_confirmed(sent: InFlight) -> bool:
    """Return whether the tokens that the request has received so far are known to come from the job's model.

    Once the server is gone or the run must stop, no further check is possible. It is then enough that a check passed
    after the request was sent.
    """
    since = sent.sent_at if sent.period.loss in (Loss.CRASHED, Loss.STOPPED) else sent.begun_at
    return sent.period.identity_seen_at >= since and not _names_other_weights(sent)


def was_in_crash(sent: InFlight) -> bool:
    """Return whether the server crashed while it had this request, so that the request may be the cause.

    Requests that were sent after the first connection dropped only met a server that was already down.
    """
    return sent.period.loss is Loss.CRASHED and sent.sent_at < min(sent.period.drops, default=0) <= sent.ended_at


def check_growing_replies(server: Server) -> None:
    """Start a check if a reply has begun since the last check, so that its tokens can be saved. Call this each tick."""
    for period in {sent.period: None for sent in server.requests if _is_check_due(sent)}:
        _start_check(server, period)


def stop_checking(server: Server) -> None:
    """Stop waiting for the server's identity checks, because the run must end now."""
    for period, check in server.identity_checks.items():
        check.cancel()
        _lose(server, period, Loss.STOPPED)


def _is_check_due(sent: InFlight) -> bool:
    seen_at, moment = sent.period.identity_seen_at, now()
    is_due = seen_at < sent.begun_at <= moment or moment - seen_at >= CHECK_EVERY * sent.server.tick
    return is_due and not sent.period.loss


def _names_other_weights(sent: InFlight) -> bool:
    """Return whether the reply itself names another weight version, as one worker behind a router may."""
    ours, theirs = sent.capabilities.identity.weight_version, sent.progress.weight_version
    return None not in (ours, theirs) and ours != theirs


async def _wait_for_check(sent: InFlight, since: float) -> None:
    """Wait until a check that was sent from `since` on has passed, or until no check can pass any more."""
    while sent.period.identity_seen_at < since and not sent.period.loss:
        await asyncio.wait([_start_check(sent.server, sent.period)])


def _start_check(server: Server, period: Period) -> asyncio.Task[None]:
    """Return the period's running check, or else start a new check."""
    if period not in server.identity_checks:
        server.identity_checks[period] = server.spawn(_check(server, period))
        server.identity_checks[period].add_done_callback(lambda _: server.identity_checks.pop(period))
    return server.identity_checks[period]


async def _check(server: Server, period: Period) -> None:
    started = now()
    seen = await _read(server, period) or await _read(server, period)  # a single reset connection means nothing
    if seen == period.capabilities.fingerprint:
        period.identity_seen_at = started
        period.drops = [moment for moment in period.drops if moment > started]
    elif seen:
        for sent in server.requests:
            if sent.period is period:
                sent.interrupt(Failure(Reason.OTHER_MODEL, "the server's model or parsers have changed"))
        _lose(server, period, Loss.CHANGED)
    elif server.has_request_from_before(started):  # a server that holds a connection open has not gone down
        await asyncio.sleep(server.tick)
    else:
        _lose(server, period, Loss.CRASHED)


async def _read(server: Server, period: Period) -> Fingerprint | None:
    with suppress(Failure):
        return await read_fingerprint(
            server.connection, period.capabilities.client.model, period.capabilities.info_path
        )
    return None


def _lose(server: Server, period: Period, loss: Loss) -> None:
    period.loss = loss
    server.end(period)
