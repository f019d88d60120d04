"""A service's records, as an entry of a routing table."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpufleet.proxy.table import Model, RateLimit, Replica, Service
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.spec.traffic import HeaderKey
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Context

Reach = Callable[[InstanceRecord, JobRecord], Replica | None]


def service_prefix(project: str, name: str) -> str:
    return f"/proxy/services/{project}/{name}"


def models_prefix(project: str) -> str:
    return f"/proxy/models/{project}"


def service_entry(store: Store, service: ServiceRecord, runs: Sequence[RunRecord], reach: Reach) -> Service:
    terms, replicas = service.publication, []
    for run in runs:
        member, job = run.replica, run.job
        if (
            member
            and member.service_id == service.id
            and member.takes_traffic
            and job.sent
            and not job.finished
        ):
            instance = store.instances.host_of(job)
            if instance and (replica := reach(instance, job)):
                replicas.append(replace(replica, draining=bool(member.draining_since) or run.stop_requested))
    return Service(
        key=service.id,
        project=store.project,
        name=service.name,
        prefix=service_prefix(store.project, service.name),
        auth=terms.auth,
        strip_prefix=terms.strip_prefix,
        model=Model(terms.model.name, terms.model.prefix, terms.model.format) if terms.model else None,
        rate_limits=[
            RateLimit(r.prefix, r.rps, r.burst, r.key.header if isinstance(r.key, HeaderKey) else None)
            for r in terms.rate_limits
        ],
        read_timeout_seconds=terms.read_timeout_seconds,
        routed=terms.routed,
        wakes=terms.wakes,
        counted=any(version.scales for version in (service.version, service.fallback) if version),
        created=int(service.submitted_at.timestamp()),
        replicas=replicas,
    )


def reach(context: Context, instance: InstanceRecord, job: JobRecord) -> Replica | None:
    """Return how this machine reaches a replica, or None if it is on a teammate's own or has no address yet."""
    if namespace := instance.kubernetes:
        from gpufleet_providers.kubernetes.links import replica_link

        command = replica_link(context.store, namespace, job.id)
        return Replica(job.id, command=command) if command else None
    if instance.home or not (job.serving and job.serving.endpoint):
        return None
    return Replica(
        job.id, job.serving.endpoint, job.serving.beacon, ssh=context.agent(instance).login_command()
    )
