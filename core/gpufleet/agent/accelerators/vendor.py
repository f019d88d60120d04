"""What each vendor's module provides."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Sequence

from ..metrics.samples import GpuReading
from ..protocol import Gpu
from .probe import Probe


@dataclass(frozen=True)
class DockerAccess:
    devices: list[str] = field(default_factory=list)
    group_ids: list[int] = field(default_factory=list)
    """Numeric, because an image may lack the host's group names or number them differently."""
    nvidia_ids: list[str] = field(default_factory=list)
    security_options: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    """Folders of the host to mount at their own paths."""
    env: dict[str, str] = field(default_factory=dict)
    privileged: bool = False

    def __add__(self, other: DockerAccess) -> DockerAccess:
        return DockerAccess(
            self.devices + other.devices,
            self.group_ids + other.group_ids,
            self.nvidia_ids + other.nvidia_ids,
            self.security_options + other.security_options,
            self.mounts + other.mounts,
            {**self.env, **other.env},
            self.privileged or other.privileged,
        )


class Vendor(Protocol):
    TITLE: str

    def detect(self, probe: Probe) -> list[Gpu]:
        """Return the vendor's GPUs: none without its driver. Raises ProbeError if the driver fails."""

    def docker_access(self, gpus: Sequence[Gpu], root: Path) -> DockerAccess:
        """Return what a container needs for these GPUs, of which there is at least one."""

    def visibility(self, gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> dict[str, str | None]:
        """Return the variables that hide the vendor's `all_gpus` but for `gpus`, which may be none."""

    def read(self, gpus: Sequence[Gpu], probe: Probe) -> dict[str, GpuReading]:
        """Return readings by id. What is left out is unknown. May raise ProbeError."""

    def faults(self, gpus: Sequence[Gpu], probe: Probe) -> dict[str, str | None]:
        """Return what is wrong with GPUs that were detected, by id. May raise ProbeError."""
