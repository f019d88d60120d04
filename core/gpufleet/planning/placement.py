"""Whether a job fits a host that exists, or is on its way, and which such hosts it prefers."""

from collections.abc import Hashable

from gpufleet.agent.protocol import Claim
from gpufleet.planning.capacity import Capacity, Misfit, Portion, portion_of, take_port
from gpufleet.planning.demand import Demand, default_image_problem
from gpufleet.planning.health import take_healthy
from gpufleet.planning.launch import image_for
from gpufleet.planning.mounts import location_problem
from gpufleet.planning.offers import filter_problem
from gpufleet.planning.privileges import reach_on
from gpufleet.planning.services.replicas import possible_ports
from gpufleet.planning.sighting import Sighting
from gpufleet.records.instance import LOCAL, InstanceRecord
from gpufleet.spec.placement import InstanceSelector
from gpufleet.spec.runs import JobSpec

Preference = tuple[bool, bool, bool, float, float, int]

# The harmless keys are what is listed, so that a new key tells runs apart until somebody has thought about it.
_NO_BEARING_ON_HOST = frozenset({"name", "commands", "env", "priority", "files", "repos", "outputs", "tags"})


class Fitter:
    """Tries one demand on hosts, and works out its portion once for each model of machine."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._portions: dict[Hashable, Portion | Misfit] = {}

    def claim_on(self, sighting: Sighting, capacity: Capacity | None) -> Claim | Misfit:
        """More claims on a host never turn a misfit into a fit, which `HostIndex` relies on."""
        demand, instance = self._demand, sighting.instance
        problem = _selection_problem(demand.task, instance) or _availability_problem(sighting)
        if problem := problem or _volume_problem(demand, instance):
            return Misfit(problem)
        if capacity is None:
            # Only a preview gets here, as it does not log in to new hosts. It assumes the best.
            return Claim()
        others = [claim for job_id, claim in sighting.claims.items() if job_id not in demand.displaces]
        claim = take_healthy(self._portion(capacity), capacity, others, sighting)
        if isinstance(claim, Misfit):
            return claim
        problem = _runtime_problem(demand, instance, capacity, claim)
        return Misfit(problem) if problem else _with_port(demand, instance, claim, others)

    def _portion(self, capacity: Capacity) -> Portion | Misfit:
        if (portion := self._portions.get(capacity.model)) is None:
            portion = portion_of(self._demand.resources, capacity, whole_host=self._demand.whole_host)
            self._portions[capacity.model] = portion
        return portion


def shape_of(demand: Demand) -> Hashable:
    """The same for demands that every host answers alike, if they displace the same jobs."""
    task = demand.task
    return (
        # Not JSON, which cannot hold a path that is not valid Unicode.
        repr(task.model_dump(include=task.model_fields_set - _NO_BEARING_ON_HOST, exclude_unset=True)),
        demand.node and repr(demand.node.model_dump(exclude_unset=True)),
        possible_ports(task),
        repr(demand.volumes),
        demand.has_own_default_image,
        demand.whole_host,
        demand.host_network,
    )


def preference(sighting: Sighting, capacity: Capacity | None, *, for_gpus: bool) -> Preference:
    """The host with the least comes first."""
    instance = sighting.instance
    if capacity is None:
        return (True, True, True, 0, 0, instance.number)
    squats = bool(capacity.gpus) and not for_gpus
    # Fuller hosts come first, so that the others can go idle.
    load = sum([claim.share for claim in sighting.claims.values()])
    return (instance.phase != "ready", squats, capacity.paid_for, -load, instance.price, instance.number)


def _volume_problem(demand: Demand, instance: InstanceRecord) -> str | None:
    if not demand.task.volumes:
        return None
    region = instance.offer.region if instance.offer else ""
    zonal = bool(instance.rental and instance.rental.wishes.zones)
    return location_problem(demand.task, demand.volumes, instance.backend, region, zonal=zonal)


def _with_port(demand: Demand, instance: InstanceRecord, claim: Claim, others: list[Claim]) -> Claim | Misfit:
    own_network = not demand.host_network and image_for(demand.task, instance, None) is not None
    fitted = claim if own_network else take_port(claim, possible_ports(demand.task), others)
    if isinstance(fitted, Misfit) and not demand.host_network:
        return Misfit(f"{fitted.reason} (listen on $PORT, or use an `image`, to run several)", busy=True)
    return fitted


def _selection_problem(task: JobSpec, instance: InstanceRecord) -> str | None:
    if task.instances and not any(_selects(selector, instance) for selector in task.instances):
        return "is not among the `instances`"
    if instance.offer:
        return filter_problem(task, instance.offer)
    if task.backends and instance.backend not in task.backends:
        return "is not among the `backends`"
    if task.regions and instance.backend not in task.regions:
        return "is not among the `regions`"
    return next(
        (f"has no `{key}`" for key in ("instance_types", "availability_zones") if getattr(task, key)), None
    )


def _selects(selector: InstanceSelector, instance: InstanceRecord) -> bool:
    if selector.fleet:
        return (selector.fleet.name, selector.instance) == (instance.fleet, instance.number)
    if selector.hostname:
        return instance.target is not None and instance.target.hostname == selector.hostname
    return selector.name == instance.name


def _availability_problem(sighting: Sighting) -> str | None:
    instance = sighting.instance
    if sighting.gone or instance.leaving or (sighting.status and sighting.status.fenced):
        return "is being deleted"
    if instance.policy.draining:
        return "no longer matches its fleet, and is draining"
    if instance.problem:
        return f"has a problem: {instance.problem}"
    if instance.phase == "ready" and sighting.status is None:
        return f"is unreachable: {sighting.problem}"
    return None


def _runtime_problem(
    demand: Demand, instance: InstanceRecord, capacity: Capacity, claim: Claim
) -> str | None:
    found = instance.inventory
    if demand.task.confined and instance.backend == LOCAL:
        return "is the machine of gpufleet itself, which a `confined` run may not use"
    reach = reach_on(instance, claim, host_network=demand.host_network or demand.whole_host)
    if demand.task.confined and reach:
        return f"would give it {reach}, which a `confined` run may not have"
    if found and not found.docker:
        needs = next(
            (
                key
                for key in ("image", "build", "docker", "privileged", "confined")
                if getattr(demand.task, key)
            ),
            None,
        )
        return (
            needs
            and f"has no usable Docker, which `{needs}` needs ({found.docker_problem or 'not installed'})"
        )
    if capacity.kind == "local":
        return None
    return default_image_problem(demand, capacity, claim)
