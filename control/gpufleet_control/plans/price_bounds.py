"""The most that a change can add to the hourly bill, which is what `--max-cost` limits."""

import math

from gpufleet.records.fleet import Ceiling
from gpufleet_control.changes import Change, FleetChange, RunChange, ServicePlan, VolumeChange


def most_added(change: Change) -> float:
    """Dollars per hour, with every machine at the dearest price approved. Infinite if one has no listed price."""
    if change.action == "none":
        return 0.0
    if isinstance(change, VolumeChange):
        return change.price_change
    if isinstance(change, RunChange) and change.service:
        return _for_service(change, change.service)
    if isinstance(change, RunChange):
        return _at(change.run.ceiling, len(change.run.jobs) if change.waits else len(change.rentals))
    if isinstance(change, FleetChange) and change.ceiling:
        return _at(change.ceiling, len(change.rentals))
    return sum(
        max(o.price for o in instance.rental.approved) for instance in change.rentals if instance.rental
    )


def _for_service(change: RunChange, plan: ServicePlan) -> float:
    """Each replica that has no place yet may come to need a machine of its own."""
    groups = plan.record.version.groups
    if change.waits:
        return sum(_at(group.ceiling, group.most) for group in groups)
    later = sum(_at(group.ceiling, group.most - group.wanted) for group in groups)
    return _at(change.run.ceiling, len(change.rentals)) + later


def _at(ceiling: Ceiling | None, machines: int) -> float:
    if ceiling is None or machines <= 0:
        return 0.0
    return math.inf if ceiling == Ceiling.any_offer() else ceiling.price * machines
