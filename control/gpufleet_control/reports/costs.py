"""A project's bill, worked out from its own records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gpufleet.planning.budget import billing_now, owed_this_month
from gpufleet.planning.costs import CostLine, Grouping, charges, month_start, summarize
from gpufleet.planning.volumes import cost_since
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.spec.budget import Budget
from gpufleet.store.project import Store
from gpufleet_control.infrastructure.fleets import fleet_outline, fleet_spec
from gpufleet_control.reports.listings import list_runs
from gpufleet_providers.steps.context import Context


@dataclass(frozen=True)
class BudgetUse:
    owner: str
    budget: Budget
    hourly: float
    this_month: float


@dataclass(frozen=True)
class CostReport:
    grouping: Grouping
    since: datetime
    lines: list[CostLine]
    hourly: float
    budgets: list[BudgetUse]
    volumes: dict[str, float] = field(default_factory=dict)
    """Dollars by name. They are part of `total` and `hourly`, but of no line."""

    @property
    def total(self) -> float:
        return sum(line.total for line in self.lines) + sum(self.volumes.values())

    @property
    def idle(self) -> float:
        return sum(line.idle for line in self.lines)


def cost_report(context: Context, grouping: Grouping, since: datetime | None) -> CostReport:
    runs = [listing.run for listing in list_runs(context, finished=None)]
    now, rentals = utc_now(), context.store.instances.ledger()
    since = since or month_start(now)
    lines = summarize(charges(rentals, with_past_replicas(context.store, runs), since, now), grouping)
    volumes, storage = context.store.volumes.ledger(), dict[str, float]()
    for volume in volumes:
        if dollars := cost_since(volume, since, now):
            storage[volume.name] = storage.get(volume.name, 0.0) + dollars
    hourly = billing_now(rentals, volumes)
    return CostReport(grouping, since, lines, hourly, _budgets(context.store, rentals, now), storage)


def with_past_replicas(store: Store, listed: Sequence[RunRecord]) -> list[RunRecord]:
    """A listing has only the last attempt of a service's present replicas, but it pays for all that it has had."""
    # Live ones are read first, so that one that is archived meanwhile is seen twice rather than never.
    replicas = [run for read in (store.runs.live.all, store.runs.history) for run in read() if run.replica]
    return list({run.id: run for run in (*replicas, *listed) if not run.service}.values())


def budget_uses(store: Store) -> list[BudgetUse]:
    """Read the ledger only if there is a budget."""
    fleets = (fleet_outline(store, fleet) for fleet in store.fleets.all())
    if not (store.settings().budget or any(fleet.has_budget for fleet in fleets)):
        return []
    return _budgets(store, store.instances.ledger(), utc_now())


def _budgets(store: Store, rentals: list[InstanceRecord], now: datetime) -> list[BudgetUse]:
    owners = [(f"project {store.project}", store.settings().budget, rentals, store.volumes.ledger())]
    for fleet in (each for each in store.fleets.all() if fleet_outline(store, each).has_budget):
        own = [rental for rental in rentals if rental.fleet_key == fleet.id]
        owners.append((f"fleet {fleet.id}", fleet_spec(store, fleet).budget, own, []))
    return [
        BudgetUse(owner, budget, billing_now(own, volumes), owed_this_month(own, now, volumes))
        for owner, budget, own, volumes in owners
        if budget
    ]
