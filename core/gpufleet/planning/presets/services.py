"""A candidate as a service: for a trial, and to keep."""

import re
from collections.abc import Mapping
from typing import Any

from gpufleet.planning.presets.terms import IGNORED_KEYS, Durations
from gpufleet.planning.services.replicas import chat_probe
from gpufleet.records.preset import Candidate, Hardware
from gpufleet.spec.interpolation import escape
from gpufleet.spec.placement import Placement
from gpufleet.spec.presets import PresetSpec

CACHE_FOLDER = "/var/cache/gpufleet/models"

_CACHE_PATH = "/root/.cache"
# A plain process gets a HOME that goes with it, so the cache is put in its account's own.
_PROCESS_CACHE = 'export XDG_CACHE_HOME="${XDG_CACHE_HOME:-$(eval echo "~$(id -un)")/.cache}"'
_PASSED = {*Placement.model_fields, "volumes", "files", "gateway"} - {*IGNORED_KEYS, "max_duration"}
_SECRET = re.compile(r"\$\{\{\s*secrets\.\w+\s*\}\}")


def without_values(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Any value may be a secret, so only names and references to the project's secrets are left."""
    return {name: value if value and _SECRET.fullmatch(value) else None for name, value in env.items()}


def service_for(
    spec: PresetSpec, hardware: Hardware, candidate: Candidate, name: str, *, may_mount_cache: bool
) -> dict[str, Any]:
    """Return the keys of a service that has no time limit."""
    stored = spec.to_stored()
    mounts = stored.get("volumes", [])
    if hardware.contained and may_mount_cache and not has_own_cache(spec):
        mounts = [*mounts, {"instance_path": CACHE_FOLDER, "path": _CACHE_PATH}]
    service = {
        "type": "service",
        "name": name,
        "image": candidate.image,
        "env": {**spec.env, **{key: escape(value) for key, value in candidate.env.items()}},
        "commands": [*([] if hardware.contained else [_PROCESS_CACHE]), *map(escape, candidate.commands)],
        "port": 8000,
        "model": spec.served_name,
        "resources": _pinned(stored.get("resources", {}), hardware),
        **{key: value for key, value in stored.items() if key in _PASSED},
        "volumes": mounts,
    }
    return {key: value for key, value in service.items() if value not in (None, [], {})}


def for_trial(service: Mapping[str, Any], spec: PresetSpec) -> dict[str, Any]:
    """Add the limits that its host enforces with nobody connected, and keep it off any gateway."""
    durations = Durations.of(spec)
    probe = {
        **chat_probe(spec.served_name, "/v1"),
        "timeout": 60,
        "interval": 1,
        # Later probes would be measured too, and could restart a server that the benchmark keeps busy.
        "until_ready": True,
    }
    idle = "off" if durations.idle is None else durations.idle
    limits = {"max_duration": durations.trial, "ready_timeout": "off", "idle_duration": idle}
    return {**service, **limits, "gateway": False, "probes": [probe]}


def on_instance(service: Mapping[str, Any], instance: str) -> dict[str, Any]:
    return {**service, "instances": [instance], "creation_policy": "reuse"}


def has_own_cache(spec: PresetSpec) -> bool:
    return any(mount.path == _CACHE_PATH for mount in spec.volumes)


def _pinned(resources: Mapping[str, Any], hardware: Hardware) -> dict[str, Any]:
    if not hardware.gpu_count:
        return dict(resources)
    gpu: dict[str, Any] = {"vendor": hardware.vendor, "name": hardware.gpu_name, "count": hardware.gpu_count}
    return {
        **resources,
        "gpu": gpu | ({"memory": round(hardware.partition_gb)} if hardware.partition_gb else {}),
    }
