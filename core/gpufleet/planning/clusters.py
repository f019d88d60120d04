"""Where all of a run's nodes go. A run gets a place for each of them, or none."""

import ipaddress
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from gpufleet.planning.capacity import Capacity, Misfit, fit, wants_gpu
from gpufleet.planning.demand import Demand, Rent, Reuse, Unplaceable
from gpufleet.planning.descriptions import GPUS_UNUSED
from gpufleet.planning.fleet import FleetView, rents
from gpufleet.planning.host_index import HostIndex, find_host
from gpufleet.planning.market import Market, find_offers
from gpufleet.planning.mounts import unavailable
from gpufleet.planning.nodes import nodes_of
from gpufleet.planning.sighting import Sighting
from gpufleet.planning.wishes import tag_warnings
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.spec.runs import JobSpec

Choice = Reuse | Rent

_MACHINES_PER_JOB = 2

NO_PRIVATE_NETWORK = (
    "{} has no private network between machines, and their firewall admits only SSH. Nodes reach each "
    "other only if you have arranged that."
)


def place_nodes(
    demand: Demand, fleets: Sequence[FleetView], market: Callable[[], Market] | None
) -> list[Choice] | Unplaceable:
    """Return a choice for each rank. Without a market, only instances that exist or are on their way count."""
    nodes = nodes_of(demand.task)
    if not fleets:
        return Unplaceable(["there is no fleet that it may use; apply one first"], hopeless=True)
    if obstacles := unavailable(demand.task, demand.volumes):
        return Unplaceable(obstacles)
    if len(nodes) == 1:
        if nodes[0].resources is not demand.resources:
            demand = replace(demand, node=nodes[0].resources)
        choice = _place_one(demand, fleets, market)
        return choice if isinstance(choice, Unplaceable) else [choice]
    clusters = [fleet for fleet in fleets if fleet.spec.placement == "cluster"]
    if not clusters:
        return Unplaceable(
            [f"{len(nodes)} nodes need a fleet with `placement: cluster`, and it may use none"], True
        )
    outcomes = [_place_together(demand, fleet, market) for fleet in clusters]
    if possible := [outcome for outcome in outcomes if isinstance(outcome, list)]:
        return min(possible, key=_rent_of)
    return sum((outcome for outcome in outcomes if isinstance(outcome, Unplaceable)), Unplaceable([]))


def rental_warnings(spec: JobSpec, choices: Sequence[Choice]) -> list[str]:
    rented = [
        (node, c.offers[0]) for node, c in zip(nodes_of(spec), choices, strict=True) if isinstance(c, Rent)
    ]
    warnings = []
    if any(offer.shape.gpu_count and not wants_gpu(node.resources) for node, offer in rented):
        warnings.append(GPUS_UNUSED)
    taken = [c.offers[0] if isinstance(c, Rent) else c.sighting.instance.offer for c in choices]
    unconnected = {offer.backend for offer in taken if offer and not offer.private_network}
    warnings += [NO_PRIVATE_NETWORK.format(backend) for backend in sorted(unconnected) if len(choices) > 1]
    warnings += tag_warnings(spec, [offer for _, offer in rented])
    if rented and spec.retry and "error" in spec.retry.on_events:
        warnings.append(
            "`retry` includes errors, so a run that always fails is retried, and paid for, until stopped."
        )
    return warnings


def renting_is_futile(
    demand: Demand, run: RunRecord, sightings: Iterable[Sighting], rentals: Iterable[InstanceRecord]
) -> str | None:
    """Say why another machine would only be another charge, going by those rented for this attempt."""
    nodes = {job.id: node for job, node in zip(run.jobs, nodes_of(demand.task), strict=True)}
    for instance in (sighting.instance for sighting in sightings if sighting.instance.phase == "ready"):
        for node in filter(None, (nodes.get(job.job_id) for job in instance.expected)):
            capacity = Capacity.of_instance(instance)
            if capacity and isinstance(
                misfit := fit(node.resources, capacity, whole_host=len(nodes) > 1), Misfit
            ):
                return f"{instance.label} was rented for it, but is not what was offered: it {misfit.reason}."
    failed = Counter(job.job_id for rental in rentals if rental.leaving for job in rental.expected)
    if any(failed[job_id] >= _MACHINES_PER_JOB for job_id in nodes):
        return f"{_MACHINES_PER_JOB} machines were rented for it and given back unused, so no other is."
    return None


def cluster_address(fleet: FleetView, instance: InstanceRecord) -> str | None:
    """Return the address that a fleet's `internal_ip` or `network` gives a host."""
    ssh = fleet.spec.ssh_config
    if ssh is None:
        return instance.rental.private_ip if instance.rental else None
    if ssh.network and instance.inventory:
        network = ipaddress.ip_network(ssh.network, strict=False)
        return next(
            (ip for ip in instance.inventory.internal_ips if ipaddress.ip_address(ip) in network), None
        )
    return fleet.internal_ips.get(instance.target) if fleet.internal_ips else None


def _place_one(
    demand: Demand, fleets: Sequence[FleetView], market: Callable[[], Market] | None
) -> Choice | Unplaceable:
    host = find_host(demand, fleets)
    if isinstance(host, Reuse) or market is None:
        return host
    rent = find_offers(demand, fleets, market)
    return rent if isinstance(rent, Rent) else host + rent


def _place_together(
    demand: Demand, fleet: FleetView, market: Callable[[], Market] | None
) -> list[Choice] | Unplaceable:
    """Where the cheapest machine for each node would lie in different regions, find one that has them all."""
    outcome = _place_in_cluster(demand, fleet, market)
    if isinstance(outcome, Unplaceable) or market is None:
        return outcome
    if len({choice.offers[0].place for choice in outcome if isinstance(choice, Rent)}) <= 1:
        return outcome
    listed = market()
    outcomes = [
        _place_in_cluster(
            demand, fleet, partial(replace, listed, offers=[o for o in listed.offers if o.place == place])
        )
        for place in dict.fromkeys(offer.place for offer in listed.offers)
    ]
    if possible := [outcome for outcome in outcomes if isinstance(outcome, list)]:
        return min(possible, key=lambda choices: (not _connected(choices), _rent_of(choices)))
    return Unplaceable([f"no one region has machines for all the nodes in fleet {fleet.name}"])


def _connected(choices: Sequence[Choice]) -> bool:
    return all(choice.offers[0].private_network for choice in choices if isinstance(choice, Rent))


def _rent_of(choices: Sequence[Choice]) -> float:
    return sum(choice.offers[0].price for choice in choices if isinstance(choice, Rent))


def _place_in_cluster(
    demand: Demand, fleet: FleetView, market: Callable[[], Market] | None
) -> list[Choice] | Unplaceable:
    nodes, hosts = nodes_of(demand.task), HostIndex.of(fleet)
    unconnected = {s.instance.id: why for s in hosts if (why := _address_problem(fleet, s.instance))}
    barred = set(unconnected)
    choices: dict[int, Choice] = {}
    demands = [replace(demand, node=node.resources, whole_host=True) for node in nodes]
    groups = {node.group: one for node, one in zip(nodes, demands, strict=True)}
    options = {group: len(groups) > 1 and hosts.count_fitting(one, barred) for group, one in groups.items()}
    # The hardest to please choose first, so that a modest node does not take the only large host.
    for rank in sorted(range(len(nodes)), key=lambda rank: options[nodes[rank].group]):
        one = demands[rank]
        choice: Choice | Unplaceable = hosts.find(one, barred)
        if isinstance(choice, Unplaceable) and market and rents(fleet.spec):
            rent = _rent_one_more(one, fleet, market, [c for c in choices.values() if isinstance(c, Rent)])
            choice = rent if isinstance(rent, Rent) else choice + rent
        if isinstance(choice, Unplaceable):
            shortfall = f"fleet {fleet.name} has a place for only {len(choices)} of the {len(nodes)} nodes"
            return Unplaceable(list(unconnected.values())) + choice + Unplaceable([shortfall])
        if isinstance(choice, Reuse):
            barred.add(choice.sighting.instance.id)
        choices[rank] = choice
    return [choices[rank] for rank in range(len(nodes))]


def _rent_one_more(
    demand: Demand, fleet: FleetView, market: Callable[[], Market], rented: Sequence[Rent]
) -> Rent | Unplaceable:
    if fleet.room is not None and 0 < fleet.room <= len(rented):
        return Unplaceable([f"fleet {fleet.name} may rent only {fleet.room} more (`nodes`)"])
    return find_offers(demand, [fleet], lambda: market().after_taking([r.offers[0] for r in rented], fleet))


def _address_problem(fleet: FleetView, instance: InstanceRecord) -> str | None:
    if instance.inventory is None or cluster_address(fleet, instance):
        return None
    if (ssh := fleet.spec.ssh_config) and ssh.network:
        return f"{instance.name} has no address in {ssh.network}"
    return (
        None
        if instance.inventory.internal_ips
        else f"{instance.name} has no private address (set `internal_ip`)"
    )
