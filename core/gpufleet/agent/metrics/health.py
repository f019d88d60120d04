"""Which of a host's GPUs must take no work. It is checked when someone asks, or while a job runs."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Iterable

from ..bootstrap import read_text
from ..private_files import drafting

if TYPE_CHECKING:  # Every call imports this module, and the protocol's dataclasses are slow to build.
    from ..protocol import Gpu

FRESH_SECONDS = 10.0
SLOW_DRIVER_SECONDS = 300.0
"""For how long a caller in a hurry leaves alone a driver that did not answer."""


def remember_gpus(agent_folder: str, gpus: Iterable[Gpu]) -> None:
    """A GPU can be missed only once it has been seen."""
    record = _read(agent_folder)
    vendors = {**record["vendors"], **{gpu.id: gpu.vendor for gpu in gpus}}
    if vendors:
        _write(agent_folder, {**record, "vendors": vendors, "checked_at": 0})


def check_gpus(
    agent_folder: str, *, max_age_seconds: float = FRESH_SECONDS, hurried: bool = False, root: str = "/"
) -> dict[str, str]:
    """Return what is wrong, by GPU id. A driver that is silent leaves the last verdict standing."""
    record = _read(agent_folder)
    if hurried and record["slow"]:
        max_age_seconds = SLOW_DRIVER_SECONDS
    if not record["vendors"] or abs(time.time() - record["checked_at"]) < max_age_seconds:
        return dict(record["faults"])
    from pathlib import Path

    from ..accelerators import ToolSilent, find_faults

    vendors, faults, slow = record["vendors"], {}, False
    for vendor in sorted(set(vendors.values())):
        ids = [gpu_id for gpu_id in vendors if vendors[gpu_id] == vendor]
        try:
            faults.update(find_faults(vendor, ids, Path(root), 2 if hurried else 10))
        except ToolSilent:
            faults.update({gpu_id: why for gpu_id, why in record["faults"].items() if gpu_id in ids})
            slow = True
    _write(agent_folder, {**_read(agent_folder), "faults": faults, "slow": slow, "checked_at": time.time()})
    return faults


def _read(agent_folder: str) -> dict[str, Any]:
    record: dict[str, Any] = {"vendors": {}, "faults": {}, "slow": False, "checked_at": 0}
    with suppress(ValueError):
        record.update(json.loads(read_text(os.path.join(agent_folder, "gpu-health"))))
    return record


def _write(agent_folder: str, record: dict[str, Any]) -> None:
    # On a full disk the check is only repeated.
    with suppress(OSError), drafting(os.path.join(agent_folder, "gpu-health")) as draft, open(
        draft, "w"
    ) as file:
        json.dump(record, file)
