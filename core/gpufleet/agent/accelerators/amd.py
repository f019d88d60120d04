"""AMD GPUs. They are handed out by render node."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import Sequence

from ..metrics.samples import GpuReading
from ..protocol import Gpu
from . import amd_kfd, amd_smi
from .probe import PCI, Probe, ProbeError, in_bytes, percent, uncorrectable
from .vendor import DockerAccess

TITLE = "AMD"


def detect(probe: Probe) -> list[Gpu]:
    if probe.path(amd_kfd.NODES).is_dir():
        devices = amd_kfd.list_devices(probe)
    elif probe.path("/dev/kfd").exists():
        devices = amd_smi.list_devices(probe)
    else:
        return []
    uses = Counter(device.unique_id for device in devices)
    gpus = []
    for index, device in enumerate(devices):
        # An index can shift at a reboot, but it is all there is where ids are missing or shared.
        has_own_id = device.unique_id and uses[device.unique_id] == 1 and not device.partition
        gpus.append(device.as_gpu(selector=f"GPU-{device.unique_id:016x}" if has_own_id else str(index)))
    return gpus


def docker_access(gpus: Sequence[Gpu], root: Path) -> DockerAccess:
    devices = ["/dev/kfd", *(gpu.device for gpu in gpus if gpu.device)]
    # AMD advises this for the memory mapping that HPC workloads do.
    return DockerAccess(devices, Probe(root).group_ids(devices), security_options=["seccomp=unconfined"])


def visibility(gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
    return {
        "ROCR_VISIBLE_DEVICES": ",".join(gpu.selector or gpu.id for gpu in gpus),
        # HIP counts within what ROCR left. Ray refuses the variable above without this one.
        "HIP_VISIBLE_DEVICES": ",".join(str(index) for index in range(len(gpus))),
        "GPU_DEVICE_ORDINAL": None,
    }


def read(gpus: Sequence[Gpu], probe: Probe) -> dict[str, GpuReading]:
    # A card's reading may be the work of another job's partition.
    readings = {gpu.id: _from_sysfs(gpu.id, probe) for gpu in gpus if not gpu.partition}
    if not all(reading.complete for reading in readings.values()):
        with contextlib.suppress(ProbeError, OSError):
            told = amd_smi.read(probe)
            return {card: own.completed_by(told.get(card, own)) for card, own in readings.items()}
    return readings


def faults(gpus: Sequence[Gpu], probe: Probe) -> dict[str, str | None]:
    """A card's fault is that of all its partitions."""
    cards = {gpu.id: amd_kfd.card_address(probe, gpu.id) for gpu in gpus}
    counts = {card: _uncorrectable_errors(card, probe) for card in set(cards.values())}
    if all(count is None for count in counts.values()):
        counts = amd_smi.uncorrectable_errors(probe)
    return {gpu_id: uncorrectable(counts.get(card)) for gpu_id, card in cards.items()}


def _from_sysfs(card: str, probe: Probe) -> GpuReading:
    return GpuReading(
        percent(probe.read(f"{PCI}/{card}/gpu_busy_percent")),
        in_bytes(probe.read(f"{PCI}/{card}/mem_info_vram_used"), unit=1),
        in_bytes(probe.read(f"{PCI}/{card}/mem_info_vram_total"), unit=1),
    ).completed_by(probe.hwmon(card))


def _uncorrectable_errors(card: str, probe: Probe) -> float | None:
    """The driver has a file for each block of the chip, under either of two names. A virtual function has none."""
    folder = f"{PCI}/{card}/ras"
    for pattern in ("*_err_count", "aca_*"):
        text = "\n".join(
            probe.read(f"{folder}/{file.name}") or "" for file in probe.path(folder).glob(pattern)
        )
        if counts := re.findall(r"^ue: (\d+)", text, re.MULTILINE):
            return sum(map(int, counts))
    return None
