"""Bringing what hosts know of jobs into the project's records: their states, and at the end their logs."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from gpufleet.agent.protocol import HostStatus, JobNotes, JobStatus
from gpufleet.errors import GpufleetError, is_full
from gpufleet.hosts.client import Agent, HostError, Unreachable
from gpufleet.planning.nodes import free_to_start
from gpufleet.planning.queue import repeated
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import Note, RunRecord
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.measuring import save_samples
from gpufleet_providers.steps.observing import SIBLING_ENDED, with_status, without_host
from gpufleet_providers.steps.transfers import save_outputs


def conclude(
    store: Store, run: RunRecord, edit: Callable[[RunRecord], RunRecord] = lambda run: run
) -> RunRecord:
    """Edit a run and draw the consequences: its other nodes end, it is queued again, or it becomes history."""

    def with_consequences(current: RunRecord) -> RunRecord:
        edited, now = edit(current), utc_now()
        if edited.ending:
            edited = edited.ended("terminated", "terminated_by_server", SIBLING_ENDED, now)
        return repeated(edited, now)

    # Before the run can become history, so that its volumes never look long unused.
    store.volumes.note_use({name for names in run.volumes for name in names}, utc_now())
    return store.runs.archive(run, with_consequences)


def collect_all(context: Context, instance: InstanceRecord, status: HostStatus) -> None:
    failures = []
    for run, job in context.store.runs.jobs_on(instance.id):
        try:
            if job.sent and not job.collected:
                _keep_together(context, collect_job(context, instance, run, job, status))
        except HostError:
            raise
        except GpufleetError as error:
            # Outputs that cannot be saved must not keep the other jobs' logs on the host.
            failures.append(str(error))
    if failures:
        raise GpufleetError("\n".join(failures))


def collect_run(context: Context, run: RunRecord) -> RunRecord:
    """Ask each of a run's hosts. One that is silent is left as it was last seen."""
    for job, instance in _on_hosts(context.store, run):
        with suppress(Unreachable):
            run = collect_job(context, instance, run, job, context.agent(instance).status())
    return _keep_together(context, run)


def collect_job(
    context: Context, instance: InstanceRecord, run: RunRecord, job: JobRecord, status: HostStatus
) -> RunRecord:
    """Store a job's state. If it has ended, save its outputs and log, and free its disk."""
    store, agent = context.store, context.agent(instance)
    seen = next((each for each in status.jobs if each.job_id == job.id), None) or agent.job(job.id)
    if run.ending and not (seen and seen.finished):
        seen = agent.stop(job.id)
    if seen is None:
        return _lost(store, instance, run, job) if job.accepted_at else run
    seen = agent.advance(seen)
    run = store.runs.change(run, partial(with_status, seen=seen, status=status))
    if not seen.finished:
        return run
    lock = f"the log of {job.name} {job.id[:8]}"
    with store.locks.hold(lock):
        current = store.runs.latest(run).find_job(job.id)
        if current and not current.collected:
            outputs = save_outputs(context, agent, run, job) if seen.outputs else []
            notes, gap = _save_log(context, agent, seen)
            save_samples(store, agent, current)
            story = host_notes(notes, f"{job.name}: " if len(run.jobs) > 1 else "")
            conclude(store, run, partial(_collected, job_id=job.id, gap=gap, story=story, outputs=outputs))
            store.instances.change(instance, lambda i: i.but(last_active_at=current.finished_at))
            if gap is None:
                with suppress(HostError):
                    agent.forget(job.id)
    store.locks.discard(lock)
    return store.runs.latest(run)


def write_off(
    context: Context, instance: InstanceRecord, at: datetime, *, interrupted: bool = False
) -> list[RunRecord]:
    """End the jobs of an instance that is gone. Returns the runs whose logs went with it."""
    lost = []
    for run, job in context.store.runs.jobs_on(instance.id):
        if not job.collected:
            edit = partial(without_host, job_id=job.id, instance=instance, at=at, interrupted=interrupted)
            conclude(context.store, run, edit)
            lost += [run] if job.sent else []
    return lost


def host_notes(notes: JobNotes, prefix: str = "") -> list[Note]:
    return [
        Note(at=datetime.fromtimestamp(line.at, UTC), text=prefix + line.text) for line in notes.diagnostics
    ]


def _keep_together(context: Context, run: RunRecord) -> RunRecord:
    """Open the gates of a run's nodes when all are set up, and end them all when one has ended badly."""
    if len(run.jobs) == 1:
        return run
    starting = {job.id for job in free_to_start(run)}
    for job, instance in _on_hosts(context.store, run):
        # A host that is silent now has this done when it is next tended.
        with suppress(Unreachable):
            if run.ending:
                collect_job(context, instance, run, job, context.agent(instance).status())
            elif job.id in starting:
                context.agent(instance).proceed(job.id)
    return context.store.runs.latest(run)


def _on_hosts(store: Store, run: RunRecord) -> list[tuple[JobRecord, InstanceRecord]]:
    jobs = [job for job in run.jobs if job.sent and not job.collected]
    return [(job, instance) for job in jobs if (instance := store.instances.host_of(job))]


def _collected(
    run: RunRecord, job_id: str, gap: str | None, story: list[Note], outputs: list[str]
) -> RunRecord:
    for note in story:
        run = run.noting(note.text, note.at)
    return run.with_job(
        job_id, lambda job: job.but(collected=True, log_gap=gap or job.log_gap, output_notes=outputs)
    )


def _save_log(context: Context, agent: Agent, job: JobStatus) -> tuple[JobNotes, str | None]:
    """Return the job's notes, and why its log was not saved. Silence is worth another try, so it raises."""
    notes = JobNotes()
    try:
        notes = agent.notes(job.job_id)
        context.store.logs.save(job.job_id, agent.read_log(job.job_id), notes.log_index)
    except Unreachable:
        raise
    except HostError as error:
        return notes, f"its host no longer had it: {error}" if job.log_bytes else None
    except OSError as error:
        if not is_full(error):
            raise
        return notes, f"there was no room for it in {context.store.folder}"
    return notes, None


def _lost(store: Store, instance: InstanceRecord, run: RunRecord, job: JobRecord) -> RunRecord:
    text = f"{instance.name} no longer knows of the job: its agent's folder was removed."

    def end(current: JobRecord) -> JobRecord:
        ended = current.ended("failed", "executor_error", text, utc_now())
        return ended.but(collected=True, outcome_unknown=True, log_gap="its host lost it")

    return conclude(store, run, lambda r: r.with_job(job.id, end))
