"""Reading services and their replicas, and ending them. Every listing comes here, so planners are imported on use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING

from gpufleet.records.base import utc_now
from gpufleet.records.event import SYSTEM
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Context

if TYPE_CHECKING:
    from gpufleet.records.service import ServiceRecord

LOST_AFTER = timedelta(minutes=2)


def steering_lock(context: Context, service_id: str, *, wait: bool = True) -> AbstractContextManager[None]:
    """Held by whoever edits a service's record or adds a replica to it."""
    return context.hold(f"service {service_id}", wait=wait)


def service_named(store: Store, name: str) -> ServiceRecord | None:
    return next((service for service in store.services.all() if service.name == name), None)


def live_replicas(store: Store, service_id: str) -> list[RunRecord]:
    return [run for run in store.runs.live.all() if run.replica and run.replica.service_id == service_id]


def members_of(store: Store, service: ServiceRecord, replicas: Sequence[RunRecord]) -> list[RunRecord]:
    """`replicas` are the live ones. Other members have ended since the last review."""
    known = {run.id: run for run in replicas}
    return [run for run_id in service.members if (run := known.get(run_id) or store.runs.get(run_id))]


def as_it_stands(store: Store, service: ServiceRecord, replicas: Sequence[RunRecord]) -> ServiceRecord:
    """Return a service as its next review will leave it, which with no watcher may be far off."""
    from gpufleet.planning.services.outcomes import reviewed

    if service.stack or service.ending:
        return service
    return reviewed(service, members_of(store, service, replicas), utc_now(), timeouts=False)


def summarise(store: Store, service: ServiceRecord, replicas: list[RunRecord] | None = None) -> RunRecord:
    """Return the run that stands for a service. `replicas` may be fresher than those on record."""
    from gpufleet.planning.services.summaries import summary
    from gpufleet_providers.steps.publishing import service_url

    replicas = live_replicas(store, service.id) if replicas is None else replicas
    if not replicas and (service.ending or service.stack):
        # How its last replicas ended is then all that there is to tell of it.
        last = [*service.members] or [
            service.failure.run_id if service.failure else service.last_replica or ""
        ]
        replicas = [run for run_id in last if run_id and (run := store.runs.get(run_id))]
    return summary(service, replicas, service_url(store, service), utc_now())


def find_run(store: Store, run_id: str) -> RunRecord | None:
    """Return the run, or the summary of the service, with this id."""
    if service := store.services.get(run_id):
        return summarise(store, service)
    return store.runs.get(run_id) or store.past_services.with_id(run_id)


def run_named(store: Store, name: str) -> RunRecord | None:
    """Return the run or service of this name that is under way, or else the latest."""
    if service := service_named(store, name):
        return summarise(store, service)
    run = store.runs.named(name)
    past = next(store.past_services.latest_first(name), None)
    found = [each for each in (run, past) if each and not each.replica]
    return max(found, key=lambda each: (not each.finished, each.submitted_at), default=run)


def archive(store: Store, service: ServiceRecord) -> None:
    """Turn a service that is ending, and has no replica left, into history."""
    assert service.ending is not None
    ended = store.past_services.add(summarise(store, service, []))
    store.services.remove(service.id)
    what = "failed" if ended.status == "failed" else "was stopped"
    message = f"Service {service.name} {what}. {service.ending.message}".strip()
    store.events.record(f"run.{ended.status}", service.name, message, by=SYSTEM, once=service.id)


def note_silence(store: Store, instance: InstanceRecord, *, silent: bool) -> None:
    """Keep count of how long a host with replicas has not answered."""
    now = utc_now()

    def edit(run: RunRecord) -> RunRecord:
        assert run.replica is not None
        since = (run.replica.silent_since or now) if silent else None
        lost = since is not None and now - since >= LOST_AFTER
        return run.with_membership(silent_since=since, lost=lost)

    for run, job in store.runs.jobs_on(instance.id):
        if run.replica and job.sent and edit(run) != run:
            store.runs.change(run, edit)
