"""From a service's spec to its groups, and to what each replica runs."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from gpufleet.agent.protocol import HttpProbe, Serve
from gpufleet.planning.descriptions import describe_request
from gpufleet.planning.mounts import slots_of
from gpufleet.records.job import JobRecord
from gpufleet.records.replicas import Membership
from gpufleet.records.run import Repetition, RunRecord
from gpufleet.records.service import Group, Publication, ServiceRecord, Version
from gpufleet.spec.interpolation import escape, interpolate, references
from gpufleet.spec.runs import JobSpec, ServiceSpec
from gpufleet.spec.services import ReplicaGroup

ONLY_GROUP = "0"
ROUTER = "router"
SPARE_PORTS = 100
"""How far above its `port` a replica that listens on $PORT may be moved."""

_READY_SECONDS = 2 * 3600
_PATIENCE = timedelta(days=1)
_OF_THE_SERVICE = (
    *("groups", "replicas", "scaling", "schedule", "priority", "ready_timeout", "read_timeout"),
    *("gateway", "auth", "https", "strip_prefix", "model", "rate_limits"),
)
_OF_THE_GROUP = ("name", "replicas", "scaling", "router")
_ADDRESS = re.compile(r"\[(\d+)\]\.replicas\[(\d+)\]\.IP_ADDRESS")
_PORT_VARIABLE = re.compile(r"\$\{?PORT\b")


def groups_of(spec: ServiceSpec) -> list[ReplicaGroup]:
    if spec.groups:
        return spec.groups
    return [ReplicaGroup.model_construct(name=ONLY_GROUP, replicas=spec.replicas, scaling=spec.scaling)]


def replica_spec(spec: ServiceSpec, group_name: str) -> ServiceSpec:
    """Return all that one replica depends on, as a service of its own. While it is equal, no replica restarts."""
    stored = {key: value for key, value in spec.to_stored().items() if key not in _OF_THE_SERVICE}
    group = next(group for group in groups_of(spec) if group.name == group_name)
    if spec.groups:
        stored.pop("resources", None)
        stored |= {key: value for key, value in group.to_stored().items() if key not in _OF_THE_GROUP}
    if spec.probes is None and (group.router or not router_of(spec)):
        stored["probes"] = _implied_probes(spec)
    return ServiceSpec.from_stored(stored)


def router_of(spec: ServiceSpec) -> ReplicaGroup | None:
    return next((group for group in spec.groups or () if group.router), None)


def publication_of(spec: ServiceSpec, gateway: str | None) -> Publication:
    workers = [group for group in groups_of(spec) if not group.router]
    idle = [not group.replicas.min for group in workers]
    return Publication(
        auth=spec.auth,
        strip_prefix=spec.strip_prefix,
        model=spec.model,
        rate_limits=spec.rate_limits,
        read_timeout_seconds=spec.read_timeout,
        routed=router_of(spec) is not None,
        wakes=any(idle) if router_of(spec) else all(idle),
        gateway=gateway,
        https=spec.https is not False,
    )


def new_version(spec: ServiceSpec, number: int, publication: Publication, now: datetime) -> Version:
    groups = [
        Group(
            name=group.name,
            revision=number,
            least=group.replicas.min or 0,
            most=group.replicas.max or 0,
            wanted=group.replicas.min or 0,
            scaling=group.scaling,
            resources=describe_request(group.resources if spec.groups else spec.resources),
            router=group.router.type if group.router else None,
            needs=sorted({*address_places(spec, group).values()}),
            scaled_at=now,
        )
        for group in groups_of(spec)
    ]
    return Version(
        number=number,
        groups=groups,
        publication=publication,
        ready_seconds=None if spec.ready_timeout == "off" else spec.ready_timeout or _READY_SECONDS,
        cron=list(spec.schedule.cron) if spec.schedule else [],
        volumes=[name for slot in slots_of(spec) for name in slot.names],
    )


def address_places(spec: ServiceSpec, group: ReplicaGroup) -> dict[str, str]:
    """Return the place that each address of a group stands for, by its name in `commands`, or ROUTER."""
    names = [group.name for group in groups_of(spec)]
    texts = group.commands if spec.groups else spec.commands
    found = (
        _ADDRESS.fullmatch(name) for text in texts for space, name in references(text) if space == "groups"
    )
    places = {match[0]: place(names[int(match[1])], int(match[2])) for match in found if match}
    router = router_of(spec)
    if router and router.router and router.router.type == "dynamo" and not group.router:
        places[ROUTER] = place(router.name, 0)
    return places


def place(group: str | None, slot: int) -> str:
    return f"{group}/{slot}"


def new_replica(
    service: ServiceRecord,
    spec: ServiceSpec,
    group: Group,
    slot: int,
    now: datetime,
    *,
    rolling: bool = False,
) -> RunRecord:
    """Return the record of the service's next replica. `spec` is the whole service's.

    One that is `rolling` takes over from an older one, so finding no capacity fails its update at once.
    """
    version, number = service.version, service.next_number
    membership = Membership(
        service_id=service.id,
        number=number,
        revision=group.revision,
        group=group.name,
        slot=slot,
        takes_traffic=bool(group.router) or not version.publication.routed,
        addresses=address_places(spec, next(each for each in groups_of(spec) if each.name == group.name)),
        host_network=version.tied or version.publication.routed,
        router=group.router,
    )
    # An update that does not work is undone rather than tried again, and a service that does is kept up anyway.
    retry = spec.retry if spec.retry and not (service.fallback or group.proven) else None
    if (group.proven or group.least == 0) and not (rolling and service.updates(group)):
        patience: timedelta | None = _PATIENCE
    else:
        patience = timedelta(seconds=retry.duration) if retry and "no-capacity" in retry.on_events else None
    return RunRecord.new(
        service.name,
        group.resources,
        now,
        type="service",
        stack=service.stack,
        pod=group.pod,
        jobs=[JobRecord(id=str(uuid4()), name=f"{service.name}-0-{number}")],
        priority=spec.priority,
        repetition=Repetition(retry_on=list(retry.on_events), retry_seconds=retry.duration)
        if retry
        else Repetition(),
        wait_until=now + patience if patience else None,
        bundle=version.bundle,
        fleets=version.fleets,
        ceiling=group.ceiling,
        offer_count=version.offer_count,
        replica=membership,
        volumes=[list(slot.names) for slot in slots_of(spec)],
        user=service.user,
    )


def possible_ports(spec: JobSpec) -> range:
    """Return the ports that would do for a replica on its host's own network, the best first."""
    if not isinstance(spec, ServiceSpec):
        return range(0)
    movable = "PORT" not in spec.env and any(map(_PORT_VARIABLE.search, spec.commands))
    return range(spec.port, min(spec.port + (SPARE_PORTS if movable else 1), 65536))


def host_ports(run: RunRecord, spec: JobSpec) -> list[int]:
    """Return those ports for a job in a container, which mostly has a network of its own."""
    return list(possible_ports(spec)) if run.host_network else []


def serve(
    spec: ServiceSpec, port: int, replica: Membership, values: Mapping[str, Mapping[str, str]]
) -> Serve:
    """`values` are the variables and secrets that probes may refer to."""
    probes = [
        HttpProbe(
            method=(
                "post" if probe.body and "method" not in probe.model_fields_set else probe.method
            ).upper(),
            url=interpolate(probe.url, values),
            headers=[(header.name, interpolate(header.value, values)) for header in probe.headers],
            body=probe.body and interpolate(probe.body, values),
            timeout_seconds=probe.timeout,
            interval_seconds=probe.interval,
            ready_after=probe.ready_after,
            until_ready=probe.until_ready,
        )
        for probe in spec.probes or ()
    ]
    return Serve(port, probes, host_network=replica.host_network, lists_workers=replica.router == "smg")


def chat_probe(model: str, prefix: str) -> dict[str, Any]:
    """Return the keys of a probe that asks a model for one token."""
    request = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    return {
        "type": "http",
        "method": "post",
        "url": escape("/".join(["", *filter(None, prefix.split("/")), "chat", "completions"])),
        "headers": [{"name": "Content-Type", "value": "application/json"}],
        "body": escape(json.dumps(request)),
        "timeout": 30,
    }


def _implied_probes(spec: ServiceSpec) -> list[dict[str, Any]]:
    model = spec.model
    return [chat_probe(model.name, model.prefix)] if model and model.format == "openai" else []
