"""Placing runs on paper, each as if those before it had their places."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from gpufleet.offers import Offer
from gpufleet.planning.clusters import place_nodes, rental_warnings
from gpufleet.planning.demand import Demand, Rent, Unplaceable
from gpufleet.planning.fleet import rents
from gpufleet.planning.guards import Outlook
from gpufleet.planning.kubernetes.placement import Chosen
from gpufleet.planning.launch import image_for
from gpufleet.planning.market import Market, offers_to_wait_for
from gpufleet.planning.nodes import nodes_of
from gpufleet.planning.offers import shortlist
from gpufleet.planning.support import ignored_in_runtime
from gpufleet.planning.volumes import needed_by
from gpufleet.records.fleet import Ceiling
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.instance import LOCAL, REMOTE, ExpectedJob, InstanceRecord, kubernetes_instance
from gpufleet.records.volume import VolumeRecord
from gpufleet_control.changes import RunChange
from gpufleet_control.infrastructure.fleets import fleet_spec, observe_fleet
from gpufleet_providers.kubernetes.surveying import kubernetes_choice
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.guards import outlook_for
from gpufleet_providers.steps.machines.inquiries import look_at_market
from gpufleet_providers.steps.machines.roster import Roster
from gpufleet_providers.steps.placing import assign, reserve
from gpufleet_providers.steps.volume_mounts import checked_volumes


class Placer:
    def __init__(self, context: Context, max_offers: int) -> None:
        self._context = context
        self._store = context.store
        self._max_offers = max_offers
        self.rosters: dict[str, Roster] = {}
        self.volumes: dict[str, VolumeRecord] = {}
        """Those that this plan makes or changes."""
        self._promised: dict[str, str] = {}
        self.gateways: dict[str, GatewayRecord] = {}
        self.vacating: frozenset[str] = frozenset()
        """The jobs that a prune stops before anything starts."""
        self.listed = cache(partial(look_at_market, context.store))

    def try_out(self, change: RunChange, displaced: frozenset[str]) -> Unplaceable | None:
        """Return why a run could not be placed now, and take no place for it."""
        if change.run.pod:
            chosen = self.on_kubernetes(change, displaced)
            return Unplaceable([chosen.waits]) if isinstance(chosen, Chosen) and chosen.waits else None
        rosters = [self.roster(fleet) for fleet in change.run.fleets]
        for roster in rosters:
            roster.look_at_new_hosts()
        demand = self._demand(change, displaced)
        choices = place_nodes(demand, [roster.view for roster in rosters], self.market)
        return choices if isinstance(choices, Unplaceable) else None

    def place(self, change: RunChange, displaced: frozenset[str]) -> RunChange:
        """`displaced` are the jobs that will have stopped by the time that the run starts."""
        spec, run, default_image = change.spec, change.run, self._store.settings().default_image
        # Whether replicas go to Kubernetes has been decided for their whole group.
        if (run.pod or not run.replica) and (chosen := self.on_kubernetes(change, displaced)):
            return _in_pods(change, chosen, default_image)
        rosters = [self.roster(fleet) for fleet in run.fleets]
        demand = self._demand(change, displaced)
        choices = reserve(demand, rosters, run, self.market)
        if isinstance(choices, Unplaceable) and (choices.hopeless or not (run.wait or run.wait_until)):
            return replace(change, problem=f"No capacity: {choices}.")
        if isinstance(choices, Unplaceable) and run.wait:
            change = replace(change, warnings=[*change.warnings, f"It could not start now: {choices}."])
        if run.wait or isinstance(choices, Unplaceable):
            return self.queue(change, run.wait.reason if run.wait else f"No capacity: {choices}.")
        placed = assign(rosters, run, spec, choices)
        self._promised |= needed_by(run)
        instances = [_instance(rosters, job.instance_id or "") for job in placed.jobs]
        rentals = [i for i, choice in zip(instances, choices, strict=True) if isinstance(choice, Rent)]
        offers = [offer for instance in rentals if instance.rental for offer in instance.rental.approved]
        # Should a place be taken first, another machine at the same price is within the plan.
        approved = [*offers, *(instance.offer for instance in instances if instance.offer)]
        unlisted = self.listed().problems if rentals else ()
        image = image_for(spec, instances[0], default_image)
        return replace(
            change,
            run=run.but(ceiling=Ceiling.of(approved) if approved else None),
            instances=instances,
            rentals=rentals,
            image=image,
            offers=distinct_offers(offers),
            outlook=self.outlook(rentals[-1]) if rentals else None,
            warnings=[
                *change.warnings,
                *rental_warnings(spec, choices),
                *(f"Offers could not be listed: {why}" for why in unlisted),
                *ignored_in_runtime(spec, image),
            ],
        )

    def queue(self, change: RunChange, why: str) -> RunChange:
        """Plan a run that starts later, with what it may rent then."""
        change = replace(change, waits=why)
        demand = self._demand(
            change, frozenset(job.id for job in change.replaces.jobs) if change.replaces else frozenset()
        )
        renting = [roster for roster in map(self.roster, change.run.fleets) if rents(roster.view.spec)]
        spec = change.spec
        only_own_hosts = spec.backends and set(spec.backends) <= {LOCAL, REMOTE}
        if (
            change.run.pod
            or not renting
            or only_own_hosts
            or spec.creation_policy == "reuse"
            or spec.instances
        ):
            return change
        views, listed = [roster.view for roster in renting], self.listed()
        per_node = [
            offers_to_wait_for(replace(demand, node=node.resources), views, listed)
            for node in nodes_of(change.spec)
        ]
        offers = distinct_offers(
            [
                offer
                for suitable in per_node
                for offer in shortlist(distinct_offers(suitable), self._max_offers)
            ]
        )
        if not all(per_node):
            warning = "No suitable offer is listed now, so it takes the cheapest that appears. `max_price` caps that."
            return replace(
                change, run=change.run.but(ceiling=Ceiling.any_offer()), warnings=[*change.warnings, warning]
            )
        job = ExpectedJob(run_id="", job_id="", resources={}, idle_duration=change.spec.idle_duration)
        outlook = outlook_for(self._store, renting[0].would_rent(offers, job), len(renting[0].declared) + 1)
        return replace(change, run=change.run.but(ceiling=Ceiling.of(offers)), offers=offers, outlook=outlook)

    def on_kubernetes(self, change: RunChange, displaced: frozenset[str]) -> Chosen | Unplaceable | None:
        fleets = [self.roster(fleet).view.spec for fleet in change.run.fleets]
        return kubernetes_choice(
            self._store, self._demand(change, displaced), fleets, insists=bool(change.run.pod)
        )

    def outlook(self, instance: InstanceRecord) -> Outlook:
        return outlook_for(self._store, instance, len(self.rosters[instance.fleet].declared))

    def roster(self, name: str) -> Roster:
        if name not in self.rosters:
            fleet = self._store.fleets.get(name)
            self.rosters[name] = (
                observe_fleet(self._context, name, fleet_spec(self._store, fleet), preview=True)
                if fleet
                else Roster.built_in(self._context, preview=True)
            )
        return self.rosters[name]

    def _demand(self, change: RunChange, displaced: frozenset[str]) -> Demand:
        displaced |= self.vacating
        return Demand(
            change.spec,
            self._store.settings().default_image is not None,
            displaced,
            volumes=checked_volumes(self._store, change.spec, displaced, self.volumes, self._promised),
            host_network=change.run.host_network,
        )

    def market(self) -> Market:
        return self.listed().after_renting([i for roster in self.rosters.values() for i in roster.added])


def _instance(rosters: Sequence[Roster], instance_id: str) -> InstanceRecord:
    return next(seen.instance for roster in rosters if (seen := roster.hosts.sighting_of(instance_id)))


def _in_pods(change: RunChange, chosen: Chosen | Unplaceable, default_image: str | None) -> RunChange:
    if isinstance(chosen, Unplaceable):
        return replace(change, problem=f"No capacity: {chosen}.")
    place = change.run.pod or chosen.place
    instance = kubernetes_instance(place.namespace)
    image = image_for(change.spec, instance, default_image)
    return replace(
        change,
        run=change.run.but(pod=place),
        instances=[instance],
        image=image,
        waits=change.run.wait.reason if change.run.wait else chosen.waits,
        warnings=[*change.warnings, *chosen.warnings, *ignored_in_runtime(change.spec, image)],
    )


def distinct_offers(offers: Sequence[Offer]) -> list[Offer]:
    return list(
        {(offer.backend, offer.region, offer.instance_type, offer.spot): offer for offer in offers}.values()
    )
