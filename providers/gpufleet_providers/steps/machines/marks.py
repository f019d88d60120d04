"""Knowing a machine with no record of it: by its mark in the cloud, and the note that its Host left on it."""

import re
from datetime import UTC, datetime

from pydantic import ValidationError

from gpufleet.agent.protocol import HostStatus, JobStatus
from gpufleet.errors import is_full
from gpufleet.offers import CloudMachine
from gpufleet.records.base import FORMAT, utc_now
from gpufleet.records.instance import InstanceRecord, Rental
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet_providers.clouds.registry import Backend
from gpufleet_providers.steps.collecting import host_notes
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.settling import ssh_target

# Ids and names come from the host, and become parts of file names here.
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,99}")


def as_listed(instance_id: str, machine: CloudMachine) -> InstanceRecord:
    """Return what the cloud's list alone says of a marked machine, which is enough to log in."""
    rental = Rental(
        mark=machine.mark, approved=[], machine_id=machine.id, machine_name=machine.name, marked=True
    )
    return InstanceRecord(
        id=instance_id,
        number=0,
        fleet="adopted",
        created_at=utc_now(),
        phase="ready",
        rental=rental,
        target=ssh_target(machine),
    )


def as_noted(context: Context, backend: Backend, listed: InstanceRecord) -> InstanceRecord | None:
    """Return the record in a machine's note, or None if it has no note of its own. Raises HostError."""
    assert listed.rental is not None
    text = context.agent(listed).note() if listed.target else None
    try:
        noted = InstanceRecord.model_validate_json(text or "")
    except ValidationError:
        return None
    if noted.id != listed.id or noted.order is None or noted.format > FORMAT:
        return None
    # Whoever is root on the machine can write its note, so the note never says what to call or delete.
    offer = noted.order.offer.model_copy(update={"backend": backend.name})
    order = noted.order.but(offer=offer, account=backend.cloud.account)
    return noted.but(
        phase="ready", rental=listed.rental.but(order=order), target=listed.target, host_keys="", expected=[]
    )


def copy_logs(context: Context, instance: InstanceRecord, status: HostStatus) -> None:
    """Put finished jobs that this home does not know into its history. The host keeps its own copies."""
    runs = context.store.runs
    known = {job.id for _, job in runs.jobs_on(instance.id)}
    for job in status.jobs:
        wanted = job.finished and job.job_id not in known and _PLAIN.fullmatch(job.job_id)
        if wanted and not (context.store.logs.has(job.job_id) and runs.get(job.job_id)):
            try:
                _copy_log(context, instance, job)
            except OSError as error:
                if not is_full(error):
                    raise
                # A full disk must not stop a teardown.
                context.say(f"{instance.name}: there is no room here for the log of {job.name}")


def _copy_log(context: Context, instance: InstanceRecord, job: JobStatus) -> None:
    store, agent = context.store, context.agent(instance)
    notes = agent.notes(job.job_id)
    store.logs.save(job.job_id, agent.read_log(job.job_id), notes.log_index)
    name = job.name if job.name and _PLAIN.fullmatch(job.name) else job.job_id
    record = JobRecord(
        id=job.job_id, name=name, sent=True, instance=instance.name, backend=instance.backend
    ).seen_as(job)
    run = RunRecord(
        id=job.job_id,
        # The first job goes by its run's name, and any other by its own.
        name=name.removesuffix("-0-0"),
        user="unknown",
        submitted_at=datetime.fromtimestamp(job.submitted_at, UTC),
        jobs=[record],
        notes=host_notes(notes),
    )
    store.runs.archive(store.runs.add(run))
    context.say(f"{instance.name}: saved the log of {run.name}")
