"""Google's TPUs. A host's chips are one accelerator, named like the slice that they make: v5litepod-8."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

from ..metrics.samples import GpuReading
from ..protocol import Gpu
from .probe import PCI, Probe, ProbeError
from .vendor import DockerAccess

TITLE = "TPU"

_VENDOR_ID = "0x1ae0"


class _Generation(NamedTuple):
    name: str
    units: int
    """What one PCI function adds to the number in a slice's name, which counts either cores or chips."""
    memory_gb: float
    """Of one PCI function."""


# Google's network and disk controllers have the same vendor id, so only these count.
_GENERATIONS = {
    "0x0027 0x004e": _Generation("v2", 2, 16),
    "0x0027 0x004f": _Generation("v3", 2, 32),
    "0x005e": _Generation("v4", 2, 32),
    "0x0063": _Generation("v5litepod", 1, 16),
    "0x0062": _Generation("v5p", 2, 95),
    "0x006f": _Generation("v6e", 1, 32),
    "0x0076": _Generation("tpu7x", 1, 96),
}


def detect(probe: Probe) -> list[Gpu]:
    functions = {}
    for address, device_id in probe.pci_devices(_VENDOR_ID).items():
        subsystem = probe.read(f"{PCI}/{address}/subsystem_device")
        if generation := _GENERATIONS.get(device_id) or _GENERATIONS.get(f"{device_id} {subsystem}"):
            functions[address] = generation
    if not functions:
        return []
    address, generation = next(iter(functions.items()))
    if not _has_node(probe, address):
        raise ProbeError(
            f"the {generation.name} at {address} has no node in /dev. Use a TPU runtime image for the machine."
        )
    name = f"{generation.name}-{generation.units * len(functions)}"
    return [Gpu(address, "google", name, float(generation.memory_gb * len(functions)))]


def docker_access(gpus: Sequence[Gpu], root: Path) -> DockerAccess:
    # The runtime maps the chips through /sys, which only a privileged container may write to.
    return DockerAccess(env={"PJRT_DEVICE": "TPU"}, privileged=True)


def visibility(gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
    return {"TPU_VISIBLE_CHIPS": None, "PJRT_DEVICE": "TPU"} if gpus else {"TPU_VISIBLE_CHIPS": ""}


def read(gpus: Sequence[Gpu], probe: Probe) -> dict[str, GpuReading]:
    """Only the workload's own runtime knows the duty cycle."""
    return {}


def faults(gpus: Sequence[Gpu], probe: Probe) -> dict[str, str | None]:
    return {}


def _has_node(probe: Probe, address: str) -> bool:
    group = probe.path(f"{PCI}/{address}/iommu_group").resolve().name
    return probe.path(f"/dev/vfio/{group}").exists() or any(probe.path("/dev").glob("accel[0-9]*"))
