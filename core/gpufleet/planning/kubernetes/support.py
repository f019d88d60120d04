"""The fields that Kubernetes does not honour. Each is refused by name or, if harmless, warned about."""

import re
from collections.abc import Iterator

from gpufleet.planning.calling import proxy_ports
from gpufleet.planning.mounts import slots_of
from gpufleet.planning.nodes import nodes_of
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.runs import DevEnvironmentSpec, JobSpec, ServiceSpec

REFUSED = {
    "docker": "use an image that starts its own daemon, with `privileged`",
    "groups": "use `nodes`",
    "instances": "name nodes in `instance_types`",
    "outputs": "a pod's files end with it, so write them to a volume",
    "utilization_policy": "nothing there measures GPUs",
}
IGNORED = {
    "priority": "Kubernetes orders the pods that wait",
    "idle_duration": "nothing is rented",
    "tags": "nothing is rented",
}
CHAT_PATH = "/chat/completions"
"""Kubernetes probes only with GET, so a probe of a model asks for the list of models instead."""
NO_GATEWAY = "A gateway cannot reach replicas on Kubernetes. Set `gateway: false`"
IGNORED_IN_FLEETS = ("blocks", "budget", "idle_duration", "tags", "teardown")

_NO_SPOT = "`spot_policy: spot` (name nodes in `instance_types`)"
_VARIABLE = re.compile(r"[-._a-zA-Z][-._a-zA-Z0-9]{0,248}")
"""What suits both a container's variable and, after `env.`, the key of a Secret."""


def refused(spec: JobSpec, *, host_network: bool = False) -> Iterator[str]:
    """For a service, `spec` is that of one replica."""
    yield from (f"`{key}` ({advice})" for key, advice in REFUSED.items() if getattr(spec, key, None))
    slots = slots_of(spec)
    if len({(slot.path, slot.names) for slot in slots}) > len({slot.path for slot in slots}):
        yield "a name in `volumes` that differs between nodes (share one claim)"
    if spec.build and not spec.build.push:
        yield "`build` without `push` (a cluster takes images from a registry)"
    if spec.spot_policy == "spot":
        yield _NO_SPOT
    if not all(map(_VARIABLE.fullmatch, spec.env)):
        yield "a name in `env` that starts with a digit, or has more than letters, digits and `-._`"
    if spec.user and None in user_ids(spec.user):
        yield "a name other than root in `user` (give the number)"
    if host_network:
        yield "a `router`, or a replica's address in `commands`"
    if proxy_ports(spec):
        yield "the proxy's URL in a job, which a pod cannot reach (call a replica's Service)"
    if isinstance(spec, ServiceSpec):
        yield from _refused_in_service(spec)
    if not (isinstance(spec, DevEnvironmentSpec) or spec.commands or spec.entrypoint or spec.groups):
        needs = {"files": spec.files, "repos": spec.repos, "nodes": len(nodes_of(spec)) > 1}
        needs["working_dir"] = bool(spec.working_dir and not spec.working_dir.startswith("/"))
        yield from (
            f"this `{key}` with the image's own command (set `commands` or `entrypoint`)"
            for key, value in needs.items()
            if value
        )


def _refused_in_service(spec: ServiceSpec) -> Iterator[str]:
    probes = spec.probes or []
    if isinstance(spec.max_duration, int):
        yield "`max_duration` in a service"
    if probes[1:] or any((p.body or p.method != "get") and not p.url.endswith(CHAT_PATH) for p in probes):
        yield "`probes` other than one GET"


def refused_in_fleet(spec: FleetSpec) -> Iterator[str]:
    if spec.nodes and spec.nodes.target:
        yield "`nodes` above 0 on Kubernetes, whose nodes are its own (write `nodes: 0..`)"
    if spec.spot_policy == "spot":
        yield _NO_SPOT
    yield from (f"`{key}` on Kubernetes" for key in ("env", "setup") if getattr(spec, key, None))


def ignored(spec: JobSpec) -> list[str]:
    warnings = [f"`{key}` has no effect: {why}." for key, why in IGNORED.items() if getattr(spec, key)]
    if isinstance(spec, ServiceSpec) and any(p.url.endswith(CHAT_PATH) for p in spec.probes or ()):
        warnings.append("Kubernetes probes only with GET, so a replica is ready once it lists its models.")
    return warnings


def ignored_in_fleet(spec: FleetSpec) -> list[str]:
    keys = [key for key in IGNORED_IN_FLEETS if key in spec.model_fields_set]
    keys += ["nodes.max"] if spec.nodes and spec.nodes.max is not None else []
    return [f"`{key}` has no effect: Kubernetes shares out its own nodes." for key in keys]


def user_ids(user: str) -> list[int | None]:
    """Return the uid and, if given, the gid. Kubernetes cannot look a name up, so that gives None."""
    return [0 if part == "root" else int(part) if part.isdecimal() else None for part in user.split(":")]
