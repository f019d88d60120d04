"""Which offers a fleet, or a run on it, may take."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from gpufleet.offers import CloudMachine, Offer
from gpufleet.planning.capacity import Capacity, whole_machine_problem
from gpufleet.spec.fleets import FleetSpec

_DEAREST_FALLBACK = 2
"""How many times the best price another cloud's offer may cost."""
_EXPLAINED = 4


class Filters(Protocol):
    @property
    def backends(self) -> Sequence[str] | None: ...
    @property
    def regions(self) -> Sequence[str] | None: ...
    @property
    def instance_types(self) -> Sequence[str] | None: ...
    @property
    def availability_zones(self) -> Sequence[str] | None: ...
    @property
    def spot_policy(self) -> str | None: ...
    @property
    def max_price(self) -> float | None: ...


def filter_problem(filters: Filters, offer: Offer) -> str | None:
    for key, allowed, value in (
        ("backends", filters.backends, offer.backend),
        ("regions", filters.regions, offer.region),
        ("instance_types", filters.instance_types, offer.instance_type),
    ):
        if allowed and value.lower() not in (entry.lower() for entry in allowed):
            return f"is not among the `{key}`"
    if filters.availability_zones and not set(filters.availability_zones) & set(offer.zones):
        return "is in none of the `availability_zones`"
    policy = filters.spot_policy or "on-demand"
    if policy != "auto" and offer.spot != (policy == "spot"):
        return f"is not {policy}"
    if filters.max_price is not None and offer.price > filters.max_price:
        return f"costs ${offer.price:.2f}/h, over the `max_price` of ${filters.max_price:.2f}"
    return None


def fleet_offer_problem(fleet: FleetSpec, offer: Offer) -> str | None:
    return (
        filter_problem(fleet, offer)
        or (whole_machine_problem(fleet.resources, offer.shape) if fleet.resources else None)
        or offer.obstacle
        or Capacity.of_shape(offer.shape, fleet.blocks).blocks_problem
    )


def cheapest_first(offers: Iterable[Offer]) -> list[Offer]:
    # At the same price, more CPUs are better.
    return sorted(
        offers, key=lambda o: (o.sold_out or bool(o.obstacle), o.price, o.minimum_charge, -o.shape.cpus)
    )


def shortlist(offers: Sequence[Offer], count: int) -> list[Offer]:
    """Return what to show, and so may be fallen over to, of suitable offers that are in order.

    The cheapest are often one machine in several regions, which one outage or quota rules out together.
    """
    chosen = list(offers[:count])
    for offer in offers[count:] if count > 1 else ():
        if offer.price <= _DEAREST_FALLBACK * chosen[0].price and all(
            o.backend != offer.backend for o in chosen
        ):
            chosen.append(offer)
    return chosen


def offer_for(machine: CloudMachine, offers: Iterable[Offer]) -> Offer | None:
    """Return the offer that a machine was most likely rented as."""
    alike = [
        offer
        for offer in offers
        if (
            offer.instance_type == machine.instance_type
            if machine.instance_type
            else offer.shape == machine.shape
        )
    ]
    return min(alike, key=lambda offer: (offer.region != machine.region, offer.spot), default=None)


def explain_no_offer(verdicts: Sequence[tuple[Offer, str | None]]) -> str:
    """Say why nothing can be rented, given each offer and what rules it out."""
    if not verdicts:
        return "no backend has anything on offer now"
    if sold_out := list(dict.fromkeys(offer.instance_type for offer, problem in verdicts if problem is None)):
        return f"every matching offer is sold out ({', '.join(sold_out[: 2 * _EXPLAINED])})"
    telling = list(verdicts)
    if len(telling) > 2 * _EXPLAINED:
        # Among hundreds, the cheapest are tiny machines that were never in question.
        telling.sort(
            key=lambda v: ((v[1] or "").startswith(("has ", "is not among")), not v[0].shape.gpu_count)
        )
        first_with: dict[str | None, Offer] = {}
        for offer, problem in telling:
            first_with.setdefault(problem, offer)
        telling = [(offer, problem) for problem, offer in first_with.items()]
    shown = "; ".join(f"{offer.instance_type} {problem}" for offer, problem in telling[:_EXPLAINED])
    return f"none of the {len(verdicts)} offers listed now matches ({shown})"
