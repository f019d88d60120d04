"""Giving every job of a run a place, or none of them."""

from collections.abc import Callable, Sequence

from gpufleet.planning.clusters import Choice, cluster_address, place_nodes
from gpufleet.planning.demand import Demand, Reuse, Unplaceable
from gpufleet.planning.market import Market
from gpufleet.planning.nodes import nodes_of
from gpufleet.planning.offers import shortlist
from gpufleet.planning.services.replicas import host_ports
from gpufleet.records.instance import ExpectedJob
from gpufleet.records.run import RunRecord
from gpufleet.spec.runs import JobSpec
from gpufleet_providers.steps.machines.roster import Roster

_TRIES = 8


def reserve(
    demand: Demand,
    rosters: Sequence[Roster],
    run: RunRecord,
    market: Callable[[], Market] | None = None,
    replaces: RunRecord | None = None,
) -> list[Choice] | Unplaceable:
    """Choose a place for each job and, unless this is a preview, hold those that are on ready hosts."""
    for roster in rosters:
        roster.look_at_new_hosts()
    for _ in range(_TRIES):
        choices = place_nodes(demand, [roster.view for roster in rosters], market)
        if isinstance(choices, Unplaceable) or _hold_all(rosters, run, choices, replaces):
            return choices
    return Unplaceable(["other jobs took each place that was chosen for it"])


def assign(rosters: Sequence[Roster], run: RunRecord, spec: JobSpec, choices: Sequence[Choice]) -> RunRecord:
    """Enter the choices in the rosters, adding the machines to rent, and return the run with its hosts."""
    jobs = []
    for job, node, choice in zip(run.jobs, nodes_of(spec), choices, strict=True):
        roster = _roster_of(rosters, choice)
        if isinstance(choice, Reuse):
            roster.hosts.count_on(choice, job.id)
            instance = choice.sighting.instance
            claim = choice.claim if instance.phase == "ready" else None
        else:
            resources = node.resources.to_stored()
            expected = ExpectedJob(
                run_id=run.id,
                job_id=job.id,
                resources=resources,
                idle_duration=spec.idle_duration,
                ports=host_ports(run, spec),
            )
            instance, claim = roster.rent(shortlist(choice.offers, run.offer_count), expected, spec), None
        jobs.append(job.placed_on(instance, claim, cluster_address(roster.view, instance)))
    return run.but(jobs=jobs)


def _hold_all(
    rosters: Sequence[Roster], run: RunRecord, choices: Sequence[Choice], replaces: RunRecord | None
) -> bool:
    # Every run takes hosts in the same order and lets go of all at the first no, so two cannot block each other.
    wanted = [
        (choice, job) for choice, job in zip(choices, run.jobs, strict=True) if isinstance(choice, Reuse)
    ]
    wanted.sort(key=lambda pair: pair[0].sighting.instance.id)
    replaced = {job.instance_id: job.id for job in replaces.jobs} if replaces else {}
    for position, (choice, job) in enumerate(wanted):
        if not _roster_of(rosters, choice).hold(choice, job.id, replaced.get(choice.sighting.instance.id)):
            for held, holder in wanted[:position]:
                _roster_of(rosters, held).let_go(held, holder.id)
            return False
    return True


def _roster_of(rosters: Sequence[Roster], choice: Choice) -> Roster:
    name = choice.sighting.instance.fleet if isinstance(choice, Reuse) else choice.fleet
    return next(roster for roster in rosters if roster.view.name == name)
