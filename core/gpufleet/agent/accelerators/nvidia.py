"""NVIDIA GPUs, as nvidia-smi tells them. They are handed out by UUID."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ..gpu_models import nominal_memory_gb, rated_memory_gb, short_name
from ..metrics.samples import GpuReading
from ..protocol import Gpu
from .probe import Probe, ProbeError, ToolFailed, excerpt, in_bytes, number, percent, uncorrectable
from .vendor import DockerAccess

TITLE = "NVIDIA"

_FIELDS = ["uuid", "name", "memory.total"]
_SENSORS = ["utilization.gpu", "memory.used", "memory.total", "power.draw", "temperature.gpu"]
_ERRORS = "ecc.errors.uncorrected.volatile.total"
_REMAPPING_FAILED = "remapped_rows.failure"
_SHARES_SYSTEM_MEMORY = {"GB10"}
_LISTED_CARD = re.compile(r"GPU \d+: .*\(UUID: (\S+)\)")
_LISTED_INSTANCE = re.compile(r"\s+MIG (\S*g\.(\d+)gb\S*) .*\(UUID: (\S+)\)")


def detect(probe: Probe) -> list[Gpu]:
    tool = _find_tool(probe)
    if probe.path("/dev/nvidiactl").exists():
        if tool is None:
            raise ProbeError("/dev/nvidiactl exists, but nvidia-smi is not on PATH. Install it.")
    # WSL 2 has /dev/dxg for any vendor's GPU, and a headless host may get its device nodes only when
    # nvidia-smi first runs. In both cases the tool is the evidence.
    elif tool is None or not any(probe.path(p).exists() for p in ("/dev/dxg", "/proc/driver/nvidia")):
        return []

    rows = _query_what_the_driver_knows(probe, tool)
    divided = {row["uuid"] for row in rows if row.get("mig.mode.current") == "Enabled"}
    listing = probe.run(tool, "-L") if divided else ""
    gpus = []
    for row in rows:
        card = _card(probe, row)
        gpus += _instances(card, listing) if card.id in divided else [card]
    if not gpus:
        raise ProbeError("MIG is on, but `nvidia-smi -L` lists no instance. Create one, or turn MIG off.")
    return gpus


def docker_access(gpus: Sequence[Gpu], root: Path) -> DockerAccess:
    return DockerAccess(nvidia_ids=[gpu.id for gpu in gpus])


def visibility(gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
    # Many releases of vLLM crash on a UUID here. But which card a number means depends on the job's own
    # CUDA_DEVICE_ORDER, so numbers are safe only where every card is the job's.
    numbered = len(gpus) == len(all_gpus) and not any(gpu.partition for gpu in gpus)
    names = [str(index) if numbered else gpu.id for index, gpu in enumerate(gpus)]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def read(gpus: Sequence[Gpu], probe: Probe) -> dict[str, GpuReading]:
    """MIG instances have no reading, and are not among the answers."""
    tool = _find_tool(probe)
    return {
        row["uuid"]: GpuReading(
            percent(row["utilization.gpu"]),
            in_bytes(row["memory.used"]),
            in_bytes(row["memory.total"]),
            number(row["power.draw"]),
            number(row["temperature.gpu"]),
        )
        for row in (_query(probe, tool, ["uuid", *_SENSORS]) if tool else [])
    }


def faults(gpus: Sequence[Gpu], probe: Probe) -> dict[str, str | None]:
    """Errors count since the driver was loaded. A card's fault is that of all its MIG instances."""
    tool = _find_tool(probe)
    if tool is None:
        return {}
    try:
        rows = _query(probe, tool, ["uuid", _ERRORS, _REMAPPING_FAILED])
    except ToolFailed:
        rows = _query(probe, tool, ["uuid", _ERRORS])
    found = {row["uuid"]: why for row in rows if (why := _fault(row))}
    listing = probe.run(tool, "-L") if found and any(gpu.partition for gpu in gpus) else ""
    parts = {
        part.id: why for card, why in found.items() for part in _instances(replace(gpus[0], id=card), listing)
    }
    return {**found, **parts}


def _find_tool(probe: Probe) -> str | None:
    return probe.find_tool("nvidia-smi", "/usr/lib/wsl/lib")


def _fault(row: dict[str, str]) -> str | None:
    if row.get(_REMAPPING_FAILED) in ("Yes", "1"):
        return "has memory that can no longer be repaired"
    if row[_ERRORS].lower() in ("[gpu is lost]", "[gpu requires reset]"):
        return f'answers "{row[_ERRORS].strip("[]")}"'
    return uncorrectable(number(row[_ERRORS]))


def _query_what_the_driver_knows(probe: Probe, tool: str) -> list[dict[str, str]]:
    # An older driver refuses the whole query over one field that it does not know.
    for newer_fields in (["mig.mode.current", "compute_cap"], ["mig.mode.current"]):
        with contextlib.suppress(ToolFailed):
            return _query(probe, tool, _FIELDS + newer_fields)
    return _query(probe, tool, _FIELDS)


def _query(probe: Probe, tool: str, fields: list[str]) -> list[dict[str, str]]:
    output = probe.run(tool, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    lines = [line for line in output.splitlines() if line.strip() and not line.startswith("WARNING")]
    rows = [[value.strip() for value in line.split(",")] for line in lines]
    if not rows or any(len(row) != len(fields) or not row[0].startswith("GPU-") for row in rows):
        raise ProbeError(f"nvidia-smi printed {excerpt(output)} instead of a line for each GPU.")
    return [dict(zip(fields, row)) for row in rows]


def _card(probe: Probe, row: dict[str, str]) -> Gpu:
    name = short_name(row["name"])
    if row["memory.total"].isdigit():
        memory_gb: float | None = rated_memory_gb(name, int(row["memory.total"]) / 1024)
    elif name in _SHARES_SYSTEM_MEMORY:
        memory_gb = _system_memory_gb(probe)
    else:
        memory_gb = nominal_memory_gb(row["name"])
    capability = re.fullmatch(r"\d+\.\d+", row.get("compute_cap", ""))
    return Gpu(
        row["uuid"], "nvidia", name, memory_gb, compute_capability=capability[0] if capability else None
    )


def _system_memory_gb(probe: Probe) -> float | None:
    total = re.search(r"MemTotal:\s+(\d+) kB", probe.read("/proc/meminfo") or "")
    return round(int(total[1]) / 1024**2, 1) if total else None


def _instances(card: Gpu, listing: str) -> list[Gpu]:
    """Return the MIG instances that `nvidia-smi -L` lists under this card."""
    instances = []
    parent = None
    for line in listing.splitlines():
        if match := _LISTED_CARD.match(line):
            parent = match[1]
        elif parent == card.id and (match := _LISTED_INSTANCE.match(line)):
            instances.append(replace(card, id=match[3], memory_gb=float(match[2]), partition=match[1]))
    return instances
