"""Finding a host's GPUs, and handing exactly some of them to a job."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Sequence

from ..metrics.samples import GpuReading
from ..protocol import Gpu
from . import amd, nvidia, tenstorrent, tpu
from .probe import Probe, ProbeError, ToolSilent
from .vendor import DockerAccess, Vendor

__all__ = [
    "DockerAccess",
    "ProbeError",
    "ToolSilent",
    "detect_gpus",
    "docker_access",
    "find_faults",
    "gpu_utilization",
    "process_env",
    "read_gpus",
]

_VENDORS: dict[str, Vendor] = {"amd": amd, "nvidia": nvidia, "tenstorrent": tenstorrent, "google": tpu}


def detect_gpus(root: Path = Path("/"), timeout_seconds: float = 60) -> list[Gpu]:
    """Return the GPUs that jobs can use. Raises ProbeError rather than omit any."""
    probe = Probe(root, timeout_seconds)
    gpus: list[Gpu] = []
    problems = []
    for vendor in _VENDORS.values():
        try:
            gpus += vendor.detect(probe)
        except (ProbeError, OSError) as error:
            problems.append(f"Could not list the {vendor.TITLE} GPUs: {error}")
    gpus = [gpu for gpu in gpus if not gpu.integrated] or gpus
    if problems:
        raise ProbeError("\n".join(problems), found=gpus)
    return gpus


def docker_access(gpus: Sequence[Gpu], root: Path = Path("/")) -> DockerAccess:
    """Return what a container needs in order to use these GPUs and no others."""
    access = DockerAccess()
    for name, vendor in _VENDORS.items():
        own = _made_by(name, gpus)
        if own:
            access += vendor.docker_access(own, root)
    return access


def process_env(claimed: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
    """Return the variables that show a process only its own GPUs. None means: unset it."""
    env: dict[str, str | None] = {}
    for name, vendor in _VENDORS.items():
        own, present = _made_by(name, claimed), _made_by(name, all_gpus)
        variables = vendor.visibility(own, present)
        # Runtimes read each other's variables (HIP obeys CUDA's), so those of an absent vendor could
        # hide the job's own GPUs.
        absent = claimed and not own and not present
        env.update(dict.fromkeys(variables) if absent else variables)
    return env


def read_gpus(
    gpus: Sequence[Gpu], root: Path = Path("/"), timeout_seconds: float = 20
) -> dict[str, GpuReading]:
    """Return each GPU's readings by id. They are None where they cannot be told, for whatever reason."""
    readings: dict[str, GpuReading] = {}
    for name, vendor in _VENDORS.items():
        if own := _made_by(name, gpus):
            with suppress(ProbeError, OSError):
                readings.update(vendor.read(own, Probe(root, timeout_seconds)))
    return {gpu.id: readings.get(gpu.id, GpuReading()) for gpu in gpus}


def gpu_utilization(gpus: Sequence[Gpu], root: Path = Path("/")) -> dict[str, float | None]:
    return {gpu_id: reading.percent for gpu_id, reading in read_gpus(gpus, root).items()}


def find_faults(vendor: str, ids: Sequence[str], root: Path, timeout_seconds: float) -> dict[str, str]:
    """Return what is wrong with some GPUs that the host has had, by id. Raises ToolSilent if that is unknown."""
    probe = Probe(root, timeout_seconds)
    try:
        present = {gpu.id: gpu for gpu in _VENDORS[vendor].detect(probe) if gpu.id in ids}
    except ToolSilent:
        raise
    except (ProbeError, OSError) as error:
        return dict.fromkeys(ids, f"cannot be reached: {str(error).rstrip('.')}")
    told: dict[str, str | None] = {}
    try:
        told = _VENDORS[vendor].faults(list(present.values()), probe) if present else {}
    except ToolSilent:
        raise
    except (ProbeError, OSError):
        pass  # Many cards keep no count of errors.
    verdicts = {gpu_id: told.get(gpu_id) if gpu_id in present else "has vanished" for gpu_id in ids}
    return {gpu_id: why for gpu_id, why in verdicts.items() if why}


def _made_by(vendor: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if gpu.vendor == vendor]
