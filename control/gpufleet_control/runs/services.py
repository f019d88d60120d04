"""Applying, awaiting, reading and stopping services."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from gpufleet.bundles.keeping import keep
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import Unreachable
from gpufleet.planning.services.rollouts import is_current
from gpufleet.planning.services.updates import with_version
from gpufleet.records.base import utc_now
from gpufleet.records.replicas import Ending
from gpufleet.records.run import NO_CAPACITY, Note, RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet.store.watcher import watcher_running
from gpufleet_control.changes import RunChange
from gpufleet_control.runs import following
from gpufleet_control.runs.starting import start, start_all
from gpufleet_control.runs.submitting import RUN_NAMES
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.publishing import publish
from gpufleet_providers.steps.services import (
    archive,
    find_run,
    live_replicas,
    service_named,
    steering_lock,
    summarise,
)
from gpufleet_providers.steps.steering import end_service, looked_at, steer

_POLL_SECONDS = 1.0


def submit(context: Context, change: RunChange, *, allow_downtime: bool) -> RunRecord:
    store, plan = context.store, change.service
    if plan is None:
        return change.run
    if change.problem:
        return _refused(store, change, plan.record)
    if plan.downtime and not allow_downtime:
        raise GpufleetError(f"{change.name} is unchanged. {plan.downtime} Allow downtime to go on.")
    if change.bundle:
        keep(store, change.bundle, context.say)
    version = plan.record.version.but(sealed_spec=store.keys.seal(change.spec.to_stored()))
    with context.hold(RUN_NAMES):
        _catch_up(context, change.name)
        with steering_lock(context, plan.record.id):
            service = _successor(store, change, plan.record.but(version=version))
            text = f"Version {version.number} is applied by {store.user}."
            store.services.put(service.noting(text, utc_now()))
    kind = "run.submitted" if change.action == "create" else "run.updated"
    store.events.record(kind, change.name, f"Applied version {version.number} of service {change.name}")
    return summarise(store, service)


def start_replicas(context: Context, run: RunRecord) -> RunRecord:
    """Take a service's first step: publish it, and start the replicas that can start now."""
    if not run.finished:
        publish(context)
        steer(context, run.id, attended=True)
        start_all(context, [replica for replica in live_replicas(context.store, run.id) if replica.queued])
        _nudge(context, run.id, wait=True)
    return _latest(context.store, run)


def wait_until_settled(context: Context, run: RunRecord) -> RunRecord:
    """Return once this version serves, has been undone or has failed. It goes on without the caller."""
    assert run.service is not None
    version, told = run.service.version, {note.text for note in run.notes}
    while True:
        _nudge(context, run.id)
        run = _latest(context.store, run)
        state = run.service
        assert state is not None
        news = [note.text for note in run.notes] + [state.waits or ""]
        news += [f"{job.name}: {job.message}" for job in run.jobs if job.message and not job.finished]
        for text in news:
            if text and text not in told:
                told.add(text)
                context.say(text)
        failed = state.failure and state.failure.version >= version and state.setbacks
        # A replica on a silent host may never be seen to stop.
        stranded = state.ending and all(each.membership.lost for each in state.replicas)
        if run.finished or state.settled or failed or stranded:
            publish(context)
            return run
        context.pause(_POLL_SECONDS)


def stop(context: Context, run: RunRecord, *, abort: bool) -> RunRecord:
    try:
        if run.finished:  # It has failed unseen, and goes into history as failed.
            _review(context, run.id, wait=True)
        end_service(context, run.id, abort=abort)
    except Unreachable as error:
        raise GpufleetError(
            f"A host of {run.name} is unreachable, so a replica may still be running. {error} "
            "The request is on record, and reconcile stops it once the host answers."
        ) from None
    return _latest(context.store, run)


def replica_of(store: Store, run: RunRecord, number: int | None) -> RunRecord:
    """Return one replica's run: by default a ready one, or else the latest."""
    assert run.service is not None
    listed = [found for each in run.service.replicas if (found := store.runs.get(each.run_id))]
    if number is None:
        latest = listed[-1] if listed else store.runs.get(run.service.last_replica or "-")
        if chosen := next((replica for replica in listed if replica.ready), latest):
            return chosen
        raise GpufleetError(f"{run.name} has had no replica yet. {run.service.waits or ''}".strip())
    for replica in (each for runs in (listed, store.runs.history(run.name)) for each in runs):
        if replica.replica and (replica.replica.service_id, replica.replica.number) == (run.id, number):
            return replica
    raise GpufleetError(f"{run.name} has no replica {number}. `gpufleet ps -v` lists those that it has.")


def follow_log(context: Context, run: RunRecord, since: datetime | None) -> Iterator[bytes]:
    """Yield the log of one replica of the current version, then of its successor, until there is none."""
    assert run.service is not None
    store, version, followed = context.store, run.service.version, set()
    while (service := store.services.get(run.id)) and service.version.number >= version:
        current = [
            replica
            for replica in filter(None, map(store.runs.get, [*service.members, service.last_replica or "-"]))
            if replica.replica and replica.id not in followed and not replica.replica.draining_since
            if is_current(service.version, replica)
        ]
        if current:
            first = max(current, key=lambda replica: replica.replica.revision if replica.replica else 0)
            followed.add(first.id)
            yield from following.read_log(context, first, 0, follow=True, since=since)
        elif summarise(store, service).finished:
            break
        else:
            context.pause(_POLL_SECONDS)
        if not watcher_running(store):
            _nudge(context, run.id)
    # It may have ended faster than it could be followed.
    state = _latest(store, run).service
    assert state is not None
    last = store.runs.get(state.failure.run_id if state.failure else state.last_replica or "-")
    if last and last.id not in followed and last.job.started_at and (state.failure or not followed):
        yield from following.read_log(context, last, 0, follow=False, since=since)


def story(context: Context, run: RunRecord) -> list[Note]:
    assert run.service is not None
    state = run.service
    ids = [*(each.run_id for each in state.replicas), *([state.failure.run_id] if state.failure else [])]
    notes = [
        note.but(text=f"{replica.job.name}: {note.text}")
        for replica in filter(None, map(context.store.runs.get, dict.fromkeys(ids)))
        for note in following.story(context, replica)
    ]
    return sorted([*run.notes, *notes], key=lambda note: note.at)


def _nudge(context: Context, service_id: str, *, wait: bool = False) -> None:
    """Do the watcher's work for one service, so that a command needs no watcher, nor waits for its next look."""
    store = context.store
    _review(context, service_id, wait=wait)
    for replica in live_replicas(store, service_id):
        due = replica.waiting is None or replica.waiting.try_at <= utc_now()
        if replica.queued and due:
            with suppress(LockHeld):
                start(context, replica, wait=False, defer_to_queue=True)


def _review(context: Context, service_id: str, *, wait: bool) -> None:
    looked_at(context, live_replicas(context.store, service_id))
    with suppress(LockHeld):
        steer(context, service_id, wait=wait, attended=True)


def _latest(store: Store, run: RunRecord) -> RunRecord:
    return find_run(store, run.id) or run


def _catch_up(context: Context, name: str) -> None:
    """A version that became ready unseen would otherwise be dropped as useless, with no way back to it."""
    if earlier := service_named(context.store, name):
        _review(context, earlier.id, wait=True)
    if (earlier := service_named(context.store, name)) and earlier.ending:
        stop(context, summarise(context.store, earlier), abort=False)


def _successor(store: Store, change: RunChange, planned: ServiceRecord) -> ServiceRecord:
    """Return the record to store, which takes in what has happened to the service since it was planned."""
    current, now = service_named(store, planned.name), utc_now()
    task = any(
        run.name == planned.name and not (run.replica or run.finished) for run in store.runs.live.all()
    )
    if change.action == "create" and not (current or task):
        return planned.but(submitted_at=now)
    if current is None or (current.id, current.versions + 1) != (planned.id, planned.version.number):
        raise GpufleetError(f"{planned.name} has just been changed by another command. Apply it again.")
    return with_version(current, planned.version, now)


def _refused(store: Store, change: RunChange, planned: ServiceRecord) -> RunRecord:
    """A new service that cannot start goes on record as failed. An update that cannot changes nothing."""
    if change.action != "create":
        return _latest(store, change.run)
    archive(
        store, planned.but(ending=Ending(status="failed", reason=NO_CAPACITY, message=change.problem or ""))
    )
    return _latest(store, change.run)
