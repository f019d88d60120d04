"""The planners, played against a model of a fleet whose spec, hosts and jobs keep changing."""

import itertools
from dataclasses import dataclass, field
from datetime import datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpufleet.agent.protocol import Claim, HostStatus
from gpufleet.planning.demand import Demand, Rent, Reuse
from gpufleet.planning.fleet import FleetView, plan_fleet, with_policies
from gpufleet.planning.host_index import find_host
from gpufleet.planning.market import Market, find_offers, offers_for
from gpufleet.planning.sighting import Sighting
from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.budget import Budget
from gpufleet.spec.runs import TaskSpec
from tests.planning.fleets import MINUTE, NOON, fleet_spec, offer, rented

OFFERS = [offer(1), offer(2, minimum_minutes=60)]
BUDGET = Budget(per_hour=15)

SPECS = st.builds(
    lambda least, more, **fields: fleet_spec(
        nodes=f"{least}..{max(least + more, 1)}", blocks="auto", **fields
    ),
    least=st.integers(0, 2),
    more=st.integers(0, 2),
    idle_duration=st.sampled_from([0, "5m", "2h", "off"]),
    resources=st.sampled_from([{"gpu": "MI300X:1..2"}, {"gpu": "MI300X:2"}]),
    teardown=st.sampled_from([None, "self"]),
)
PICKS = st.integers(0, 11)


@dataclass
class Host:
    record: InstanceRecord
    active_at: datetime
    claims: dict[str, Claim] = field(default_factory=dict)
    silent: bool = False
    gone: bool = False


class FleetMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.numbers = NOON, itertools.count()
        self.hosts: dict[str, Host] = {}

    @initialize(spec=SPECS)
    def create(self, spec):
        self.apply(spec)

    @rule(spec=SPECS)
    def apply(self, spec):
        self.spec = spec
        self.reconcile()

    @rule(minutes=st.sampled_from([1, 6, 61, 200]), deletes_fail=st.booleans())
    def reconcile(self, minutes=0, deletes_fail=False):
        self.now += minutes * MINUTE
        plan = plan_fleet(self.view(), self.now)
        for sighting in plan.kept:
            self.hosts[sighting.instance.id].record = sighting.instance
        for sighting, reason in plan.dropped:
            host = self.hosts.pop(sighting.instance.id)
            self.check_drop(host, reason)
            if deletes_fail and not host.gone:
                self.hosts[host.record.id] = Host(sighting.instance.but(phase="terminating"), self.now)
        if any(reason == "idle_timeout" for _, reason in plan.dropped):
            assert self.serving() >= self.spec.nodes.min
        for _ in range(plan.rentals):
            if self.view().room and isinstance(rent := offers_for(self.view(), self.market()), Rent):
                self.rent(rent)
        assert plan_fleet(self.view(), self.now).dropped == []

    @rule(gpus=st.integers(1, 2))
    def submit(self, gpus):
        task = {"type": "task", "image": "x", "commands": ["x"], "resources": {"gpu": f"MI300X:{gpus}"}}
        demand = Demand(TaskSpec.from_stored(task))
        place = find_host(demand, [self.view()])
        if not isinstance(place, Reuse) and isinstance(
            rent := find_offers(demand, [self.view()], self.market), Rent
        ):
            self.rent(rent)
            place = find_host(demand, [self.view()])
            assert isinstance(place, Reuse), "a machine was rented that the job cannot use"
        if isinstance(place, Reuse):
            host = self.hosts[place.sighting.instance.id]
            assert not any([host.silent, host.gone, host.record.leaving, host.record.policy.draining])
            assert len(place.claim.gpus) == gpus
            host.claims[f"job{next(self.numbers)}"] = place.claim

    @precondition(lambda self: self.hosts)
    @rule(pick=PICKS, event=st.sampled_from(["job ends", "job ends", "silence flips", "vanishes"]))
    def happen(self, pick, event):
        host = list(self.hosts.values())[pick % len(self.hosts)]
        if event == "job ends" and host.claims:
            host.claims.popitem()
            host.active_at = self.now
        host.silent ^= event == "silence flips"
        host.gone |= event == "vanishes"

    @invariant()
    def a_gpu_has_one_owner(self):
        for host in self.hosts.values():
            gpus = [gpu for claim in host.claims.values() for gpu in claim.gpus]
            assert len(gpus) == len(set(gpus))

    @invariant()
    def the_budget_holds(self):
        assert sum(host.record.price for host in self.hosts.values()) <= BUDGET.per_hour

    def teardown(self):
        """Once all is quiet, nothing bills beyond the minimum."""
        if not hasattr(self, "spec") or self.spec.idle_duration == "off":
            return
        for host in self.hosts.values():
            host.claims, host.silent, host.gone = {}, False, host.gone or host.record.leaving
        self.reconcile(minutes=200)
        assert len(self.hosts) <= self.spec.nodes.min

    def check_drop(self, host, reason):
        assert host.gone or not (host.claims or host.silent)
        if reason == "idle_timeout":
            assert (self.now - host.active_at).total_seconds() >= self.spec.idle_duration
            assert self.now >= host.record.paid_until

    def rent(self, rent):
        assert sum(not host.gone for host in self.hosts.values()) < self.spec.nodes.max
        others = [host.record for host in self.hosts.values() if not (host.gone or host.record.leaving)]
        record = with_policies(self.spec, [*others, rented(next(self.numbers), rent.offers[0], self.now)])[-1]
        self.hosts[record.id] = Host(record, self.now)

    def serving(self):
        return sum(not (h.gone or h.record.leaving or h.record.policy.draining) for h in self.hosts.values())

    def market(self):
        return Market(OFFERS, self.now, "main", BUDGET, [host.record for host in self.hosts.values()])

    def view(self):
        return FleetView("pool", self.spec, [self.sight(host) for host in self.hosts.values()])

    def sight(self, host):
        if host.gone or host.silent or host.record.leaving:
            return Sighting(host.record, self.now, gone=host.gone)
        idle = None if host.claims else (self.now - host.active_at).total_seconds()
        return Sighting(host.record, self.now, HostStatus(0, 1, dict(host.claims), idle_seconds=idle))


TestFleetMachine = FleetMachine.TestCase
TestFleetMachine.settings = settings(max_examples=100, stateful_step_count=25)
