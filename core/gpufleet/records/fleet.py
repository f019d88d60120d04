import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Self

from gpufleet.offers import Offer
from gpufleet.records.base import Record, Value


class Ceiling(Value):
    """The most that the user agreed to pay for one machine."""

    price: float
    minimum_charge: float

    @classmethod
    def of(cls, offers: Sequence[Offer]) -> Self:
        return cls(price=max(o.price for o in offers), minimum_charge=max(o.minimum_charge for o in offers))

    @classmethod
    def any_offer(cls) -> Self:
        """For a run that waits for a machine whose price is not listed. Its `max_price` and budgets still hold."""
        return cls(price=sys.float_info.max, minimum_charge=sys.float_info.max)

    def admits(self, offer: Offer) -> bool:
        return offer.price <= self.price and offer.minimum_charge <= self.minimum_charge


class FleetOutline(Value):
    """What reconcile asks of a fleet's spec again and again. It holds no secret."""

    own_hosts: int | None
    """How many hosts it names. None for a fleet that rents."""
    least: int
    most: int | None
    has_budget: bool


class FleetRecord(Record):
    """A fleet that was applied with the CLI. Its id is its name."""

    sealed_spec: str
    outline: FleetOutline | None = None
    """Spares the watcher from decrypting the spec, and the memory that a cipher takes."""
    created_at: datetime
    ceiling: Ceiling | None = None
    """For the machines that keep the fleet at `nodes.min`. With none, none is rented unasked."""
    deleting: bool = False
    problem: str | None = None
    """Why its last update failed."""
    retry_at: datetime | None = None
    """When reconcile may try again after an update that failed."""
