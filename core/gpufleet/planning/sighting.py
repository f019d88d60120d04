from dataclasses import dataclass, field
from datetime import datetime, timedelta

from gpufleet.agent.protocol import Claim, HostStatus
from gpufleet.records.instance import InstanceRecord


@dataclass(frozen=True)
class Sighting:
    """An instance's record, and what its host said at one moment."""

    instance: InstanceRecord
    at: datetime
    status: HostStatus | None = None
    """None if the host was not asked or did not answer, which means unknown: never idle, never gone."""
    problem: str | None = None
    gone: bool = False
    """The cloud says that the machine no longer exists, or will never work again."""
    planned: dict[str, Claim] = field(default_factory=dict)
    """Claims that a plan has made and the host does not know of yet, by job id."""
    interrupted: bool = False
    """The cloud says that it has taken the machine back, and still lists what is left of it."""
    remnant: bool = False
    """The cloud still lists some of its parts, but does not say who deleted the rest."""

    @property
    def claims(self) -> dict[str, Claim]:
        return {**self.planned, **(self.status.claims if self.status else {})}

    @property
    def gpu_faults(self) -> dict[str, str]:
        """What is wrong with the instance's GPUs, by id. One that has left its inventory is not missed."""
        faults = self.status.gpu_faults if self.status else {}
        gpus = self.instance.inventory.gpus if faults and self.instance.inventory else []
        return {gpu.id: faults[gpu.id] for gpu in gpus if gpu.id in faults}

    @property
    def gpu_problem(self) -> str | None:
        by_fault: dict[str, list[str]] = {}
        for gpu_id, why in self.gpu_faults.items():
            by_fault.setdefault(why, []).append(gpu_id)
        return "; ".join(f"GPU {' and '.join(ids)} {why}" for why, ids in by_fault.items()) or None

    @property
    def unexplored(self) -> bool:
        """Whether it is a host of the user's own that is about to join, and whose hardware is unknown."""
        return not (self.instance.rental or self.instance.inventory or self.instance.problem or self.problem)

    @property
    def idle_since(self) -> datetime | None:
        if self.status is None or self.status.idle_seconds is None:
            return None
        return self.at - timedelta(seconds=self.status.idle_seconds)

    @property
    def state(self) -> str:
        """The status that listings show."""
        if self.gone:
            return "terminated"
        if self.instance.phase != "ready":
            return self.instance.phase
        if self.status is None:
            return "unreachable"
        return "busy" if self.idle_since is None else "idle"
