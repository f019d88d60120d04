"""Finding a submitted run its place, by growing a fleet if its plan allows."""

from dataclasses import replace
from functools import cache, partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.clusters import Choice, place_nodes, renting_is_futile
from gpufleet.planning.demand import Rent, Reuse, Unplaceable
from gpufleet.planning.kubernetes.choice import in_its_namespace
from gpufleet.planning.queue import in_order, without_capacity
from gpufleet.records.base import utc_now
from gpufleet.records.instance import LOCAL
from gpufleet.records.run import RunRecord
from gpufleet.store.locks import LockHeld
from gpufleet_control.infrastructure.fleets import demand_of, fleet_spec, observe_fleet, update_fleet
from gpufleet_control.stacks.engine import fleet_stack, hold_stack
from gpufleet_providers.steps.collecting import conclude
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.jobs import release_places
from gpufleet_providers.steps.machines.inquiries import look_at_market
from gpufleet_providers.steps.machines.roster import Roster
from gpufleet_providers.steps.machines.tending import note_if_gone
from gpufleet_providers.steps.placing import assign, reserve

_GROWTHS_TRIED = 3


def find_place(
    context: Context, run: RunRecord, *, wait: bool, grow: bool, defer_to_queue: bool
) -> RunRecord:
    """Return the run placed, waiting or failed; or, without `grow`, only asking a fleet for a machine."""
    if run.pod:
        return _record_places(context, in_its_namespace(run))
    store, demand = context.store, demand_of(context.store, run)
    failure = None
    for growths_left in reversed(range(_GROWTHS_TRIED + 1)):
        rosters = _rosters(context, run)
        if defer_to_queue and run.wait_until:
            _make_way(context, run, rosters)
        may_rent = bool(run.ceiling and growths_left and not failure and not _holds_off(run))
        choices = reserve(demand, rosters, run, cache(partial(look_at_market, store)) if may_rent else None)
        fleet = next(filter(None, map(_unready_fleet, choices)), None) if isinstance(choices, list) else None
        if isinstance(choices, list) and fleet is None:
            return _record_places(context, assign(rosters, run, demand.task, choices))
        sightings = [sighting for roster in rosters for sighting in roster.view.sightings]
        if futile := run.ceiling and renting_is_futile(demand, run, sightings, store.instances.ledger()):
            store.runs.change(run, partial(RunRecord.but, wait_until=None))
            return _without_place(context, run, f"{futile} {failure or ''}".strip())
        if fleet is None or failure or not growths_left:
            why = choices if isinstance(choices, Unplaceable) else "its machines did not become ready"
            return _without_place(context, run, failure or f"No capacity: {why}.", refused=bool(failure))
        run = store.runs.change(run, partial(RunRecord.but, renting_in=fleet))
        if not grow:
            break
        # The failure may have been another run's, so this one looks for its place once more.
        failure = _grow(context, fleet, wait)
        if not (run := store.runs.latest(run)).queued:
            break
    return run


def hold_for_successor(context: Context, successor: RunRecord, predecessor: RunRecord) -> None:
    """Keep a run's place for the one that replaces it, so that the queue cannot take it in between."""
    if successor.pod:
        return
    demand = replace(
        demand_of(context.store, successor), displaces=frozenset(job.id for job in predecessor.jobs)
    )
    reserve(demand, _rosters(context, successor), successor, replaces=predecessor)


def _grow(context: Context, fleet: str, wait: bool) -> str | None:
    """Update a fleet, and return why that failed."""
    try:
        with hold_stack(context, fleet_stack(fleet), wait=wait) as stack:
            update_fleet(context, stack, fleet)
    except LockHeld:
        raise
    except GpufleetError as error:
        return str(error)
    return None


def _holds_off(run: RunRecord) -> bool:
    return bool(run.wait and run.wait.refused and utc_now() < run.wait.try_at)


def _without_place(context: Context, run: RunRecord, why: str, *, refused: bool = False) -> RunRecord:
    release_places(context, run)
    return conclude(context.store, run, partial(without_capacity, why=why, now=utc_now(), refused=refused))


def _unready_fleet(choice: Choice) -> str | None:
    """Return the fleet that must be updated before a choice is a place."""
    if isinstance(choice, Rent):
        return choice.fleet
    return None if choice.sighting.instance.phase == "ready" else choice.sighting.instance.fleet


def _make_way(context: Context, run: RunRecord, rosters: list[Roster]) -> None:
    """Count as taken the places that runs further up the queue could have now."""
    for other in in_order(context.store.runs.live.all(), utc_now()):
        if other.id == run.id:
            return
        shared = [roster for roster in rosters if roster.view.name in other.fleets]
        if shared and other.wait and not other.placed:
            demand = demand_of(context.store, other)
            choices = place_nodes(demand, [roster.view for roster in shared], None)
            if isinstance(choices, list) and all(isinstance(choice, Reuse) for choice in choices):
                assign(shared, other, demand.task, choices)


def _rosters(context: Context, run: RunRecord) -> list[Roster]:
    rosters = []
    for name in run.fleets:
        fleet = context.store.fleets.get(name)
        if fleet and not fleet.deleting:
            rosters.append(observe_fleet(context, name, fleet_spec(context.store, fleet), preview=False))
        elif name == LOCAL:
            rosters.append(Roster.built_in(context, preview=False))
    for roster in rosters:
        for sighting in roster.view.sightings:
            note_if_gone(context, sighting)
    return rosters


def _record_places(context: Context, placed: RunRecord) -> RunRecord:
    def record(run: RunRecord) -> RunRecord:
        if not run.queued:
            return run
        hosts = ", ".join(f"{job.instance} ({job.backend})" for job in placed.jobs)
        return run.but(jobs=placed.jobs, renting_in=None, wait=None).noting(f"Placed on {hosts}", utc_now())

    run = context.store.runs.change(placed, record)
    if not run.queued:
        release_places(context, placed)
    return run
