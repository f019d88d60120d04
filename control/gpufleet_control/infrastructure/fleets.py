"""Updating and deleting the CLI's fleets, each of which has a stack."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.clusters import place_nodes
from gpufleet.planning.demand import Demand
from gpufleet.planning.fleet import FleetView, rents, wanted_hosts
from gpufleet.planning.market import Market
from gpufleet.planning.queue import in_order
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import Ceiling, FleetOutline, FleetRecord
from gpufleet.records.instance import LOCAL, InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.spec.fleets import FleetSpec
from gpufleet.store.checkpoints import StackState
from gpufleet.store.project import Store
from gpufleet_control.stacks.engine import Stack, fleet_stack, hold_stack
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import spec_of
from gpufleet_providers.steps.machines.inquiries import look_at_market
from gpufleet_providers.steps.machines.returning import condemn, condemn_together, give_back, vacated
from gpufleet_providers.steps.machines.roster import Roster
from gpufleet_providers.steps.placing import assign
from gpufleet_providers.steps.volume_mounts import volume_options

RETRY_AFTER = timedelta(minutes=1)


def fleet_spec(store: Store, fleet: FleetRecord) -> FleetSpec:
    return FleetSpec.from_stored(store.keys.unseal(fleet.sealed_spec))


def fleet_outline(store: Store, fleet: FleetRecord) -> FleetOutline:
    return fleet.outline or _outline(fleet_spec(store, fleet))


def _outline(spec: FleetSpec) -> FleetOutline:
    return FleetOutline(
        own_hosts=None if rents(spec) else len(wanted_hosts(spec)),
        least=spec.nodes.min if spec.nodes else 0,
        most=spec.nodes.max if spec.nodes else None,
        has_budget=spec.budget is not None,
    )


def require_fleet(store: Store, name: str) -> FleetRecord:
    if fleet := store.fleets.get(name):
        return fleet
    if name == LOCAL:
        raise GpufleetError("`local` is the built-in fleet, which has nothing to rent or delete.")
    if stack := next((i.stack for i in store.instances.live.all() if i.fleet == name and i.stack), None):
        raise GpufleetError(
            f"Fleet {name} belongs to the Pulumi stack {stack}. Change or destroy that stack."
        )
    raise GpufleetError(f"Project {store.project} has no fleet named {name}. `gpufleet fleet` lists them.")


def demand_of(store: Store, run: RunRecord) -> Demand:
    spec = spec_of(store, run)
    assert spec is not None
    own_jobs = frozenset(job.id for job in run.jobs)
    return Demand(
        spec,
        store.settings().default_image is not None,
        own_jobs,
        run.ceiling,
        volumes=volume_options(store, spec, own_jobs),
        host_network=run.host_network,
    )


def observe_fleet(
    context: Context, name: str, spec: FleetSpec, *, preview: bool, inventory: bool = False
) -> Roster:
    instances = context.store.instances.of_fleet(name)
    return Roster.observe(context, FleetView(name, spec), instances, preview=preview, inventory=inventory)


def apply_fleet(context: Context, spec: FleetSpec, ceiling: Ceiling | None, *, changed: bool) -> None:
    """Store a fleet's spec and update it. Changed or not, its hosts' hardware is looked at again."""
    assert spec.name is not None
    store = context.store
    with hold_stack(context, fleet_stack(spec.name)) as stack:
        before = store.fleets.get(spec.name)
        if before and before.deleting:
            raise GpufleetError(
                f"Fleet {spec.name} is being deleted. Run `gpufleet reconcile` to finish that."
            )
        created_at = before.created_at if before else utc_now()
        sealed = store.keys.seal(spec.to_stored())
        store.fleets.put(
            FleetRecord(
                id=spec.name,
                sealed_spec=sealed,
                outline=_outline(spec),
                created_at=created_at,
                ceiling=ceiling,
            )
        )
        if changed:
            what = "updated" if before else "created"
            store.events.record(f"fleet.{what}", spec.name, f"{what.capitalize()} fleet {spec.name}")
        update_fleet(context, stack, spec.name, changed=changed, inventory=True)


def update_fleet(
    context: Context, stack: Stack, name: str, *, changed: bool = False, inventory: bool = False
) -> None:
    """Observe, plan and declare a fleet, renting also for the queued runs that wait for it."""
    store = context.store
    fleet = store.fleets.get(name)
    if fleet is None or fleet.deleting:
        return
    with _remembering_failure(store, name):
        roster = observe_fleet(context, name, fleet_spec(store, fleet), preview=False, inventory=inventory)
        listed = cache(partial(look_at_market, store))

        def market() -> Market:
            return listed().after_renting(roster.added)

        shortfall = roster.conform(
            market, to_target=changed, ceiling=fleet.ceiling, may_rent=bool(fleet.ceiling)
        )
        for run in in_order(store.runs.live.all(), utc_now()):
            if run.renting_in == name and not run.placed:
                demand = demand_of(store, run)
                if isinstance(choices := place_nodes(demand, [roster.view], market), list):
                    assign([roster], run, demand.task, choices)
        if changed or not _is_declared(stack.state, roster):
            stack.up(partial(_fleet_program, roster))
        if shortfall:
            raise GpufleetError(f"Fleet {name} cannot reach its size: {shortfall}.")


def needs_update(store: Store, fleet: FleetRecord) -> bool:
    """Tell, from the records alone, whether a fleet's stack is out of date or the fleet is too small."""
    if fleet.retry_at and utc_now() < fleet.retry_at:
        return False
    instances = store.instances.of_fleet(fleet.id)
    state = store.checkpoints.read(fleet_stack(fleet.id)) or StackState()
    if {i.id for i in state.instances()} != {i.id for i in instances}:
        return not any(instance.leaving for instance in instances)
    outline = fleet_outline(store, fleet)
    if outline.own_hosts is not None:
        return sum(instance.rental is None for instance in instances) < outline.own_hosts
    useful = sum(not (instance.leaving or instance.policy.draining) for instance in instances)
    has_room = outline.most is None or len(instances) < outline.most
    return fleet.ceiling is not None and has_room and useful < outline.least


def delete_fleet(context: Context, name: str, *, wait: bool = True) -> None:
    """Delete a fleet and its machines, paid time or not. Nothing is deleted while any of them is busy."""
    store = context.store
    # Reconcile finishes what is marked as deleting, so a delete that may yet be refused must not mark it.
    with vacated(context, store.instances.of_fleet(name)) as instances:
        if fleet := store.fleets.change(name, lambda fleet: fleet.but(deleting=True)):
            store.events.record("fleet.deleted", name, f"Deleted fleet {name}", once=str(fleet.created_at))
        for instance in instances:
            condemn(context, instance, "terminated_by_user")
    # An update under way sees that its machines are condemned, and ends.
    with hold_stack(context, fleet_stack(name), wait=wait) as stack:
        _give_back_all(context, store.instances.of_fleet(name))
        stack.remove()
        store.fleets.remove(name)
    for service in store.services.all():
        left = [each for each in service.version.fleets if each == LOCAL or store.fleets.get(each)]
        if name in service.version.fleets and not (left or service.ending):
            store.notices.post(
                f"Service {service.name} has no fleet left. Stop it, or apply it with another."
            )


def chosen_instances(store: Store, name: str, numbers: Collection[int]) -> list[InstanceRecord]:
    require_fleet(store, name)
    chosen = [i for i in store.instances.of_fleet(name) if i.number in numbers or not numbers]
    if missing := set(numbers) - {instance.number for instance in chosen}:
        raise GpufleetError(f"Fleet {name} has no instance {min(missing)}. `gpufleet fleet` lists them.")
    if numbers and any(instance.rental is None for instance in chosen):
        raise GpufleetError(
            f"The hosts of {name} are those in its file. Remove the host there and apply it again."
        )
    return chosen


def delete_instances(context: Context, name: str, numbers: Collection[int]) -> None:
    chosen = chosen_instances(context.store, name, numbers)
    condemn_together(context, chosen)
    _give_back_all(context, chosen)


def _give_back_all(context: Context, instances: list[InstanceRecord]) -> None:

    # One machine that will not go must not keep the others billing.
    with ThreadPoolExecutor(32) as pool:
        outcomes = [pool.submit(give_back, context, instance) for instance in instances]
    if errors := [error for outcome in outcomes if (error := outcome.exception())]:
        unexpected = [error for error in errors if not isinstance(error, GpufleetError)]
        raise unexpected[0] if unexpected else GpufleetError("\n".join(map(str, errors)))


def _is_declared(state: StackState, roster: Roster) -> bool:
    def outline(instances: list[InstanceRecord]) -> dict[str, object]:
        return {instance.id: (instance.phase, instance.policy) for instance in instances}

    ready = all(instance.phase == "ready" for instance in roster.declared)
    return ready and outline(state.instances()) == outline(roster.declared)


def _fleet_program(roster: Roster) -> None:
    from pulumi_gpufleet import Fleet

    Fleet(roster.view.name, _roster=roster)


@contextmanager
def _remembering_failure(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except GpufleetError as error:
        problem = str(error)
        store.fleets.change(name, lambda fleet: fleet.but(problem=problem, retry_at=utc_now() + RETRY_AFTER))
        raise
    store.fleets.change(name, lambda fleet: fleet.but(problem=None, retry_at=None))
