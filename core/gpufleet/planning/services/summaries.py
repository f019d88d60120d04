"""A service in the shape of a run, which is how commands and listings know it."""

from collections.abc import Sequence
from datetime import datetime

from gpufleet.planning.queue import clock
from gpufleet.planning.services.outcomes import GIVEN_UP
from gpufleet.planning.services.rollouts import groups_given_up, is_settled
from gpufleet.records.replicas import Ending, ReplicaState, ServiceState
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord


def summary(
    service: ServiceRecord, replicas: Sequence[RunRecord], url: str | None, now: datetime
) -> RunRecord:
    """Return a run with the service's id, and the job of each replica."""
    replicas = sorted(replicas, key=lambda run: run.replica.number if run.replica else 0)
    version, live = service.version, [run for run in replicas if not run.finished]
    ending, model = service.ending or _stranded(service, replicas), service.publication.model
    status = _status(live) if ending is None else "terminating" if live else ending.status
    state = ServiceState(
        status=status,
        url=None if ending else url,
        model=model.name if model else None,
        model_url=url + model.prefix.strip("/") if url and model and not ending else None,
        auth=service.publication.auth,
        version=version.number,
        wanted=sum(group.wanted for group in version.groups),
        settled=ending is None and (is_settled(service, replicas) or _scheduled(service, live, now)),
        waits=None if ending else _waits(service, live, now),
        replicas=[ReplicaState(run_id=run.id, membership=run.replica) for run in replicas if run.replica],
        last_replica=service.last_replica,
        failure=service.failure,
        setbacks=service.setbacks,
        ending=ending,
    )
    kinds = [f"{g.name}: {g.resources}" if version.groups[1:] else g.resources for g in version.groups]
    return RunRecord(
        id=service.id,
        name=service.name,
        type="service",
        user=service.user,
        stack=service.stack,
        submitted_at=service.submitted_at,
        resources=", ".join(kinds),
        bundle=version.bundle,
        fleets=version.fleets,
        jobs=[run.job for run in replicas],
        stop_requested=bool(ending and ending.reason in ("terminated_by_user", "aborted_by_user")),
        notes=service.notes,
        service=state,
    )


def _stranded(service: ServiceRecord, replicas: Sequence[RunRecord]) -> Ending | None:
    """Only its next `up` gives a service of a user's own stack new replicas."""
    if service.stack is None or not replicas or not all(run.finished for run in replicas):
        return None
    last = replicas[-1]
    return Ending(
        status="failed" if last.status == "failed" else "terminated",
        reason=last.job.reason,
        message=last.job.message or "",
    )


def _status(live: Sequence[RunRecord]) -> str:
    statuses = {run.status for run in live}
    return next(
        (status for status in ("running", "provisioning", "submitted") if status in statuses), "pending"
    )


def _scheduled(service: ServiceRecord, live: Sequence[RunRecord], now: datetime) -> bool:
    return bool(service.version.cron and not live and service.not_before and now < service.not_before)


def _waits(service: ServiceRecord, live: Sequence[RunRecord], now: datetime) -> str | None:
    if service.not_before and now < service.not_before:
        what = "Scheduled for" if _scheduled(service, live, now) else "The next replica is tried at"
        return f"{what} {clock(service.not_before)}."
    if groups_given_up(service.version, live):
        return GIVEN_UP
    if not any(group.wanted for group in service.version.groups if not group.router):
        return "Scaled to zero. A request starts a replica." if service.publication.wakes else None
    return next((run.waiting.reason for run in live if run.waiting), None)
