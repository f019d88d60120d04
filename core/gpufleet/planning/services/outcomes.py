"""What it means for a service that a replica has become ready, has ended, or is taking too long."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from gpufleet.planning.queue import clock
from gpufleet.records.replicas import Ending, Failure
from gpufleet.records.run import HOST_LOST, NO_CAPACITY, RunRecord
from gpufleet.records.service import Group, ServiceRecord, Version
from gpufleet.spec.schedules import next_start
from gpufleet.spec.values import format_duration

SETBACKS_TO_FAIL = 3
"""So many replicas in a row may fail before a service that has no ready one is given up."""
GIVEN_UP = "New replicas keep failing, so no more are tried while one serves. Apply it again to retry."

_PAUSE_SECONDS = (0, 30, 120, 600, 3600)
_LIMITS = ("max_duration_exceeded", "terminated_due_to_utilization_policy")


def reviewed(
    service: ServiceRecord, members: Sequence[RunRecord], now: datetime, *, timeouts: bool = True
) -> ServiceRecord:
    """Take account, once, of what has become of each member. One that is disowned is to be stopped.

    Only who has just asked the hosts of those that are late may judge their `timeouts`.
    """
    service = service.but(members={run.id: service.members[run.id] for run in members})
    for run in members:
        if service.ending or run.id not in service.members:
            continue
        if run.was_ready and not service.members[run.id]:
            service = _became_ready(service, run, now)
        overdue = _overdue(service, run, now) if timeouts else None
        if run.finished or overdue:
            service = service.but(
                members={key: seen for key, seen in service.members.items() if key != run.id}
            )
            serving = any(
                other.ready and other.replica and other.replica.takes_traffic and other.id in service.members
                for other in members
            )
            service = _ended(service, run, overdue, serving, now)
    return service


def is_late(service: ServiceRecord, run: RunRecord, now: datetime) -> bool:
    """Ask the host of such a replica before a review: it may have become ready while nobody was looking."""
    if run.finished or run.was_ready:
        return False
    return is_out_of_time(service.version, run, now) and not _waits_for_workers(service, run)


def is_out_of_time(version: Version, run: RunRecord, now: datetime) -> bool:
    """Whether a replica started more than `ready_timeout` ago."""
    limit, started_at = version.ready_seconds, run.job.started_at
    return limit is not None and started_at is not None and now >= started_at + timedelta(seconds=limit)


def describe_undoing(failed: Version, fallback: Version) -> str:
    return f"Version {failed.number} has failed, so version {fallback.number} stays."


def _became_ready(service: ServiceRecord, run: RunRecord, now: datetime) -> ServiceRecord:
    assert run.replica is not None
    service = service.but(members={**service.members, run.id: True}).noting(f"{run.job.name} is ready.", now)
    group = service.version.group(run.replica.group)
    if group is None or group.revision != run.replica.revision:
        return service
    version = service.version.with_group(group.but(proven=True, given_up=False, ready_at=now))
    # The failure of an update that was undone stays, to explain why an older version serves.
    undone = service.failure and service.failure.version > version.number
    return service.but(version=version, setbacks=0, failure=service.failure if undone else None)


def _overdue(service: ServiceRecord, run: RunRecord, now: datetime) -> str | None:
    limit, job = service.version.ready_seconds, run.job
    if limit is None or not is_late(service, run, now) or (run.replica and run.replica.silent_since):
        return None
    answers = [probe.last for probe in job.serving.probes if probe.last] if job.serving else []
    last = f" Its probe's last answer: {answers[0]}." if answers else ""
    return f"It was not ready within {format_duration(limit)} (`ready_timeout`).{last}"


def _waits_for_workers(service: ServiceRecord, run: RunRecord) -> bool:
    workers = [group for group in service.version.groups if not group.router]
    lists_workers = run.replica is not None and run.replica.router == "smg"
    return lists_workers and not all(group.proven and group.wanted for group in workers)


def _ended(
    service: ServiceRecord, run: RunRecord, overdue: str | None, serving: bool, now: datetime
) -> ServiceRecord:
    job, replica = run.job, run.replica
    assert replica is not None
    group = service.version.group(replica.group)
    if run.stop_requested or replica.draining_since:
        return service
    if job.reason in _LIMITS:
        return _run_out(service, run, now)
    message = overdue or job.message or "It ended."
    if job.reason in HOST_LOST or group is None or group.revision != replica.revision:
        return service.noting(f"{job.name} is lost. {message}", now)
    failure = Failure(
        version=service.version.number,
        run_id=run.id,
        replica=replica.number,
        reason="ready_timeout_exceeded" if overdue else job.reason,
        message=f"{job.name}: {message}",
        exit_code=job.exit_code,
    )
    service = service.but(failure=failure).noting(failure.message, now)
    if service.updates(group):
        return _undone(service, now)
    # Waiting costs nothing. One that was not left to wait may have had machines rented for it in vain.
    if job.reason == NO_CAPACITY and run.wait_until and (group.proven or group.least == 0):
        return _paused(service, now)
    if group.proven:
        hopeless = service.setbacks + 1 >= SETBACKS_TO_FAIL and not serving
    else:
        hopeless = group.least > 0 or not serving
    if hopeless:
        return service.but(ending=Ending(status="failed", reason=failure.reason, message=failure.message))
    # Replicas that fail together run through the pauses without having waited for any.
    has_waited = run.submitted_at >= (service.not_before or run.submitted_at)
    if service.setbacks >= len(_PAUSE_SECONDS) and has_waited:
        return _given_up(service, group, now)
    return _paused(service, now)


def _paused(service: ServiceRecord, now: datetime) -> ServiceRecord:
    pause = _PAUSE_SECONDS[min(service.setbacks, len(_PAUSE_SECONDS) - 1)]
    return service.but(setbacks=service.setbacks + 1, not_before=now + timedelta(seconds=pause))


def _given_up(service: ServiceRecord, group: Group, now: datetime) -> ServiceRecord:
    version = service.version.with_group(group.but(given_up=True))
    if not group.given_up:
        service = service.noting(f"Version {version.number} is short of replicas. {GIVEN_UP}", now)
    return service.but(version=version, not_before=None)


def _undone(service: ServiceRecord, now: datetime) -> ServiceRecord:
    failed, fallback = service.version, service.fallback
    assert fallback is not None
    groups = [
        group.but(wanted=group.bounded(since.wanted)) if group.scaling and since else group
        for group in fallback.groups
        for since in [failed.group(group.name)]
    ]
    return service.but(
        version=fallback.but(groups=groups, in_place=failed.in_place),
        fallback=None,
        publication=fallback.publication,
    ).noting(describe_undoing(failed, fallback), now)


def _run_out(service: ServiceRecord, run: RunRecord, now: datetime) -> ServiceRecord:
    message = run.job.message or "A replica has reached its limit."
    if not service.version.cron:
        return service.but(ending=Ending(status="terminated", reason=run.job.reason, message=message))
    start = next_start(service.version.cron, now)
    return service.but(members={}, not_before=start).noting(f"{message} Scheduled for {clock(start)}.", now)
