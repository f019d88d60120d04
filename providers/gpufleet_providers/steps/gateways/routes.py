"""Making gateways agree with the records, and asking them what they have seen."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from gpufleet.errors import GpufleetError
from gpufleet.hosts import gateway as calls
from gpufleet.hosts.client import Agent, HostError
from gpufleet.proxy.table import Service, Table
from gpufleet.records.base import utc_now
from gpufleet.records.gateway import Admission, GatewayRecord
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.records.traffic import Traffic
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Cancelled, Context
from gpufleet_providers.steps.gateways.tables import full_table, has_tls, key_pair, services_on, side_files

RETRY_AFTER = timedelta(seconds=30)
RECHECK_AFTER = timedelta(minutes=5)
"""Tokens expire with no change to any record."""


def routes_lock(name: str) -> str:
    return f"the routes of gateway {name}"


def host_of(store: Store, gateway: GatewayRecord) -> InstanceRecord | None:
    instance = store.instances.live.get(gateway.instance_id) if gateway.instance_id else None
    return instance if instance and instance.phase == "ready" else None


def gateway_url(store: Store, service: ServiceRecord) -> str | None:
    gateway = _gateway_of(store, service)
    if gateway is None or gateway.domain is None:
        return None
    return f"{'https' if has_tls(gateway, service) else 'http'}://{service.name}.{gateway.domain}/"


def publish_gateways(context: Context) -> None:
    """A gateway that is down must not hold up the others, or the local proxy. Reconcile tries it again."""
    for gateway in context.store.gateways.all():
        try:
            give_routes(context, gateway.id)
        except Cancelled:
            raise
        except GpufleetError as error:
            context.say(str(error))


def give_routes(context: Context, name: str, *, afresh: bool = False) -> None:
    """Return once a gateway routes as the records say. `afresh` assumes nothing of what any host was told."""
    store = context.store
    with context.hold(routes_lock(name)):
        gateway = store.gateways.get(name)
        if gateway is None or gateway.deleting:
            return
        instance = host_of(store, gateway)
        if instance is None or gateway.folder is None:
            store.gateways.change(name, lambda g: g.but(retry_at=None))
            return
        services, runs = services_on(store, gateway), store.runs.live.all()
        gateway, problems = _with_keys(context, gateway, _replicas(services, runs), afresh)
        table, files = full_table(store, gateway, services, runs), side_files(store, gateway)
        routes: str | None = hashlib.sha256(json.dumps([table.to_json(), files]).encode()).hexdigest()
        if afresh or routes != gateway.routes:
            store.gateways.change(name, lambda g: g.but(routes=None, retry_at=utc_now() + RETRY_AFTER))
            ready = {run.job.id for run in runs if run.ready and not _is_leaving(run)}
            if trouble := _put_in_force(context.agent(instance), gateway.uid, table, files, ready):
                routes, problems = None, [*problems, trouble]
        problem = " ".join(problems) or None
        retry_at = utc_now() + (RETRY_AFTER if problem else RECHECK_AFTER) if problem or services else None
        store.gateways.change(name, lambda g: g.but(routes=routes, problem=problem, retry_at=retry_at))
    if problem:
        raise GpufleetError(f"Gateway {name}: {problem}")


def gateway_traffic(context: Context, service: ServiceRecord) -> list[Traffic] | None:
    """Return what a service's gateway has seen, if it has one. None means that this is unknown."""
    gateway = _gateway_of(context.store, service)
    instance = host_of(context.store, gateway) if gateway else None
    if not (gateway and instance and gateway.folder and gateway.job_id):
        return []
    agent = context.agent(instance)
    try:
        job = agent.job(gateway.job_id)
        if job is None or job.finished:
            return []
        seen = calls.ask(agent, gateway.uid).get(service.id)
    except HostError:
        return None
    return None if seen is None else [Traffic.model_validate(seen)]


def unreached(context: Context, gateway: GatewayRecord) -> Iterator[str]:
    """Name the ready replicas to which a running gateway sends nothing."""
    store, instance = context.store, host_of(context.store, gateway)
    replicas = _replicas(services_on(store, gateway), store.runs.live.all())
    ready = [run for run in replicas if run.job.serving and run.job.serving.ready and not _is_leaving(run)]
    seen = _routed(context.agent(instance), gateway.uid) if instance and ready else {}
    routed = {job_id for job_ids in seen.values() for job_id in job_ids}
    for run in ready:
        if run.job.id not in routed:
            admission = gateway.admitted.get(run.job.id)
            way = (
                f"by SSH at {admission.hostname}:{admission.port}, with no jump host"
                if admission
                else "by SSH"
            )
            yield f"It sends nothing to {run.name} on {run.job.instance}, which it must reach {way}."


def dismiss_keys(context: Context, gateway: GatewayRecord, job_ids: Iterable[str]) -> list[str]:
    """Return the jobs whose hosts could not be told. A job that has ended took its key with it."""
    running = {run.job.id for run in context.store.runs.live.all() if not run.job.finished}
    failed = []
    for job_id in running.intersection(job_ids):
        if instance := context.store.instances.live.get(gateway.admitted[job_id].instance_id):
            try:
                calls.dismiss(context.agent(instance), job_id, gateway.uid)
            except HostError:
                failed.append(job_id)
    return failed


def _put_in_force(agent: Agent, uid: str, table: Table, files: dict[str, str], ready: set[str]) -> str | None:
    """Return what went wrong. Old replicas drain only once the gateway has reached a new one that is `ready`."""

    def push(services: list[Service]) -> dict[str, set[str]]:
        calls.route(agent, uid, replace(table, services=services).to_json(), files)
        return _routed(agent, uid)

    try:
        held: dict[str, Service] = {}
        if rolling := [s for s in table.services if _ids(s) & ready and any(r.draining for r in s.replicas)]:
            routed = _routed(agent, uid)
            held = {s.key: _undrained(s, routed.get(s.key, set())) for s in rolling}
            routed = push([held.get(s.key, s) for s in table.services])
            held = {key: s for key, s in held.items() if not routed.get(key, set()) & ready}
        push([held.get(s.key, s) for s in table.services])
    except HostError as error:
        return f"It keeps its old routes and tokens for now. {error}"
    names = ", ".join(service.name for service in held.values())
    return f"It has not reached the new replicas of {names}, so it still uses the old." if held else None


def _routed(agent: Agent, uid: str) -> dict[str, set[str]]:
    return {key: set(traffic["routed_to"]) for key, traffic in calls.ask(agent, uid).items()}


def _ids(service: Service) -> set[str]:
    return {replica.job_id for replica in service.replicas}


def _undrained(service: Service, routed: set[str]) -> Service:
    replicas = [replace(r, draining=False) if r.job_id in routed else r for r in service.replicas]
    return replace(service, replicas=replicas)


def _gateway_of(store: Store, service: ServiceRecord) -> GatewayRecord | None:
    gateway = store.gateways.get(service.publication.gateway) if service.publication.gateway else None
    return None if gateway is None or gateway.deleting else gateway


def _is_leaving(run: RunRecord) -> bool:
    return run.stop_requested or bool(run.replica and run.replica.draining_since)


def _replicas(services: Sequence[ServiceRecord], runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Return those that take traffic, and whose hosts have said where they are."""
    ids = {service.id for service in services}
    return [
        run
        for run in runs
        if run.replica and run.replica.service_id in ids and run.replica.takes_traffic
        if run.job.serving and run.job.serving.endpoint and not run.job.finished
    ]


def _with_keys(
    context: Context, gateway: GatewayRecord, replicas: Sequence[RunRecord], afresh: bool
) -> tuple[GatewayRecord, list[str]]:
    """Have the replicas' hosts, and no others, accept the gateway's keys."""
    wanted = {run.job.id for run in replicas}
    stuck = dismiss_keys(context, gateway, set(gateway.admitted) - wanted)
    admitted = {
        job_id: each for job_id, each in gateway.admitted.items() if job_id in wanted or job_id in stuck
    }
    problems = []
    for run in replicas:
        instance = context.store.instances.host_of(run.job)
        if instance and instance.target and (afresh or run.job.id not in admitted):
            try:
                if admission := _admit(context, gateway, instance, run.job.id):
                    admitted[run.job.id] = admission
            except HostError as error:
                problems.append(f"{instance.name} did not take its key for {run.name}. {error}")
    return context.store.gateways.change(gateway.id, lambda g: g.but(admitted=admitted)) or gateway, problems


def _admit(
    context: Context, gateway: GatewayRecord, instance: InstanceRecord, job_id: str
) -> Admission | None:
    assert instance.target
    login = calls.admit(
        context.agent(instance), job_id, gateway.uid, key_pair(context.store, gateway, job_id)[1]
    )
    if login is None:
        return None
    hostname, port = calls.real_address(instance.target)
    return Admission(instance_id=instance.id, hostname=hostname, port=port, user=login[0], host_keys=login[1])
