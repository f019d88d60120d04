"""Listing what is for rent."""

from gpufleet.errors import GpufleetError
from gpufleet.offers import Offer
from gpufleet.planning.capacity import whole_machine_problem
from gpufleet.planning.demand import Demand
from gpufleet.planning.offers import cheapest_first, filter_problem, fleet_offer_problem
from gpufleet.planning.wishes import with_disk_for
from gpufleet.records.kubernetes import KUBERNETES
from gpufleet.spec.runs import TaskSpec
from gpufleet.store.project import Store
from gpufleet_control.infrastructure.fleets import fleet_spec, require_fleet
from gpufleet_providers.clouds.registry import backend_names, gather_offers
from gpufleet_providers.kubernetes.surveying import kubernetes_offers


def matching_offers(store: Store, wanted: TaskSpec) -> tuple[list[Offer], list[str]]:
    fleets = [fleet_spec(store, require_fleet(store, reference.name)) for reference in wanted.fleets or ()]
    nodes, silent = kubernetes_offers(store, Demand(wanted), fleets)
    offers, problems = ([], []) if backend_names(store) == [KUBERNETES] else gather_offers(store)
    problems += silent
    if len(problems) >= len(backend_names(store)) and not (nodes or offers):
        raise GpufleetError(f"No offers could be listed: {'; '.join(problems)}")
    return cheapest_first(nodes) + [
        offer
        for offer in cheapest_first(with_disk_for(offer, wanted.resources) for offer in offers)
        if not (filter_problem(wanted, offer) or whole_machine_problem(wanted.resources, offer.shape))
        and (not fleets or any(fleet_offer_problem(fleet, offer) is None for fleet in fleets))
    ], problems
