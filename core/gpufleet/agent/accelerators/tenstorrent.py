"""Tenstorrent cards. They are known by PCI address, as a reset can renumber their device nodes."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from ..gpu_models import nominal_memory_gb
from ..metrics.samples import GpuReading
from ..protocol import Gpu
from .probe import PCI, Probe, ProbeError, excerpt
from .vendor import DockerAccess

TITLE = "Tenstorrent"

_VENDOR_ID = "0x1e52"
_ARCHITECTURES = {"0x401e": "wormhole", "0xb140": "blackhole"}
_GALAXIES = {"wormhole": "tt-galaxy-wh", "blackhole": "tt-galaxy-bh"}
_HUGE_PAGES = "/dev/hugepages-1G"


@dataclass(frozen=True)
class _Chip:
    """One that is on the PCI bus. The second chip of an n300 is not, and goes with the first."""

    address: str
    node: str
    architecture: str
    board_type: str | None
    board_id: str | None


def detect(probe: Probe) -> list[Gpu]:
    chips = _chips(probe)
    if any(chip.board_type is None for chip in chips):
        chips = _with_boards_from_tt_smi(probe, chips)
    cards: dict[str, list[_Chip]] = {}
    for chip in chips:
        # A Galaxy's chips share a board id too, but each can be used alone.
        paired = _name(chip) == "p300" and chip.board_id
        cards.setdefault(paired or chip.address, []).append(chip)
    return [_card(card) for card in cards.values()]


def docker_access(gpus: Sequence[Gpu], root: Path) -> DockerAccess:
    probe = Probe(root)
    nodes = {chip.address: chip.node for chip in _chips(probe)}
    # For a chip that has left the bus, Docker's error then gives the address.
    devices = [nodes.get(address, f"/dev/tenstorrent/{address}") for address in _addresses(gpus)]
    mounts = [_HUGE_PAGES] if probe.path(_HUGE_PAGES).is_dir() else []
    return DockerAccess(devices, probe.group_ids(devices), mounts=mounts)


def visibility(gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
    return {"TT_VISIBLE_DEVICES": ",".join(_addresses(gpus))}


def read(gpus: Sequence[Gpu], probe: Probe) -> dict[str, GpuReading]:
    """Neither the driver nor tt-smi tells how busy a chip is, or how full."""
    return {gpu.id: probe.hwmon(gpu.id) for gpu in gpus}


def faults(gpus: Sequence[Gpu], probe: Probe) -> dict[str, str | None]:
    return {}


def _addresses(gpus: Sequence[Gpu]) -> list[str]:
    return [address for gpu in gpus for address in (gpu.selector or gpu.id).split(",")]


def _chips(probe: Probe) -> list[_Chip]:
    chips = []
    for address, device_id in probe.pci_devices(_VENDOR_ID).items():
        for entry in probe.path(f"{PCI}/{address}").glob("tenstorrent/tenstorrent!*"):
            folder = f"{PCI}/{address}/tenstorrent/{entry.name}"
            board_type = probe.read(f"{folder}/tt_card_type")
            chips.append(
                _Chip(
                    address=address,
                    node=f"/dev/tenstorrent/{entry.name.partition('!')[2]}",
                    architecture=_ARCHITECTURES.get(device_id, device_id),
                    board_type=board_type if board_type not in ("", "unknown") else None,
                    board_id=probe.read(f"{folder}/tt_serial"),
                )
            )
    return chips


def _with_boards_from_tt_smi(probe: Probe, chips: list[_Chip]) -> list[_Chip]:
    """Older firmware does not tell the driver what board it is on."""
    tool = probe.find_tool("tt-smi", "/usr/local/bin")
    if tool is None:
        return chips
    output = probe.run(tool, "-s")
    try:
        document, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
        boards = [entry["board_info"] for entry in document["device_info"]]
        found = {board["bus_id"].lower(): (board["board_type"], board["board_id"]) for board in boards}
    except (ValueError, KeyError, TypeError):
        raise ProbeError(f"tt-smi printed {excerpt(output)} instead of its devices.") from None
    return [
        replace(chip, board_type=found[chip.address][0], board_id=found[chip.address][1])
        if chip.address in found
        else chip
        for chip in chips
    ]


def _name(chip: _Chip) -> str:
    board = (chip.board_type or chip.architecture).lower().partition(" ")[0]
    if "galaxy" in board:
        return _GALAXIES.get(chip.architecture, board)
    # The last letter only tells how the card is cooled.
    return re.sub(r"^(n150|n300|p150|p300)[a-z]$", r"\1", board)


def _card(chips: list[_Chip]) -> Gpu:
    first, name = chips[0], _name(chips[0])
    memory_gb = nominal_memory_gb(name)
    half = name == "p300" and len(chips) == 1
    return Gpu(
        id=first.address,
        vendor="tenstorrent",
        name=name,
        memory_gb=memory_gb / 2 if half and memory_gb else memory_gb,
        device=first.node,
        selector=",".join(chip.address for chip in chips) if len(chips) > 1 else None,
        partition="chip" if half else None,
    )
