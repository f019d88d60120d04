"""Runs as they are now. Nothing here starts Pulumi."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

from gpufleet.planning.queue import in_order
from gpufleet.planning.sighting import Sighting
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.observing import as_seen, without_host
from gpufleet_providers.steps.services import as_it_stands, find_run, live_replicas, summarise

if TYPE_CHECKING:
    from gpufleet.records.service import ServiceRecord

LISTING_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class RunListing:
    run: RunRecord
    silence: str | None = None
    """Why its host did not answer. The run is then shown as it was last seen."""
    position: int | None = None
    """Its place, from 1, among the runs that wait for capacity."""
    silent_jobs: list[str] = field(default_factory=list)
    """The ids of a service's jobs whose hosts did not answer."""


def list_runs(context: Context, *, finished: int | None) -> list[RunListing]:
    """Return the runs under way and up to `finished` others (None for all), the latest first."""
    store = context.store
    hosts = {host for run in store.runs.live.all() for host in _hosts_of(run)}
    # Rented hosts without a job are not asked, unless they may have deleted themselves.
    hosts |= {instance.id for instance in store.instances.live.all() if instance.policy.deletes_itself}
    seen = look_at(context, filter(None, map(store.instances.get, hosts)), hurried=True)
    live = store.runs.live.all()
    queue = {
        run.id: place
        for place, run in enumerate((r for r in in_order(live, utc_now()) if r.waiting), start=1)
    }
    listings = [replace(_listed(run, seen), position=queue.get(run.id)) for run in live]
    known = {listing.run.id for listing in listings}
    services = {service.id: _service_listed(context, service, listings) for service in store.services.all()}
    # A stack's first replicas start before their service is on record.
    listings = [e for e in listings if not (e.run.replica and e.run.replica.service_id in services)]
    listings += services.values()
    known |= {listing.run.id for listing in listings}
    for past in (
        (run for run in store.runs.history() if not run.replica),
        store.past_services.latest_first(),
    ):
        listings += [RunListing(run) for run in islice(past, finished) if run.id not in known]
    listings.sort(key=lambda listing: listing.run.submitted_at, reverse=True)
    shown = {
        listing.run.id for listing in islice((entry for entry in listings if entry.run.finished), finished)
    }
    return [listing for listing in listings if not listing.run.finished or listing.run.id in shown]


def current(context: Context, run: RunRecord) -> RunListing:
    if run.service and (service := context.store.services.get(run.id)):
        return _service_listed(context, service, _replicas_listed(context, run.id))
    if run.service:
        return RunListing(find_run(context.store, run.id) or run)
    seen = look_at(context, filter(None, map(context.store.instances.get, _hosts_of(run))))
    return _listed(context.store.runs.latest(run), seen)


def replicas_now(context: Context, service_id: str) -> list[RunRecord]:
    """Return a service's replicas with what their hosts say of them now."""
    return runs_now(context, live_replicas(context.store, service_id))


def runs_now(context: Context, runs: Sequence[RunRecord]) -> list[RunRecord]:
    """For plans: unlike a listing, it does not put on record that a machine has gone."""
    from gpufleet_providers.steps.machines.survey import survey

    hosts = filter(None, map(context.store.instances.get, {host for run in runs for host in _hosts_of(run)}))
    sightings = survey(context, list(hosts), timeout=LISTING_TIMEOUT_SECONDS)
    return [as_sighted(run, sightings) for run in runs]


def as_sighted(run: RunRecord, sightings: list[Sighting]) -> RunRecord:
    run = _listed(run, sightings).run
    for lost in (sighting for sighting in sightings if sighting.gone):
        for job in run.jobs:
            if job.instance_id == lost.instance.id and not job.finished:
                run = without_host(
                    run, job_id=job.id, instance=lost.instance, at=lost.at, interrupted=lost.interrupted
                )
    return run


def _replicas_listed(context: Context, service_id: str) -> list[RunListing]:
    hosts = {host for run in live_replicas(context.store, service_id) for host in _hosts_of(run)}
    seen = look_at(context, filter(None, map(context.store.instances.get, hosts)))
    return [_listed(run, seen) for run in live_replicas(context.store, service_id)]


def _service_listed(context: Context, service: "ServiceRecord", replicas: list[RunListing]) -> RunListing:
    own = [each for each in replicas if each.run.replica and each.run.replica.service_id == service.id]
    silent = {each.run.job.id: each.silence for each in own if each.silence}
    silence = next(iter(silent.values())) if silent and len(silent) == len(own) else None
    runs = [each.run for each in own]
    run = summarise(context.store, as_it_stands(context.store, service, runs), runs)
    return RunListing(run, silence, silent_jobs=list(silent))


def look_at(
    context: Context, instances: Iterable[InstanceRecord], *, hurried: bool = False
) -> list[Sighting]:
    """Ask hosts, and put faults and vanished machines on record. A table is `hurried`, as somebody waits for it."""
    if not (asked := list(instances)):
        return []
    from gpufleet_providers.steps.machines.survey import glance, survey
    from gpufleet_providers.steps.measuring import note_faults

    sightings = (glance if hurried else survey)(context, asked, timeout=LISTING_TIMEOUT_SECONDS)
    for sighting in sightings:
        if sighting.gone:
            from gpufleet_providers.steps.machines.tending import note_if_gone

            note_if_gone(context, sighting)
        note_faults(context.store, sighting)
    return sightings


def _hosts_of(run: RunRecord) -> set[str]:
    return {job.instance_id for job in run.jobs if job.instance_id and job.sent and not job.finished}


def _listed(run: RunRecord, sightings: list[Sighting]) -> RunListing:
    hosts, silence = _hosts_of(run), None
    for sighting in sightings:
        if sighting.instance.id in hosts:
            run = as_seen(run, sighting.status) if sighting.status else run
            silence = silence or (None if sighting.status else sighting.problem)
    return RunListing(run, silence)
