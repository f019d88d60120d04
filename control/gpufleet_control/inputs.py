"""From files and flags to configurations that are ready to plan."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from gpufleet.bundles.packing import with_folder
from gpufleet.errors import GpufleetError
from gpufleet.planning.gateways import resolve_gateway, supported_gateway
from gpufleet.planning.resolution import Spec, resolve_fleet, resolve_run
from gpufleet.planning.support import supported
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.spec.loading import Configuration, Loaded, load_configurations, parse_configuration
from gpufleet.spec.problems import InvalidConfiguration
from gpufleet.spec.profiles import Profile, apply_profile, find_profile
from gpufleet.spec.runs import JobSpec, ServiceSpec
from gpufleet.spec.volumes import VolumeSpec
from gpufleet_control.changes import Request


@dataclass(frozen=True)
class Overrides:
    """What a command line adds to the files. Values may be in the YAML's short forms."""

    name: str | None = None
    env: Mapping[str, str | None] = field(default_factory=dict)
    args: Sequence[str] = ()
    resources: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Top-level keys of runs."""
    repo: str | None = None
    repo_branch: str | None = None
    repo_hash: str | None = None
    profile: str | None = None
    use_profile: bool = True


def load(paths: Iterable[Path | str], overrides: Overrides) -> list[Request]:
    return requests_for(load_configurations(paths), overrides)


def requests_for(loaded: Sequence[Loaded], overrides: Overrides) -> list[Request]:
    if overrides.name and len(loaded) > 1:
        raise GpufleetError("A name can be given for only one configuration at a time.")
    for_runs = overrides.args or overrides.resources or overrides.keys or overrides.repo
    if for_runs and all(isinstance(entry.spec, FleetSpec | GatewaySpec | VolumeSpec) for entry in loaded):
        raise GpufleetError(
            "Those options and arguments are for runs. Anything else takes its settings from its file."
        )
    return [Request(_resolved(entry, overrides), entry.file.parent.absolute()) for entry in loaded]


def with_overrides(task: Spec, overrides: Overrides) -> Spec:
    """Flags come first, then the configuration, then the profile."""
    changes = dict(overrides.keys)
    if "ports" in changes and not isinstance(task, ServiceSpec):
        # A flag replaces the mapping of the same container port, and leaves the others.
        ports = [*task.ports, *task.with_overrides({"ports": changes["ports"]}).ports]
        changes["ports"] = [
            port.to_stored() for port in {port.container_port: port for port in ports}.values()
        ]
    if overrides.resources:
        changes["resources"] = {**task.to_stored().get("resources", {}), **overrides.resources}
    task = with_folder(task, overrides.repo, overrides.repo_branch, overrides.repo_hash)
    profile = chosen_profile(overrides)
    return cast(Spec, apply_profile(task.with_overrides(changes), profile))


def chosen_profile(overrides: Overrides) -> Profile | None:
    return find_profile(overrides.profile, Path.cwd(), os.environ) if overrides.use_profile else None


def _overridden(spec: Configuration, overrides: Overrides) -> Configuration:
    try:
        spec = spec.with_overrides({"name": overrides.name}) if overrides.name else spec
        if isinstance(spec, JobSpec):
            spec = with_overrides(spec, overrides)
        return parse_configuration(spec.to_stored())
    except InvalidConfiguration as error:
        # The file has been checked already, so the user must not be sent to look there.
        raise GpufleetError(f"This is valid, but not with the options or profile given: {error}") from error


def applicable(spec: Configuration) -> FleetSpec | GatewaySpec | VolumeSpec | JobSpec:
    """Refuse what cannot be applied. A server checks what its clients send with this too."""
    if isinstance(spec, GatewaySpec):
        return supported_gateway(spec)
    return spec if isinstance(spec, VolumeSpec) else supported(spec)


def resolved(
    spec: Configuration, folder: Path, overrides: Overrides
) -> FleetSpec | GatewaySpec | VolumeSpec | JobSpec:
    checked = applicable(_overridden(spec, overrides))
    if isinstance(checked, VolumeSpec):
        return checked
    if isinstance(checked, GatewaySpec):
        return resolve_gateway(checked, folder)
    if isinstance(checked, FleetSpec):
        return resolve_fleet(checked, overrides.env, os.environ, folder)
    return resolve_run(checked, overrides.env, os.environ, overrides.args)


def _resolved(entry: Loaded, overrides: Overrides) -> FleetSpec | GatewaySpec | VolumeSpec | JobSpec:
    try:
        return resolved(entry.spec, entry.file.parent, overrides)
    except GpufleetError as error:
        raise GpufleetError(f"{entry.file}: {error}") from error
