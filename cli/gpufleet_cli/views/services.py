"""What listings say of a service that they do not say of other runs."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.text import Text

from gpufleet.agent.protocol import ProbeState
from gpufleet.records.job import JobRecord
from gpufleet.records.replicas import Membership, ServiceState
from gpufleet.records.run import RunRecord
from gpufleet_control.reports.listings import RunListing
from gpufleet_control.reports.units import ago, hourly


def access_lines(run: RunRecord) -> list[str]:
    assert run.service is not None
    state = run.service
    lines = [f"  URL    {state.url}"]
    if state.model:
        lines.append(f"  Model  {state.model} at {state.model_url}")
    if state.auth:
        lines.append('  Token  -H "Authorization: Bearer $(gpufleet token)"')
    return lines


def service_status(run: RunRecord) -> str:
    assert run.service is not None
    if run.status != "running":
        return "pulling" if any(job.state == "pulling" for job in run.jobs) else run.status
    return f"running ({_ready_count(run)}/{run.service.wanted} ready)"


def service_trouble(state: ServiceState) -> str | None:
    failure = state.failure
    if failure and failure.version > state.version:
        return f"Version {failure.version} failed, so version {state.version} stays. {failure.message}"
    return " ".join(filter(None, [failure.message if failure else None, state.waits])) or None


def replica_rows(listing: RunListing) -> Iterator[tuple[str | Text, ...]]:
    run = listing.run
    if run.service is None or run.finished:
        return
    for job, replica in zip(run.jobs, run.service.replicas, strict=True):
        member = replica.membership
        group = f" {member.group}" if ":" in run.resources.split("=")[0] else ""
        status = "unreachable" if job.id in listing.silent_jobs else _replica_status(job, member)
        probes = ", ".join(map(_probe, job.serving.probes)) if job.serving else ""
        restarts = job.serving.restarts if job.serving else 0
        yield (
            f"  replica {member.number}{group}",
            job.instance or "-",
            f"version {member.revision}" + (f", probes: {probes}" if probes else ""),
            hourly(job.price),
            status + (f", {restarts} restart{'s' * (restarts > 1)}" if restarts else ""),
            ago(job.accepted_at) if job.accepted_at else "-",
        )


def service_json(run: RunRecord) -> dict[str, Any]:
    state = run.service
    if state is None:
        return {}
    return {
        "url": state.url,
        "model": {"name": state.model, "url": state.model_url} if state.model else None,
        "version": state.version,
        "replicas": {"wanted": state.wanted, "ready": _ready_count(run)},
        "settled": state.settled,
        "message": run.outcome.message if run.finished else service_trouble(state),
    }


def replica_json(run: RunRecord, job: JobRecord) -> dict[str, Any]:
    if run.service is None:
        return {}
    member = run.service.replicas[run.jobs.index(job)].membership
    return {
        "replica": member.number,
        "group": member.group,
        "version": member.revision,
        "ready": _replica_status(job, member) == "ready",
        "restarts": job.serving.restarts if job.serving else 0,
        "probes": [asdict(probe) for probe in job.serving.probes] if job.serving else [],
    }


def _ready_count(run: RunRecord) -> int:
    assert run.service is not None
    pairs = zip(run.jobs, run.service.replicas, strict=True)
    return sum(_replica_status(job, replica.membership) == "ready" for job, replica in pairs)


def _replica_status(job: JobRecord, member: Membership) -> str:
    if job.state != "running":
        return job.state
    if member.draining_since:
        return "draining"
    if job.serving is None or not job.serving.was_ready:
        return "starting"
    return "ready" if job.serving.ready and not member.lost else "not ready"


def _probe(probe: ProbeState) -> str:
    return (
        f"passing ({probe.last})"
        if probe.passes
        else f"failing ({probe.last})"
        if probe.last
        else "not tried"
    )
