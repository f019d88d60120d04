"""One service's part of reconcile. It starts no Pulumi: a replica that it adds is a run in the queue."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpufleet.hosts.client import HostError, Unreachable
from gpufleet.planning.services.outcomes import is_late
from gpufleet.planning.services.replicas import new_replica, place, replica_spec
from gpufleet.planning.services.revising import revised
from gpufleet.planning.services.rollouts import is_current, next_moves
from gpufleet.records.base import utc_now
from gpufleet.records.event import SYSTEM
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.replicas import Ending
from gpufleet.records.run import RunRecord, Wait
from gpufleet.records.service import Group, ServiceRecord
from gpufleet.spec.runs import ServiceSpec
from gpufleet.store.project import Store
from gpufleet_providers.steps.collecting import collect_job
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import address_of
from gpufleet_providers.steps.machines.survey import sight
from gpufleet_providers.steps.machines.tending import note_if_gone
from gpufleet_providers.steps.publishing import publish, revive_proxy, traffic_of
from gpufleet_providers.steps.services import archive, live_replicas, members_of, note_silence, steering_lock
from gpufleet_providers.steps.stopping import stop

_ROUNDS = 4
"""One move often makes the next possible at once: a replica drains, stops, and is replaced."""


def steer(context: Context, service_id: str, *, wait: bool = True, attended: bool = False) -> None:
    """Take a service as far towards what it wants as it can go without waiting.

    With `attended`, the caller starts the replicas that are added, so the watcher holds back for a moment.
    """
    for _ in range(_ROUNDS):
        with steering_lock(context, service_id, wait=wait):
            service = context.store.services.get(service_id)
            if service is None or _is_for_a_teammate(context, service):
                return
            moved, to_stop = _step(context, service, attended)
        # A replica may take minutes to stop, and other moves must not wait for that.
        for run in to_stop:
            with suppress(Unreachable):
                stop(context, run)
        if not moved:
            return


def _is_for_a_teammate(context: Context, service: ServiceRecord) -> bool:
    """In a shared project, requests are counted only by the proxy of the member who submitted the service."""
    if service.home is None or service.ending:
        return False
    return service.version.scales or context.store.instances.are_out_of_reach(service.version.fleets)


def end_service(context: Context, service_id: str, *, abort: bool = False) -> None:
    """Stop every replica. If a host is silent this raises, and reconcile finishes the job."""
    store = context.store
    ending = Ending(status="terminated", reason="aborted_by_user" if abort else "terminated_by_user")
    with steering_lock(context, service_id):
        if service := store.services.change(service_id, lambda s: s.but(ending=s.ending or ending)):
            store.events.record("run.stopping", service.name, f"Asked to stop service {service.name}")
    with ThreadPoolExecutor(32) as pool:
        stops = [pool.submit(stop, context, run, abort=abort) for run in live_replicas(store, service_id)]
    for outcome in stops:
        outcome.result()
    steer(context, service_id)


def looked_at(context: Context, replicas: Sequence[RunRecord]) -> list[RunRecord]:
    """Store what replicas' hosts say of them, or else that a host is silent or gone. Each is asked once."""
    store = context.store
    on_hosts = [run for run in replicas if run.job.sent and not run.job.collected]
    host_ids = dict.fromkeys(run.job.instance_id for run in on_hosts if run.job.instance_id)
    for instance in filter(None, map(store.instances.get, host_ids)):
        if not instance.home:
            _look_at_host(context, instance, [run for run in on_hosts if run.job.instance_id == instance.id])
    return list(map(store.runs.latest, replicas))


def _look_at_host(context: Context, instance: InstanceRecord, replicas: Sequence[RunRecord]) -> None:
    sighting = sight(context, instance)
    note_if_gone(context, sighting)
    note_silence(context.store, instance, silent=sighting.status is None)
    if sighting.status:
        with suppress(Unreachable):
            for run in replicas:
                collect_job(context, instance, run, run.job, sighting.status)


def whole_spec(store: Store, service: ServiceRecord) -> ServiceSpec:
    return ServiceSpec.from_stored(store.keys.unseal(service.version.sealed_spec))


def seconds_to_next_look(store: Store, service: ServiceRecord) -> float:
    """A change of the records is a reason to look as well."""
    replicas = live_replicas(store, service.id)
    asleep = service.publication.wakes and not all(group.wanted for group in service.version.groups)
    if asleep or any(run.replica and run.replica.draining_since for run in replicas):
        return 1.0
    return (
        5.0 if _needs_traffic(service, replicas) or service.not_before or service.publication.routed else 30.0
    )


def _needs_traffic(service: ServiceRecord, replicas: Sequence[RunRecord]) -> bool:
    scales = service.version.scales and not service.ending
    return scales or any(run.replica and run.replica.draining_since for run in replicas)


def _step(context: Context, before: ServiceRecord, attended: bool) -> tuple[bool, list[RunRecord]]:
    store = context.store
    replicas = live_replicas(store, before.id)
    replicas = _replacing(
        replicas, looked_at(context, [r for r in replicas if is_late(before, r, utc_now())])
    )
    if before.ending and not replicas:
        archive(store, before)
        publish(context)
        return False, []
    if not before.ending:
        revive_proxy(context)
    if before.stack and not before.ending:
        return False, []
    # A teammate's watcher would take the quiet of its own proxy for the end of the submitter's requests.
    counts = _needs_traffic(before, replicas) and (attended or before.home is None)
    traffic, now = traffic_of(context, before) if counts else None, utc_now()
    service, events = revised(before, members_of(store, before, replicas), replicas, traffic, now)
    moves = next_moves(service, replicas, traffic, now)
    service, added = _with_replicas(store, service, replicas, moves.add, attended)
    for run in moves.drain:
        service = service.noting(f"{run.job.name} takes no new requests, and stops after its last.", now)
    if service != before:
        # A member without a run is forgotten, whereas a run that is no member is stopped.
        store.services.put(service)
    for kind, text in events:
        store.events.record(kind, service.name, f"{service.name}: {text}", by=SYSTEM)
    for run in added:
        store.runs.add(run)
    leaving = [store.runs.change(run, lambda r: r.with_membership(draining_since=now)) for run in moves.drain]
    leaving += [store.runs.change(run, _asked_to_stop) for run in moves.stop]
    if moves.drain or (service.publication, service.members) != (before.publication, before.members):
        publish(context)
    if service.publication.routed:
        _tell_routers(context, _replacing(replicas, leaving))
    return bool(moves) or service.ending != before.ending, moves.stop


def _replacing(runs: Sequence[RunRecord], fresher: Sequence[RunRecord]) -> list[RunRecord]:
    return list({run.id: run for run in (*runs, *fresher)}.values())


def _asked_to_stop(run: RunRecord) -> RunRecord:
    return run.but(stop_requested=True) if run.sent and not run.finished else run


def _with_replicas(
    store: Store,
    service: ServiceRecord,
    replicas: Sequence[RunRecord],
    wanted: Sequence[tuple[Group, int]],
    attended: bool,
) -> tuple[ServiceRecord, list[RunRecord]]:
    if not wanted:
        return service, []
    spec, now, added = whole_spec(store, service), utc_now(), []
    staying = [run for run in replicas if run.id in service.members and not run.finished]
    rolling = not all(is_current(service.version, run) for run in staying)
    for group, slot in wanted:
        run = new_replica(service, spec, group, slot, now, rolling=rolling).but(
            sealed_spec=store.keys.seal(replica_spec(spec, group.name).to_stored()),
            wait=None if attended else Wait(reason="It is about to be placed.", try_at=now),
        )
        added.append(run)
        service = service.but(
            members={**service.members, run.id: False},
            next_number=service.next_number + 1,
            last_replica=run.id,
        ).noting(f"Adding {run.job.name}, of version {service.version.number}.", now)
    holders = {place(r.replica.group, r.replica.slot): r.id for r in (*staying, *added) if r.replica}
    return service, [
        run.with_membership(peers={key: holders[key] for key in run.replica.addresses.values()})
        for run in added
        if run.replica
    ]


def _tell_routers(context: Context, replicas: Sequence[RunRecord]) -> None:
    """Give each router's host the workers that should be on its list, unless they are."""
    store = context.store
    workers = {
        run.job.id: f"{address}:{run.job.claim.ports[0]}"
        for run in replicas
        if run.replica and run.ready and not (run.replica.router or run.replica.draining_since or run.ending)
        if run.job.claim and run.job.claim.ports and (address := address_of(store, run.job))
    }
    for run in replicas:
        instance = store.instances.host_of(run.job)
        if not (instance and run.replica and run.replica.router == "smg" and run.job.accepted_at):
            continue
        if run.replica.workers != workers and not run.ending:
            with suppress(HostError):
                context.agent(instance).set_workers(run.job.id, workers)
                store.runs.change(run, lambda r: r.with_membership(workers=workers))
