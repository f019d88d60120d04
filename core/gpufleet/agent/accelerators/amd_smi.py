"""AMD devices as amd-smi lists them. That suits whole cards only: partitions have no PCI address."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
from typing import Any

from ..metrics.samples import GpuReading
from .amd_device import AmdDevice
from .probe import Probe, ProbeError, excerpt, in_bytes, number, percent

_UNITS_PER_GB = {"B": 1024**3, "KB": 1024**2, "MB": 1024, "GB": 1}


def list_devices(probe: Probe) -> list[AmdDevice]:
    """Return the devices in the order in which the ROCm runtime counts them."""
    tool = _find_tool(probe)
    if tool is None:
        raise ProbeError(
            "/dev/kfd exists, but /sys/class/kfd has no topology and amd-smi is neither on PATH nor in "
            "/opt/rocm/bin. Mount /sys, or install amd-smi."
        )
    entries = parse_entries(probe.run(tool, "static", "--asic", "--bus", "--vram", "--board", "--json"))
    # amd-smi has an order of its own. The driver numbers nodes and render minors in the same order.
    return sorted((_device(probe, entry) for entry in entries), key=lambda device: device.render_minor)


def read(probe: Probe) -> dict[str, GpuReading]:
    """Return each card's readings by PCI address."""
    tool = _find_tool(probe)
    if tool is None:
        return {}
    addresses, readings = _addresses(probe, tool), {}
    with contextlib.suppress(ProbeError):
        output = probe.run(tool, "metric", "--usage", "--mem-usage", "--power", "--temperature", "--json")
        readings = {str(entry.get("gpu")): _measured(entry) for entry in parse_entries(output)}
    if all(reading.percent is None for reading in readings.values()):
        with contextlib.suppress(ProbeError):
            for index, monitored in _monitored(probe.run(tool, "monitor", "-vu", "--csv")).items():
                readings[index] = readings.get(index, monitored).completed_by(monitored)
    return {address: readings[index] for index, address in addresses.items() if index in readings}


def uncorrectable_errors(probe: Probe) -> dict[str, float | None]:
    tool = _find_tool(probe)
    if tool is None:
        return {}
    entries = parse_entries(probe.run(tool, "metric", "--ecc", "--json"))
    counts = {str(e.get("gpu")): number(_value(e, "ecc", "total_uncorrectable_count")) for e in entries}
    addresses = _addresses(probe, tool) if any(counts.values()) else {}
    return {address: counts.get(index) for index, address in addresses.items()}


def _find_tool(probe: Probe) -> str | None:
    return probe.find_tool("amd-smi", "/opt/rocm/bin")


def _addresses(probe: Probe, tool: str) -> dict[str, str]:
    listed = parse_entries(probe.run(tool, "list", "--json"))
    return {str(entry.get("gpu")): str(entry.get("bdf")).lower() for entry in listed}


def _measured(entry: dict[str, Any]) -> GpuReading:
    hotspot = number(_value(entry, "temperature", "hotspot"))
    return GpuReading(
        percent(_value(entry, "usage", "gfx_activity")),
        in_bytes(_value(entry, "mem_usage", "used_vram")),
        in_bytes(_value(entry, "mem_usage", "total_vram")),
        number(_value(entry, "power", "socket_power")),
        number(_value(entry, "temperature", "edge")) if hotspot is None else hotspot,
    )


def _value(entry: dict[str, Any], *keys: str) -> Any:
    """Since ROCm 6.1 a reading is an object with its unit."""
    reading = _reading(entry, *keys)
    return reading.get("value") if isinstance(reading, dict) else reading


def _monitored(output: str) -> dict[str, GpuReading]:
    """Go by the header, as the columns move between releases."""
    lines = [line for line in output.splitlines() if re.match(r"(gpu|\d+),", line)]
    return {
        row.get("gpu", ""): GpuReading(
            percent(row.get("gfx")), in_bytes(row.get("vram_used")), in_bytes(row.get("vram_total"))
        )
        for row in csv.DictReader(lines)
    }


def parse_entries(output: str) -> list[dict[str, Any]]:
    """Return an entry for each GPU, from ROCm 6's list or ROCm 7's wrapper, after any warnings."""
    for start in re.finditer(r"^[ \t]*(?=[\[{])", output, re.MULTILINE):
        with contextlib.suppress(ValueError):
            document, _ = json.JSONDecoder().raw_decode(output, start.end())
            entries = document.get("gpu_data") if isinstance(document, dict) else document
            if isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries):
                return entries
    raise ProbeError(f"amd-smi printed {excerpt(output)} instead of its GPUs. Is the amdgpu driver loaded?")


def _reading(entry: dict[str, Any], *keys: str) -> Any:
    """Follow the keys. `N/A` can stand for a value or for a whole section."""
    value: Any = entry
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return None if value == "N/A" else value


def _device(probe: Probe, entry: dict[str, Any]) -> AmdDevice:
    address = str(_reading(entry, "bus", "bdf") or "").lower()
    if not address:
        raise ProbeError(f"amd-smi gives no PCI address for GPU {entry.get('gpu', '?')}. Update amd-smi.")
    pci_id = re.fullmatch(r"0x[0-9a-fA-F]+", str(_reading(entry, "asic", "device_id")))
    names = (_reading(entry, "asic", "market_name"), _reading(entry, "board", "product_name"))
    return AmdDevice(
        address=address,
        render_minor=_render_minor(probe, address),
        pci_id=int(pci_id[0], 16) if pci_id else 0,
        target=_reading(entry, "asic", "target_graphics_version"),
        measured_gb=_memory_gb(entry),
        marketing_names=tuple(str(name) for name in names if name),
    )


def _render_minor(probe: Probe, address: str) -> int:
    link = f"/dev/dri/by-path/pci-{address}-render"
    node = re.search(r"/renderD(\d+)$", os.path.realpath(probe.path(link)))
    if node is None:
        raise ProbeError(
            f"amd-smi lists a GPU at {address}, but {link} leads to no render node. "
            "Mount /sys, so that the driver's own topology can be read."
        )
    return int(node[1])


def _memory_gb(entry: dict[str, Any]) -> float | None:
    size = _reading(entry, "vram", "size") or _reading(entry, "vram", "vram_size_mb")
    text = f"{size.get('value')} {size.get('unit')}" if isinstance(size, dict) else str(size)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?B)?", text)
    return (float(match[1]) / _UNITS_PER_GB[match[2] or "MB"] or None) if match else None
