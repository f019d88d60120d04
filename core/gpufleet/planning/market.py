"""What a fleet can rent, for itself or for a run, and why not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from gpufleet.offers import Offer
from gpufleet.planning.budget import budget_problem
from gpufleet.planning.capacity import Capacity, Misfit, fit
from gpufleet.planning.demand import Demand, Rent, Unplaceable, default_image_problem
from gpufleet.planning.fleet import FleetView, rents
from gpufleet.planning.mounts import location_problem
from gpufleet.planning.offers import cheapest_first, explain_no_offer, filter_problem, fleet_offer_problem
from gpufleet.planning.wishes import cluster_places, wish_problem, with_disk_for
from gpufleet.records.fleet import Ceiling
from gpufleet.records.instance import InstanceRecord, Order, Rental
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.budget import Budget


@dataclass(frozen=True)
class Market:
    """What is for rent, and what is being paid already."""

    offers: Sequence[Offer]
    now: datetime
    project: str = ""
    budget: Budget | None = None
    rentals: Sequence[InstanceRecord] = ()
    problems: Sequence[str] = ()
    """Why some backends could not be asked."""
    volumes: Sequence[VolumeRecord] = ()
    """They count towards the project's budget, and belong to no fleet."""
    planned: Sequence[InstanceRecord] = ()

    @cached_property
    def committed(self) -> list[InstanceRecord]:
        """The rentals, and the planned machines as if their first offer had been taken."""
        ordered = [
            instance.with_rental(order=Order(offer=instance.offer, account="", placed_at=self.now))
            for instance in self.planned
            if instance.offer
        ]
        return [*self.rentals, *ordered]

    def after_renting(self, instances: Sequence[InstanceRecord]) -> "Market":
        """Count planned machines against the budgets."""
        return replace(self, planned=[*self.planned, *instances])

    def after_taking(self, taken: Sequence[Offer], fleet: FleetView) -> "Market":
        """Count offers that a run's other nodes will take against the stock and the budgets."""
        offers = [
            o if o.stock is None else o.model_copy(update={"stock": o.stock - _times(o, taken)})
            for o in self.offers
        ]
        planned = [
            InstanceRecord(
                id="planned",
                number=0,
                fleet=fleet.name,
                stack=fleet.stack,
                created_at=self.now,
                rental=Rental(mark="", approved=[offer]),
            )
            for offer in taken
        ]
        return replace(self, offers=offers).after_renting(planned)


def _times(offer: Offer, taken: Sequence[Offer]) -> int:
    return sum(
        (t.backend, t.region, t.instance_type) == (offer.backend, offer.region, offer.instance_type)
        for t in taken
    )


def _growth_problem(demand: Demand, fleet: FleetView) -> str | None:
    """Return why a fleet that rents will not do so for this run, whatever is on offer."""
    if demand.task.creation_policy == "reuse" or demand.task.instances:
        return "may not grow, as the run asks for existing instances only"
    if fleet.room == 0:
        assert fleet.spec.nodes is not None
        return f"is at its limit of {fleet.spec.nodes.max} (`nodes`)"
    return None


def find_offers(
    demand: Demand, fleets: Sequence[FleetView], market: Callable[[], Market]
) -> Rent | Unplaceable:
    """Choose the fleet that can rent a suitable machine most cheaply. The market is read only if one may."""
    choices, reasons = [], []
    for fleet in fleets:
        if not rents(fleet.spec):
            continue
        if obstacle := _growth_problem(demand, fleet):
            reasons.append(f"fleet {fleet.name} {obstacle}")
            continue
        choice = offers_for(fleet, market(), demand)
        if isinstance(choice, Rent):
            choices.append(choice)
        else:
            reasons += choice.reasons
    if not choices:
        return Unplaceable(reasons)
    return min(choices, key=lambda rent: (rent.offers[0].price, rent.offers[0].minimum_charge))


def offers_for(
    fleet: FleetView, market: Market, demand: Demand | None = None, ceiling: Ceiling | None = None
) -> Rent | Unplaceable:
    """Return what a fleet could rent now, for itself or for a run."""
    ceiling = demand.ceiling if demand else ceiling
    members = _cluster_members(fleet, market)
    settled = cluster_places(i for i in members if i.order and i.order.account)
    verdicts = [
        (
            offer,
            fleet_offer_problem(fleet.spec, offer)
            or (_run_offer_problem(demand, fleet, offer) if demand else None)
            or wish_problem(fleet.spec, demand.task if demand else None, offer)
            or (
                "is not where the fleet's other machines are"
                if settled and offer.place not in settled
                else None
            )
            or _money_problem(fleet, market, offer, ceiling),
        )
        for offer in cheapest_first(_sized(market, fleet, demand))
    ]
    if in_stock := [offer for offer, problem in verdicts if problem is None and not offer.sold_out]:
        if fleet.spec.placement == "cluster":
            in_stock = _for_cluster(in_stock, cluster_places(members))
        return Rent(fleet.name, in_stock)
    why = [explain_no_offer(verdicts)] if verdicts or not market.problems else []
    return Unplaceable([f"fleet {fleet.name} cannot rent: {'; '.join([*why, *market.problems])}"])


def offers_to_wait_for(demand: Demand, fleets: Sequence[FleetView], market: Market) -> list[Offer]:
    """Return the listed offers that would suit a run if there were stock, room and budget."""
    demand = replace(demand, volumes=tuple(replace(option, obstacle=None) for option in demand.volumes))
    suitable = [
        offer
        for fleet in fleets
        for offer in _sized(market, fleet, demand)
        if not (fleet_offer_problem(fleet.spec, offer) or _run_offer_problem(demand, fleet, offer))
    ]
    return sorted(suitable, key=lambda offer: offer.price)


def _sized(market: Market, fleet: FleetView, demand: Demand | None) -> list[Offer]:
    return [
        with_disk_for(o, fleet.spec.resources, demand.resources if demand else None) for o in market.offers
    ]


def _cluster_members(fleet: FleetView, market: Market) -> list[InstanceRecord]:
    """Return a cluster's machines, with those that are only planned. Their orders name no account."""
    if fleet.spec.placement != "cluster":
        return []
    planned = [i for i in market.committed if i.fleet_key == fleet.key and i.order and not i.order.account]
    return [*(sighting.instance for sighting in fleet.sightings if not sighting.gone), *planned]


def _for_cluster(offers: list[Offer], planned: set[tuple[str, str]]) -> list[Offer]:
    """Put first those beside the machines that are planned. Renting keeps a cluster together if they move."""
    connected = [offer for offer in offers if offer.private_network] or offers
    return sorted(connected, key=lambda offer: offer.place not in planned)


def _money_problem(fleet: FleetView, market: Market, offer: Offer, ceiling: Ceiling | None) -> str | None:
    if ceiling and not ceiling.admits(offer):
        return "costs more than the plan that was approved"
    if not (market.budget or fleet.spec.budget):
        return None
    own = [rental for rental in market.committed if rental.fleet_key == fleet.key]
    return budget_problem(
        f"project {market.project}", market.budget, market.committed, offer, market.now, market.volumes
    ) or budget_problem(f"fleet {fleet.name}", fleet.spec.budget, own, offer, market.now)


def _run_offer_problem(demand: Demand, fleet: FleetView, offer: Offer) -> str | None:
    if problem := filter_problem(demand.task, offer):
        return problem
    zonal = bool(fleet.spec.availability_zones or demand.task.availability_zones)
    if problem := location_problem(demand.task, demand.volumes, offer.backend, offer.region, zonal=zonal):
        return problem
    capacity = Capacity.of_shape(offer.shape, fleet.spec.blocks)
    claim = fit(demand.resources, capacity, whole_host=demand.whole_host)
    return claim.reason if isinstance(claim, Misfit) else default_image_problem(demand, capacity, claim)
