"""What goes into a plan, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.bundles.packing import Bundle, Folder
from gpufleet.offers import Offer
from gpufleet.planning.guards import Outlook
from gpufleet.records.fleet import Ceiling
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.records.volume import HOURS_PER_MONTH, VolumeRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.spec.runs import JobSpec
from gpufleet.spec.volumes import VolumeSpec


@dataclass(frozen=True)
class Request:
    spec: FleetSpec | GatewaySpec | VolumeSpec | JobSpec
    """Resolved, so that it needs nothing more from the submitter's shell."""
    folder: Folder = field(default_factory=Path.cwd)
    """Where its relative paths start. On a server, what the client has found there."""


@dataclass(frozen=True)
class FleetChange:
    name: str
    spec: FleetSpec
    action: str
    """`create`, `update` or `none`."""
    changed_keys: list[str]
    kept: list[InstanceRecord]
    added: list[InstanceRecord]
    removed: list[tuple[InstanceRecord, str]]
    offers: list[Offer]
    """What it may rent, now or as runs need it."""
    ceiling: Ceiling | None
    outlook: Outlook | None
    warnings: list[str]
    problem: str | None

    @property
    def rentals(self) -> list[InstanceRecord]:
        return [instance for instance in self.added if instance.rental]

    @property
    def price_change(self) -> float:
        """Dollars per hour, if the first offers are taken."""
        return _first_prices(self.rentals) - sum(instance.price for instance, _ in self.removed)


@dataclass(frozen=True)
class ServicePlan:
    record: ServiceRecord
    """The service with its new version."""
    changed_keys: list[str]
    rolls: int
    """How many replicas are replaced."""
    downtime: str | None
    """Why old replicas must stop before new ones start, which the user has to allow."""


@dataclass(frozen=True)
class RunChange:
    name: str
    spec: JobSpec
    run: RunRecord
    """The record to submit. With the action `none`, the run that is under way already."""
    action: str = "create"
    """`create`, `replace` or `none`; for a service, `update` instead of `replace`."""
    replaces: RunRecord | None = None
    instances: list[InstanceRecord] = field(default_factory=list)
    """By rank. None of them if the run has to wait."""
    rentals: list[InstanceRecord] = field(default_factory=list)
    image: str | None = None
    bundle: Bundle | None = None
    waits: str | None = None
    """Why it will be queued rather than started."""
    offers: list[Offer] = field(default_factory=list)
    """What would be rented for it, best first."""
    outlook: Outlook | None = None
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None
    service: ServicePlan | None = None

    @property
    def over(self) -> bool:
        """Whether it is a folder's run that has ended, and is not to start again."""
        return self.action == "none" and self.run.finished

    @property
    def price_change(self) -> float:
        return _first_prices(self.rentals)


@dataclass(frozen=True)
class VolumeChange:
    name: str
    spec: VolumeSpec
    action: str
    """`create`, `update` or `none`."""
    volume: VolumeRecord
    changed_keys: list[str]
    warnings: list[str]
    # What every change has. A volume rents no machine, and one that cannot be had is an error.
    offers: list[Offer] = field(default_factory=list)
    rentals: list[InstanceRecord] = field(default_factory=list)
    outlook: Outlook | None = None
    problem: str | None = None

    @property
    def price_change(self) -> float:
        """Dollars per hour."""
        new = self.action == "create" and not self.volume.billed_from
        return self.volume.monthly_price / HOURS_PER_MONTH if new else 0.0


@dataclass(frozen=True)
class GatewayChange:
    name: str
    spec: GatewaySpec
    action: str
    """`create`, `update` or `none`."""
    gateway: GatewayRecord
    instance: InstanceRecord | None
    changed_keys: list[str]
    restart: bool
    offers: list[Offer]
    """What would be rented for it, best first."""
    outlook: Outlook | None
    warnings: list[str]
    problem: str | None

    @property
    def rentals(self) -> list[InstanceRecord]:
        return [self.instance] if self.instance and self.offers else []

    @property
    def price_change(self) -> float:
        return _first_prices(self.rentals)


Change = FleetChange | GatewayChange | VolumeChange | RunChange


def _first_prices(rentals: Sequence[InstanceRecord]) -> float:
    return sum(instance.offer.price for instance in rentals if instance.offer)
