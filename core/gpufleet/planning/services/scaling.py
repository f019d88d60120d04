"""How many replicas a group should have, going by its service's traffic."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from math import ceil

from gpufleet.records.run import RunRecord
from gpufleet.records.service import Group, ServiceRecord
from gpufleet.records.traffic import Traffic

_UNITS = {"rps": "requests a second", "concurrency": "requests in flight"}


def rescaled(
    service: ServiceRecord, replicas: Sequence[RunRecord], traffic: Traffic | None, now: datetime
) -> ServiceRecord:
    """Return the service with each group's wanted count revised. Unknown traffic changes nothing."""
    for group in service.version.groups:
        if traffic is None or group.scaling is None:
            continue
        loading = any(run.replica and run.replica.group == group.name and _loading(run) for run in replicas)
        wanted = wanted_count(group, traffic, now, loading=loading)
        if wanted != group.wanted:
            load = f"{_load(group, traffic):.3g} {_UNITS[group.scaling.metric]}"
            why = "a request is waiting" if traffic.held and not group.wanted else load
            which = f" group {group.name}" if service.version.groups[1:] else ""
            version = service.version.with_group(group.but(wanted=wanted, scaled_at=now))
            service = service.but(version=version).noting(
                f"Scaling{which} from {group.wanted} to {wanted}: {why}.", now
            )
    return service


def wanted_count(group: Group, traffic: Traffic, now: datetime, *, loading: bool = False) -> int:
    scaling = group.scaling
    assert scaling is not None
    # A long stream is one request in an hour, and its replica is in use all the same.
    in_use = bool(traffic.held or any(traffic.in_flight.values()))
    needed = group.bounded(max(ceil(round(_load(group, traffic) / scaling.target, 6)), in_use))
    if needed > group.wanted:
        due = group.wanted == 0 or _passed(scaling.scale_up_delay, now, group.scaled_at)
    else:
        # A model that loads for longer than the delay would otherwise be stopped before it ever answered.
        due = (
            not loading
            and traffic.watched_seconds >= scaling.window
            and _passed(scaling.scale_down_delay, now, group.scaled_at, group.ready_at)
        )
    return needed if due else group.wanted


def _load(group: Group, traffic: Traffic) -> float:
    assert group.scaling is not None
    means = traffic.rps if group.scaling.metric == "rps" else traffic.concurrency
    return means.get(group.scaling.window, 0.0)


def _loading(run: RunRecord) -> bool:
    return not (run.was_ready or run.finished or run.waiting)


def _passed(seconds: int, now: datetime, *since: datetime | None) -> bool:
    return all(now - moment >= timedelta(seconds=seconds) for moment in since if moment)
