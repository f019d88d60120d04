"""The fields that parse but are not honoured. Each is refused by name or, if harmless, warned about."""

import re
from collections.abc import Iterator

from gpufleet.errors import GpufleetError
from gpufleet.planning.fleet import on_kubernetes
from gpufleet.planning.kubernetes.support import ignored_in_fleet, refused_in_fleet
from gpufleet.planning.launch import DEFAULT_NVCC_IMAGE
from gpufleet.planning.services.replicas import address_places, groups_of, router_of
from gpufleet.spec.configuration import Configuration
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.interpolation import references
from gpufleet.spec.runs import DevEnvironmentSpec, JobSpec, ServiceSpec, TaskSpec

MAX_NODES = 256

REFUSED = ("dstack", "reservation")
REFUSED_IN_PROGRAMS = ("retry", "schedule")
IGNORED = {
    "backend_options": "no backend that takes them is supported",
    "home_dir": "it is obsolete",
}
IGNORED_IN_TASKS = {"setup": "it is obsolete"}
IGNORED_IN_SERVICES = IGNORED_IN_TASKS | dict.fromkeys(
    ("startup_order", "stop_criteria"), "a replica is one node"
)
IGNORED_IN_FLEETS = {"retry": "reconcile keeps trying to reach `nodes.min` in any case"}
IGNORED_IN_PROCESSES = ("nvcc", "registry_auth")

_GRPC = re.compile(r"entrypoints\.grpc_server|--grpc-mode")


def supported(spec: Configuration, *, in_program: bool = False) -> JobSpec | FleetSpec:
    """Return a configuration that can be applied, or raise an error that names what cannot."""
    if not isinstance(spec, JobSpec | FleetSpec):
        raise GpufleetError(
            f"`type: {spec.type}` is not supported here. Apply it by itself, with `gpufleet apply`."
        )
    what = f"{spec.type} {spec.name}" if spec.name else f"this {spec.type}"
    if refused := list(_refused(spec)):
        raise GpufleetError(f"Not supported, so remove it to apply {what}: {', '.join(refused)}.")
    later = list(_needing_later_updates(spec)) if in_program and isinstance(spec, JobSpec) else []
    if later:
        raise GpufleetError(
            f"`{later[0]}` needs later updates, which gpufleet cannot make on your stack. "
            f"Remove it from {what}, or use `gpufleet apply`."
        )
    return spec


def ignored(spec: JobSpec | FleetSpec) -> list[str]:
    """Return a warning for each field that has no effect."""
    own = {"fleet": IGNORED_IN_FLEETS, "task": IGNORED_IN_TASKS, "service": IGNORED_IN_SERVICES}.get(
        spec.type, {}
    )
    warnings = [
        f"`{key}` has no effect: {why}." for key, why in (IGNORED | own).items() if _is_set(spec, key)
    ]
    if isinstance(spec, FleetSpec) and on_kubernetes(spec):
        warnings += ignored_in_fleet(spec)
    if isinstance(spec, TaskSpec | ServiceSpec) and spec.groups and "resources" in spec.model_fields_set:
        warnings.append("`resources` has no effect beside `groups`: set it in each group.")
    if isinstance(spec, ServiceSpec) and spec.scaling and spec.replicas.min == spec.replicas.max:
        warnings.append("`scaling` has no effect: give `replicas` a range, such as 1..4.")
    if isinstance(spec, TaskSpec | ServiceSpec) and any(
        namespace == "secrets"
        for holder in (spec, *(spec.groups or ()))
        for text in holder.commands
        for namespace, _ in references(text)
    ):
        warnings.append("${{ secrets.NAME }} is not filled in within `commands`. Pass it through `env`.")
    if isinstance(spec, ServiceSpec) and spec.model and spec.model.format == "tgi":
        warnings.append(
            "`format: tgi` is not translated, so the shared model route refuses this model. "
            "Write `format: openai`, which TGI speaks too."
        )
    if isinstance(spec, DevEnvironmentSpec) and spec.version and spec.ide != "jupyter":
        warnings.append("`version` has no effect: the editor fetches the server that matches its own build.")
    return warnings


def ignored_in_runtime(spec: JobSpec, image: str | None) -> list[str]:
    """Return a warning for each field that has no effect in this image, or in a plain process."""
    if image:
        return (
            [f"`nvcc` has no effect: the image is {image}."]
            if spec.nvcc and image != DEFAULT_NVCC_IMAGE
            else []
        )
    keys = [key for key in IGNORED_IN_PROCESSES if _is_set(spec, key)]
    keys += ["shm_size"] if spec.resources.shm_size else []
    return [f"`{key}` has no effect: a plain process uses what its host has." for key in keys]


def _refused(spec: JobSpec | FleetSpec) -> Iterator[str]:
    yield from (f"`{key}`" for key in REFUSED if _is_set(spec, key))
    if isinstance(spec, FleetSpec):
        yield from refused_in_fleet(spec) if on_kubernetes(spec) else ()
        if spec.ssh_config and spec.ssh_config.has_inline_key:
            yield "`ssh_key` (use `identity_file` or ssh-agent)"
        return
    if isinstance(spec, TaskSpec) and spec.total_nodes > MAX_NODES:
        yield f"`nodes` above {MAX_NODES}"
    if isinstance(spec, ServiceSpec):
        yield from _refused_in_service(spec)


def _refused_in_service(spec: ServiceSpec) -> Iterator[str]:
    groups = groups_of(spec)
    if sum(group.replicas.max or 0 for group in groups) > MAX_NODES:
        yield f"`replicas` above {MAX_NODES}"
    if any(group.reservation for group in spec.groups or ()):
        yield "`reservation`"
    router = router_of(spec)
    commands = [text for group in spec.groups or () if group is not router for text in group.commands]
    if router and router.router and router.router.type == "smg" and any(map(_GRPC.search, commands)):
        yield "gRPC workers behind a `router`, which cannot be asked for their role"


def _needing_later_updates(spec: JobSpec) -> Iterator[str]:
    yield from (key for key in REFUSED_IN_PROGRAMS if _is_set(spec, key))
    for group in groups_of(spec) if isinstance(spec, ServiceSpec) else ():
        yield from (key for key in ("scaling", "router") if getattr(group, key))
        if isinstance(spec, ServiceSpec) and address_places(spec, group):
            yield "${{ groups[i].replicas[j].IP_ADDRESS }}"


def _is_set(spec: JobSpec | FleetSpec, key: str) -> bool:
    return key in spec.model_fields_set and bool(getattr(spec, key))
