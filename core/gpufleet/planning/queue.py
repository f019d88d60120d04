"""Runs that wait: for capacity, for a retry or for their schedule."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from gpufleet.records.run import NO_CAPACITY, WAITING, RunRecord, Wait

_BACKOFF_SECONDS = (15, 30, 60, 120, 300, 600)


def in_order(runs: Iterable[RunRecord], now: datetime) -> list[RunRecord]:
    """Return the runs that want a host now, in the order in which they get one."""
    due = [
        run
        for run in runs
        if run.queued and not (run.wait and run.wait.not_before and now < run.wait.not_before)
    ]
    return sorted(due, key=lambda run: (-run.priority, run.submitted_at))


def without_capacity(run: RunRecord, why: str, now: datetime, *, refused: bool = False) -> RunRecord:
    """Return a run that found no place: waiting for one, if its `retry` still allows, or else failed."""
    if run.sent or not run.queued:
        return run
    if run.wait_until is None:
        return run.ended("failed", NO_CAPACITY, why, now)
    if now >= run.wait_until:
        return run.ended("failed", NO_CAPACITY, f"Its `retry` duration ran out. {why}", now)
    # Looking again because a host was freed does not lengthen the pauses between looks at the stock.
    tries = 0 if run.wait is None else run.wait.tries + (now >= run.wait.try_at)
    early = run.wait is not None and now < run.wait.try_at
    try_at = run.wait.try_at if run.wait and early else min(now + _backoff(tries), run.wait_until)
    if run.wait and early and run.wait.refused:
        why, refused = run.wait.reason, True
    waiting = run.but(wait=Wait(reason=why, try_at=try_at, tries=tries, refused=refused), renting_in=None)
    return waiting if run.wait and run.wait.reason == why else waiting.noting(f"{WAITING} {why}", now)


def repeated(run: RunRecord, now: datetime) -> RunRecord:
    """Give a run whose attempt is over and collected its next one, if a retry or its schedule asks for it."""
    if run.finished or not run.collected:
        return run
    fresh = run.but(
        jobs=[job.unplaced().but(id=str(uuid4())) for job in run.jobs],
        earlier_jobs=[*run.earlier_jobs, *(job for job in run.jobs if job.sent)],
        renting_in=None,
    )
    if not run.will_retry:
        failure = run.outcome.message if run.outcome.state == "failed" else None
        return scheduled(fresh.but(retries=0), now, f" The last attempt failed. {failure}" if failure else "")
    start = now + _backoff(run.retries)
    reason = f"Retry {run.retries + 1} is due at {clock(start)}. {run.outcome.message or ''}".strip()
    # The time allowed for finding capacity runs on; any other failure starts it afresh.
    patience = timedelta(seconds=run.repetition.retry_seconds)
    until = run.wait_until if run.outcome.reason == NO_CAPACITY else start + patience
    wait = Wait(reason=reason, not_before=start, try_at=start)
    return fresh.but(wait=wait, wait_until=until, retries=run.retries + 1).noting(reason, now)


def scheduled(run: RunRecord, now: datetime, remark: str = "") -> RunRecord:
    from gpufleet.spec.schedules import next_start

    start = next_start(run.repetition.cron, now)
    patient = "no-capacity" in run.repetition.retry_on
    until = start + timedelta(seconds=run.repetition.retry_seconds) if patient else None
    wait = Wait(reason=f"Scheduled for {clock(start)}.{remark}", not_before=start, try_at=start)
    return run.but(wait=wait, wait_until=until).noting(wait.reason, now)


def _backoff(tries: int) -> timedelta:
    return timedelta(seconds=_BACKOFF_SECONDS[min(tries, len(_BACKOFF_SECONDS) - 1)])


def clock(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
