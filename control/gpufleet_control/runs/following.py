"""Reading a run's log, from its host while it is there and from the store afterwards."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, HostKeyChanged, LoginRejected, Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import Note, RunRecord
from gpufleet.store.locks import LockHeld
from gpufleet.store.logs import offset_at
from gpufleet.store.project import Store
from gpufleet.store.watcher import watcher_running
from gpufleet_control.runs.starting import start
from gpufleet_providers.steps.collecting import collect_job, collect_run, host_notes
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.survey import sight
from gpufleet_providers.steps.machines.tending import note_if_gone

_RECONNECT_SECONDS = 2.0
_POLL_SECONDS = 1.0
_QUEUE_SECONDS = 5.0


def read_log(
    context: Context, run: RunRecord, rank: int, *, follow: bool, since: datetime | None = None
) -> Iterator[bytes]:
    """Yield a job's bytes, each once. With `follow`, go on through waits, retries and lost connections."""
    run.check_job(rank)
    seconds = since.timestamp() if since else None
    if not follow:
        if last := run.last_sent(rank):
            yield from _attempt(context, run, last, False, seconds)
        return
    followed = {job.id for job in run.earlier_jobs}
    with _watching_other_nodes(context, run):
        while job := _next_attempt(context, run, rank, followed):
            followed.add(job.id)
            yield from _attempt(context, run, job, True, seconds)


def wait_for_end(context: Context, run: RunRecord) -> RunRecord:
    # The log is what tells of an end at once, through waits, retries and lost connections.
    for _ in read_log(context, run, 0, follow=True, since=utc_now()):
        pass
    while not (run := collect_run(context, context.store.runs.latest(run))).finished:
        context.pause(_POLL_SECONDS)
    return run


def story(context: Context, run: RunRecord) -> list[Note]:
    """Return all that happened to a run apart from its output: rental, SSH, pull and exit."""
    notes = list(run.notes)
    for job in run.jobs:
        if instance := _host_with_log(context.store, job):
            with suppress(HostError):
                notes += host_notes(
                    context.agent(instance).notes(job.id), f"{job.name}: " if run.jobs[1:] else ""
                )
    return notes


def _next_attempt(context: Context, run: RunRecord, rank: int, followed: set[str]) -> JobRecord | None:
    """Wait until a host has a job of this rank that has not been followed, or the run has ended."""
    store, told = context.store, None
    while True:
        run = store.runs.latest(run)
        sent = (job for job in (*run.earlier_jobs, *run.jobs) if job.name == run.jobs[rank].name and job.sent)
        if job := next((job for job in sent if job.id not in followed), None):
            return job
        if run.finished:
            return None
        if run.wait and run.wait.reason != told:
            context.say(f"{run.name} is waiting. {(told := run.wait.reason)}")
        if run.queued and not run.home and not watcher_running(store):
            with suppress(LockHeld):
                run = start(context, run, wait=False, defer_to_queue=True)
        context.pause(_QUEUE_SECONDS if run.waiting and not watcher_running(store) else store.poll_seconds)


def _attempt(
    context: Context, run: RunRecord, job: JobRecord, follow: bool, since: float | None
) -> Iterator[bytes]:
    store, offset = context.store, 0
    while instance := _host_with_log(store, job := _latest(store, run, job)):
        offset, complete = yield from _from_host(context, run, job, instance, offset, follow, since)
        # It may have been collected, and so removed from its host, while it was being read.
        if complete and not follow and not _latest(store, run, job).collected:
            return
    if store.logs.has(job.id):
        yield from store.logs.read(job.id, offset, since)
    elif job.log_gap and not follow:
        raise GpufleetError(f"The log of {run.name} was not saved: {job.log_gap}.")
    elif job.started_at and not follow:
        raise GpufleetError(f"The log of {run.name} was dropped to keep the saved logs within their limit.")


def _latest(store: Store, run: RunRecord, job: JobRecord) -> JobRecord:
    run = store.runs.latest(run)
    return next((each for each in (*run.jobs, *run.earlier_jobs) if each.id == job.id), job.but(sent=False))


def _host_with_log(store: Store, job: JobRecord) -> InstanceRecord | None:
    return store.instances.host_of(job) if job.sent and not job.collected else None


def _from_host(
    context: Context,
    run: RunRecord,
    job: JobRecord,
    instance: InstanceRecord,
    offset: int,
    follow: bool,
    since: float | None,
) -> Generator[bytes, None, tuple[int, bool]]:
    """Yield what the host has. Returns the offset reached, and whether the host answered to the end."""
    agent = context.agent(instance)
    try:
        if follow:
            _report_until_running(context, run.name, job, instance)
        if since is not None and (seen := agent.job(job.id)):
            offset = max(offset, offset_at(agent.notes(job.id).log_index, since, seen.log_bytes))
        for end, chunk in agent.read_log(job.id, offset, follow):
            offset = end
            yield chunk
        collect_job(context, instance, context.store.runs.latest(run), job, agent.status())
        if follow and not _latest(context.store, run, job).collected:
            context.pause(0.5)
        return offset, True
    except Unreachable as error:
        sighting = sight(context, instance)
        note_if_gone(context, sighting)
        if not sighting.gone and sighting.status is None:
            if not follow or isinstance(error, LoginRejected | HostKeyChanged):
                where = f"The log of {run.name} is on {instance.name}, which is unreachable."
                raise GpufleetError(f"{where} {error}") from None
            context.say(f"{instance.name} is unreachable; the job carries on. Reconnecting.")
            context.pause(_RECONNECT_SECONDS)
        return offset, False


def _report_until_running(context: Context, name: str, job: JobRecord, instance: InstanceRecord) -> None:
    agent, told = context.agent(instance), None
    status = agent.status()
    while (seen := next((j for j in status.jobs if j.job_id == job.id), None)) and not (
        seen.started_at or seen.finished
    ):
        if seen.message and seen.message != told:
            context.say(f"{name}: {(told := seen.message)}")
        status = agent.wait(status.revision, _POLL_SECONDS)


@contextmanager
def _watching_other_nodes(context: Context, run: RunRecord) -> Iterator[None]:
    """While one node's log is read, notice another's failure, whether or not the watcher runs."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS) and (live := context.store.runs.live.get(run.id)):
            with suppress(GpufleetError):
                collect_run(context, live)

    if len(run.jobs) > 1:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
