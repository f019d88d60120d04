"""What a run asks of a place, and the answers that it can get."""

from collections.abc import Collection
from dataclasses import dataclass

from gpufleet.agent.protocol import Claim
from gpufleet.errors import GpufleetError
from gpufleet.offers import Offer
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.mounts import VolumeOption
from gpufleet.planning.sighting import Sighting
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import LOCAL
from gpufleet.spec.resources import Resources
from gpufleet.spec.runs import JobSpec

REASONS_SHOWN = 8


@dataclass(frozen=True)
class Demand:
    task: JobSpec
    has_own_default_image: bool = False
    """The project names a default image, which is then trusted to suit any machine."""
    displaces: frozenset[str] = frozenset()
    """Jobs whose claims do not count: its own, and one that it replaces."""
    ceiling: Ceiling | None = None
    node: Resources | None = None
    """The resources of the one node that is being placed, if not the run's own."""
    whole_host: bool = False
    volumes: tuple[VolumeOption, ...] = ()
    """Those that it names, from `steps.volume_mounts.volume_options`."""
    host_network: bool = False
    """It is a replica that listens on its host's own network, even in a container."""

    @property
    def resources(self) -> Resources:
        return self.node or self.task.resources


@dataclass(frozen=True)
class Reuse:
    sighting: Sighting
    claim: Claim


@dataclass(frozen=True)
class Rent:
    fleet: str
    offers: list[Offer]
    """Those in stock, best first."""


@dataclass(frozen=True)
class Unplaceable:
    reasons: list[str]
    hopeless: bool = False
    """No amount of waiting can help."""
    untold: int = 0
    """How many more reasons there are, which would not be shown."""

    def __add__(self, other: "Unplaceable") -> "Unplaceable":
        return Unplaceable([*self.reasons, *other.reasons], untold=self.untold + other.untold)

    def __str__(self) -> str:
        hidden = len(self.reasons) + self.untold - REASONS_SHOWN
        # The fleets' reasons come last, and matter most.
        shown = self.reasons[-REASONS_SHOWN:] + ([f"and {hidden} more"] if hidden > 0 else [])
        return "; ".join(reason.removesuffix(".") for reason in shown) or "its fleets have no host"


def eligible_fleets(task: JobSpec, names: Collection[str]) -> list[str]:
    """Return the fleets that a task may use, given those that exist. The built-in one is `local`."""
    if task.fleets:
        if missing := [str(ref) for ref in task.fleets if ref.project or ref.name not in (*names, LOCAL)]:
            known = ", ".join([*names, LOCAL])
            raise GpufleetError(
                f"`fleets` names {', '.join(missing)}, which does not exist here. Choose from {known}."
            )
        return [ref.name for ref in task.fleets]
    local = LOCAL in task.backends if task.backends else not names
    if task.confined and local and not names:
        raise GpufleetError(
            "The project has no fleet, and `local` is not for members' or other `confined` runs. Apply a fleet first."
        )
    return [*names, LOCAL] if local else list(names)


def default_image_problem(demand: Demand, capacity: Capacity, claim: Claim) -> str | None:
    if demand.task.has_own_image or demand.task.docker or demand.has_own_default_image:
        return None
    vendors = {gpu.vendor for gpu in capacity.gpus if gpu.id in claim.gpus} - {"nvidia"}
    if vendors:
        return f"has {vendors.pop().upper()} GPUs, which the default image cannot use: set `image`"
    return (
        None
        if capacity.arch == "x86"
        else "has an ARM CPU, on which the default image cannot run: set `image`"
    )
