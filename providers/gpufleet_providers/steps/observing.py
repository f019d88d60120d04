"""A run as it stands, given what its hosts say or that one is gone. Nothing is stored."""

from datetime import datetime

from gpufleet.agent.protocol import HostStatus, JobStatus
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import INTERRUPTED, RunRecord

_CLOCK_TOLERANCE_SECONDS = 30
"""A smaller difference between a host's clock and ours is only the age of its answer."""
SIBLING_ENDED = "Another node of the run has ended."


def as_seen(run: RunRecord, status: HostStatus) -> RunRecord:
    """Return a run with what one host says of it."""
    for seen in status.jobs:
        if run.find_job(seen.job_id):
            run = with_status(run, seen, status)
    return run


def with_status(run: RunRecord, seen: JobStatus, status: HostStatus) -> RunRecord:
    offset = utc_now().timestamp() - status.now
    by_sibling = seen.reason == "terminated_by_user" and run.ending and not run.stop_requested

    def update(job: JobRecord) -> JobRecord:
        after = job.seen_as(seen, offset if abs(offset) > _CLOCK_TOLERANCE_SECONDS else 0.0)
        return (
            after.but(reason="terminated_by_server", message=SIBLING_ENDED)
            if by_sibling and not job.finished
            else after
        )

    return run.with_job(seen.job_id, update)


def without_host(
    run: RunRecord, job_id: str, instance: InstanceRecord, at: datetime, interrupted: bool
) -> RunRecord:
    job = run.find_job(job_id)
    if job is None or job.collected:
        return run
    if not run.sent:
        return run if run.ending else run.unplaced()
    state, reason = (
        ("terminated", "terminated_by_user") if run.stop_requested else ("failed", "instance_unreachable")
    )
    text = f"{instance.name} was gone before the job's end was seen, so its outcome is unknown."
    if interrupted and not run.stop_requested:
        reason, text = INTERRUPTED, f"{instance.backend} took {instance.name} back while the job ran."
    # A machine deletes itself only when idle, so its job had ended, perhaps well.
    unknown = instance.policy.deletes_itself and not (job.finished or interrupted)
    gap = f"it went with {instance.name}" if job.sent else None
    ended = job.ended(state, reason, text, at).but(collected=True, outcome_unknown=unknown, log_gap=gap)
    return run.with_job(job_id, lambda _: ended).noting(ended.message or text, at)
