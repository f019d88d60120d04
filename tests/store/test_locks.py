"""Two members at once, on a real S3 server."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.records.instance import LOCAL
from gpufleet.store import leases
from gpufleet.store.bucket_client import BucketError
from gpufleet.store.leases import LockLost
from gpufleet.store.locks import LockHeld
from gpufleet.store.storage import Conflict
from gpufleet_control.stacks.engine import hold_stack
from gpufleet_providers.steps.context import Context
from tests.store.test_bucket import fleet
from tests.user import eventually

pytestmark = pytest.mark.slow


def freeze(store):
    """Stop its leases from being renewed, as when a laptop sleeps. Returns what wakes them."""
    held = list(store.bucket.leases.held)
    for lease in held:
        lease._writing.acquire()
    return lambda: [lease._writing.release() for lease in held]


def test_members_never_lose_each_others_edits(team):
    team[0].fleets.put(fleet(problem=""))

    def count(turn):
        team[turn % 2].fleets.change("pool", lambda f: f.but(problem=f.problem + "x"))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, range(30)))

    assert team[1].fleets.get("pool").problem == "x" * 30


def test_a_lock_is_renewed_expires_and_its_loser_can_do_no_harm(team, monkeypatch):
    alice, bob = team
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3.0)
    alice.fleets.put(fleet())
    with alice.locks.hold("stack a"):
        with pytest.raises(LockHeld, match=rf"locked by \S+ on \S+, process {os.getpid()}"):
            bob.locks.hold("stack a", wait_seconds=6).__enter__()
        wake = freeze(alice)
        with bob.locks.hold("stack a", wait_seconds=60):
            wake()
            for harm in (
                lambda: alice.fleets.remove("pool"),
                lambda: alice.fleets.put(fleet(deleting=True)),
                lambda: Context(alice).pause(0),
                lambda: Context(alice).agent(alice.instances.get(LOCAL)),
            ):
                with pytest.raises(LockLost, match="stack a"):
                    harm()
            bob.locks.check()
    assert not alice.fleets.get("pool").deleting
    assert [store.locks.held("stack a") for store in team] == [False, False]


def test_an_edit_never_lands_on_a_record_that_has_changed_under_it(team):
    alice, bob = team
    alice.fleets.put(fleet())

    def slow(record):
        bob.fleets.put(fleet(problem="bob's"))
        return record.but(problem="alice's")

    with pytest.raises(Conflict):
        alice.fleets.change("pool", slow)
    assert alice.fleets.get("pool").problem == "bob's"


def test_a_killed_holders_lock_is_free_at_once_on_its_own_machine_only(team):
    alice, bob = team
    script = f"""
import os
from gpufleet.store.project import Home
with Home({str(alice.home.path)!r}).open("lab").locks.hold("stack a"):
    os._exit(7)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 7

    assert bob.locks.held("stack a")
    with alice.locks.hold("stack a", wait_seconds=0):
        pass
    assert not bob.locks.held("stack a")


def test_a_renewal_whose_answer_was_lost_does_not_pass_for_a_later_one(team, monkeypatch):
    alice, client = team[0], team[0].bucket.client
    put = client.put

    def unanswered(*arguments):
        put(*arguments)
        raise BucketError("timed out")

    with alice.locks.hold("stack a"):
        (lease,) = alice.bucket.leases.held
        monkeypatch.setattr(client, "put", unanswered)
        with pytest.raises(BucketError):
            lease._renew()
        monkeypatch.setattr(client, "put", put)
        old = client.read(leases._key("stack a"))
        lease._renew()
        assert client.read(leases._key("stack a")) != old, "teammates count from the last write"
        alice.locks.check()
    assert not team[1].locks.held("stack a")


@pytest.mark.extended
def test_an_update_whose_lock_is_taken_over_is_killed_and_the_next_one_recovers(pulumi, team, monkeypatch):
    alice, bob = team
    monkeypatch.setattr(leases, "LEASE_SECONDS", 8.0)

    def export(word):
        import pulumi

        pulumi.export("by", word)

    def overtaken():
        wake = freeze(alice)
        with bob.locks.hold("stack a"):
            wake()
            eventually(lambda: not any(lock.live for lock in bob.checkpoints.engine_locks("a")))
        export("alice")

    with pytest.raises(LockLost), hold_stack(Context(alice), "a") as stack:
        stack.up(overtaken)
    assert bob.checkpoints.read("a").stack_outputs == {}

    with hold_stack(Context(bob), "a") as stack:
        stack.up(lambda: export("bob"))
    assert (alice.checkpoints.read("a").stack_outputs, alice.checkpoints.engine_locks()) == (
        {"by": "bob"},
        [],
    )
