"""The next step from the replicas that a service has to those that it should have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import count, islice

from gpufleet.records.replicas import Membership
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Group, ServiceRecord, Version
from gpufleet.records.traffic import Traffic

WORKER_GRACE = timedelta(minutes=10)
"""For a router's worker that cannot say how busy it is, while the service is never idle."""
MOST_STAND_INS = 2
"""For each replica. One that hangs every host that it gets would otherwise rent without end."""


@dataclass
class Moves:
    add: list[tuple[Group, int]] = field(default_factory=list)
    """Each with its slot."""
    drain: list[RunRecord] = field(default_factory=list)
    stop: list[RunRecord] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.add or self.drain or self.stop)


def next_moves(
    service: ServiceRecord, replicas: Sequence[RunRecord], traffic: Traffic | None, now: datetime
) -> Moves:
    """`replicas` are the service's runs that are still on record as live."""
    moves = Moves()
    unfinished = [run for run in replicas if not run.finished]
    for run in (run for run in unfinished if not run.stop_requested):
        if (
            service.ending
            or run.id not in service.members
            or is_drained(service, run, replicas, traffic, now)
            or _waits_on_old_terms(service.version, run)
        ):
            moves.stop.append(run)
    if service.ending:
        return moves
    version = service.version
    leaving = [run for run in unfinished if run.id not in service.members or _leaving(run)]
    staying = [run for run in unfinished if run not in leaving]
    # What is on a silent host may never be seen to stop, so nothing waits for it.
    leaving = [run for run in leaving if not _of(run).lost]
    if version.tied:
        moves.drain = _tied_to_others(version, staying)
    if not (version.tied and (moves.drain or leaving)):
        _step_groups(service, staying, leaving, moves)
    given_up = groups_given_up(version, staying)
    moves.add = [(group, slot) for group, slot in moves.add if group not in given_up]
    if (service.not_before and now < service.not_before) or (given_up and version.tied):
        moves.add = []
    # One that has never had a request has none to finish.
    moves.stop += [run for run in moves.drain if not run.sent]
    moves.drain = [run for run in moves.drain if run.sent]
    return moves


def groups_given_up(version: Version, replicas: Sequence[RunRecord]) -> list[Group]:
    """With no replica that serves, any group is worth one more try, whose failure ends the service."""
    serves = any(
        run.ready and _of(run).takes_traffic and not (_of(run).lost or _leaving(run)) for run in replicas
    )
    return [group for group in version.groups if group.given_up and serves]


def is_settled(service: ServiceRecord, replicas: Sequence[RunRecord]) -> bool:
    """Whether the current version, and no other, is there and ready."""
    present = [run for run in replicas if not run.finished and not (_of(run).lost and run.stop_requested)]
    if not all(is_current(service.version, run) for run in present):
        return False
    asleep = any(group.wanted == 0 for group in service.version.groups)
    return all(
        sum(_of(run).group == group.name and _works(run, present) for run in present) >= group.wanted
        or bool(group.router and asleep and present)
        for group in service.version.groups
    )


def settled(service: ServiceRecord, replicas: Sequence[RunRecord], now: datetime) -> ServiceRecord:
    """Publish a version once it has the requests. Let go of the way back once all that it changed works."""
    version = service.version
    if all(is_current(version, run) or run.finished or _leaving(run) for run in replicas):
        service = service.but(publication=version.publication)
    if service.fallback is None or not is_settled(service, replicas):
        return service
    if any(service.updates(group) and group.most and not group.proven for group in version.groups):
        return service
    return service.but(fallback=None).noting(f"Version {version.number} has taken over.", now)


def is_current(version: Version, run: RunRecord) -> bool:
    group = version.group(_of(run).group)
    return group is not None and group.revision == _of(run).revision


def _step_groups(
    service: ServiceRecord, staying: list[RunRecord], leaving: list[RunRecord], moves: Moves
) -> None:
    version = service.version
    orphans = [run for run in staying if version.group(_of(run).group) is None]
    complete = [_step_group(version, group, staying, leaving, moves) for group in version.groups]
    # A group that the new version lacks goes last, unless its place is needed.
    moves.drain += [run for run in orphans if all(complete) or version.in_place or not run.was_ready]
    if version.in_place and (orphans or any(version.group(_of(run).group) is None for run in leaving)):
        moves.add = []


def _step_group(
    version: Version, group: Group, staying: list[RunRecord], leaving: list[RunRecord], moves: Moves
) -> bool:
    """Add this group's moves, and return whether it has all the ready replicas that it wants."""
    mine = [run for run in staying if _of(run).group == group.name]
    lost = [run for run in mine if _of(run).lost and not version.tied]
    current = [run for run in mine if is_current(version, run) and run not in lost]
    old = [run for run in mine if not is_current(version, run) and run not in lost]
    working = [run for run in mine if run not in lost and _works(run, staying)]
    complete = sum(run in working for run in current) >= group.wanted

    # Those that do not work go first, then the latest.
    current.sort(
        key=lambda run: (_of(run).slot >= group.least and version.tied, run not in working, _of(run).slot)
    )
    excess, current = current[group.wanted :], current[: group.wanted]
    old.sort(key=lambda run: (run in working, _of(run).number))
    useless = [run for run in old if not run.was_ready or complete]
    old = [run for run in old if run not in useless]
    spare = max(sum(run in working for run in current) + len(old) - group.wanted, 0)
    starting = any(run not in working for run in current)
    gone_soon = sum(_of(run).group == group.name for run in leaving) + len(useless)
    if version.in_place and old and not (starting or gone_soon) and len(current) + len(old) >= group.wanted:
        spare = max(spare, 1)
    moves.drain += [*excess, *useless, *old[:spare]]
    moves.stop += [run for run in lost if complete]

    missing = min(group.wanted, (1 + MOST_STAND_INS) * group.wanted - len(lost)) - len(current)
    if (
        old
        or useless
        or any(_of(run).group == group.name and not is_current(version, run) for run in leaving)
    ):
        # A replica holds its GPUs until it has stopped, and the plan priced one spare at most.
        room = group.wanted + (not version.in_place) - len(current) - len(old) - gone_soon
        trial = 0 if starting else 1
        missing = 0 if useless else min(missing, room, missing if group.proven else trial)
    slots = (slot for slot in count() if all(_of(run).slot != slot for run in current))
    moves.add += [(group, slot) for slot in islice(slots, max(missing, 0))]
    return complete


def _tied_to_others(version: Version, staying: list[RunRecord]) -> list[RunRecord]:
    """Return the replicas that must go because they, or a peer whose address they were given, must."""
    keep = [run for run in staying if is_current(version, run)]
    while True:
        ids = {run.id for run in keep}
        whole = [run for run in keep if set(_of(run).peers.values()) <= ids]
        if len(whole) == len(keep):
            return [run for run in staying if run.id not in ids]
        keep = whole


def _waits_on_old_terms(version: Version, run: RunRecord) -> bool:
    """A later apply may have allowed other fleets, which only a new replica would try."""
    return run.waiting is not None and not run.placed and run.fleets != version.fleets


def _works(run: RunRecord, replicas: Sequence[RunRecord]) -> bool:
    if not run.ready or _leaving(run):
        return False
    routers = [other.job.serving for other in replicas if _of(other).router == "smg" and other.ready]
    return _of(run).takes_traffic or all(s and run.job.id in s.workers for s in routers)


def is_drained(
    service: ServiceRecord,
    run: RunRecord,
    replicas: Sequence[RunRecord],
    traffic: Traffic | None,
    now: datetime,
) -> bool:
    since, job = _of(run).draining_since, run.job
    if since is None:
        return False
    if now - since >= timedelta(seconds=service.publication.read_timeout_seconds):
        return True
    if traffic is None:
        return False
    if _of(run).takes_traffic:
        return job.id not in traffic.routed_to and not traffic.in_flight.get(job.id)
    routers = [other.job.serving for other in replicas if _of(other).router and not other.finished]
    if any(serving and job.id in serving.workers for serving in routers):
        return False
    if not any(traffic.in_flight.values()) or any(s and job.id in s.finished_workers for s in routers):
        return True
    return now - since >= WORKER_GRACE


def _leaving(run: RunRecord) -> bool:
    return run.stop_requested or _of(run).draining_since is not None


def _of(run: RunRecord) -> Membership:
    assert run.replica is not None
    return run.replica
