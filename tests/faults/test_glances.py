"""How long a listing waits for hosts."""

import threading
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

from gpufleet.agent.protocol import HostStatus
from gpufleet.hosts.client import Unreachable
from gpufleet.hosts.target import SshTarget
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet_control.reports.prometheus import exposition
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.survey import glance


@dataclass(frozen=True)
class Hosts(Context):
    """A host named `hung` answers only once it is let go, and one named `slow` after a pause."""

    let_go: threading.Event = field(default_factory=threading.Event)

    def agent(self, instance):
        def status(_timeout):
            match instance.fleet:
                case "hung":
                    self.let_go.wait(60)
                case "slow":
                    time.sleep(1.8)
                case "down":
                    raise Unreachable("Connection refused.")
            return "its status"

        return SimpleNamespace(status=status)


def look(user, *kinds):
    hosts = Hosts(user.store)
    fields = {"created_at": utc_now(), "phase": "ready", "target": SshTarget(hostname="host.invalid")}
    instances = [InstanceRecord(id=str(n), number=n, fleet=kind, **fields) for n, kind in enumerate(kinds)]
    try:
        return glance(hosts, instances, timeout=60)
    finally:
        hosts.let_go.set()


def test_a_hung_host_is_left_behind_once_the_others_have_answered(user):
    hung, *others = look(user, "hung", "up", "up", "down")

    assert (hung.status, hung.gone) == (None, False)
    assert "the other hosts had answered" in hung.problem
    assert [seen.status or seen.problem for seen in others] == [*["its status"] * 2, "Connection refused."]


def test_slow_hosts_are_waited_for_while_most_have_not_answered(user):
    sightings = look(user, "up", "down", "down", "slow", "slow")

    assert [bool(seen.status) for seen in sightings] == [True, False, False, True, True]


def test_a_host_that_is_only_slow_is_up_in_the_metrics(user, monkeypatch):
    def agent(_context, instance):
        time.sleep(2 * instance.number)
        return SimpleNamespace(status=lambda _timeout: HostStatus(time.time(), 1))

    monkeypatch.setattr(Context, "agent", agent)
    fields = {"created_at": utc_now(), "phase": "ready", "target": SshTarget(hostname="host.invalid")}
    for number in (0, 1):
        user.store.instances.add(InstanceRecord(id=str(number), number=number, fleet="lab", **fields))

    lines = exposition([user.store]).decode().splitlines()

    assert [line.split()[-1] for line in lines if line.startswith("gpufleet_instance_up")] == ["1.0", "1.0"]
