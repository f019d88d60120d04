"""The doctor: what it finds, what it repairs unasked, and what it leaves to a person."""

import json
import os
import pty
import subprocess

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet_control.doctor import attempt, examine
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.claiming import adopt, disown
from gpufleet_providers.steps.machines.renting import rent
from gpufleet_providers.steps.machines.returning import condemn
from gpufleet_providers.steps.machines.settling import InDoubt
from tests.fakes.hotaisle import Drop
from tests.journeys.guarded import booted, lease, rented, run_job, use_variable_for_key


@pytest.fixture(autouse=True)
def _no_watcher(monkeypatch):
    monkeypatch.setenv("GPUFLEET_WATCH", "0")


@pytest.fixture
def context(user, hotaisle):
    user.configure({**hotaisle.backend, "settling_time": 0})
    return Context(user.store)


@pytest.fixture
def doubted(context, hotaisle):
    """An order whose answer was lost, after which a teammate rented the same shape."""
    hotaisle.set_stock(None, 9)
    hotaisle.add_foreign_vm()
    hotaisle.fail_next("POST", "virtual_machines", Drop())
    instance = lease(context.store)
    with pytest.raises(InDoubt):
        rent(context, instance, None)
    hotaisle.add_foreign_vm()
    return instance


def troubles(context, topic):
    return " ".join(finding.text for finding in examine(context).topics[topic] if finding.level != "ok")


def fix(context):
    assert not any(map(attempt, examine(context).safe_repairs))


def contents(home):
    return {
        path: path.read_bytes() for path in home.rglob("*") if path.is_file() and "locks" not in path.parts
    }


def test_a_new_home_is_healthy_and_stays_unmade(user):
    assert "Billing now: nothing" in user.run("doctor").stdout
    assert not user.home.exists()


def test_it_lists_what_is_billing_and_changes_nothing(user, context, hotaisle):
    hotaisle.set_stock(None, 9)
    instance, forgotten = rented(context.store), rented(context.store)
    context.store.instances.live.remove(forgotten.id)
    theirs = hotaisle.add_foreign_vm()
    before = contents(user.home)

    report = json.loads(user.run("doctor", "--json", code=1).stdout)

    bill = report["billing"]
    assert [(charge["instance"], charge["price"]) for charge in bill["ours"]] == [
        ("pool-0", 2.99),
        (None, 2.99),
    ]
    assert (bill["total"], [charge["machine"] for charge in bill["not_ours"]]) == (5.98, [theirs.name])
    problems = {finding["check"]: finding for finding in report["findings"] if finding["level"] == "problem"}
    assert f"Nothing will delete {instance.name}" in problems["guards"]["text"]
    assert (
        problems["strays"]["repairs"][0]["command"]
        == f"gpufleet doctor --adopt {forgotten.rental.machine_name}"
    )
    assert contents(user.home) == before
    assert len(hotaisle.machines) == 3


def test_credentials_that_are_missing_wrong_or_for_another_account(user, context, hotaisle, monkeypatch):
    rented(context.store)
    use_variable_for_key(user, hotaisle)
    assert "CLOUD_KEY is not set" in troubles(context, "credentials")
    monkeypatch.setenv("CLOUD_KEY", "wrong")
    assert "rejected the API key" in troubles(context, "credentials")

    other = hotaisle.add_team()
    creds = {"type": "api_key", "api_key": other.api_key}
    user.configure({**hotaisle.backend, "team_handle": other.handle, "creds": creds})
    assert f"rented under the account {hotaisle.team}" in troubles(context, "credentials")
    fix(context)
    assert [(charge.price, charge.confirmed) for charge in examine(context).bill.ours] == [(2.99, False)]


def test_a_damaged_record_or_config_hides_nothing_else(user, context):
    instance = rented(context.store)
    (context.store.instances.live.folder / f"{instance.id}.json").write_text("{")

    diagnosis = examine(context)
    (damage,) = diagnosis.topics["drift"]
    assert (diagnosis.bill.total, diagnosis.safe_repairs) == (2.99, [])
    assert attempt(damage.repairs[0]) is None
    assert "no record" in troubles(context, "strays")

    context.store.home.config_file.write_text("projects: 3")
    report = user.run("doctor", code=1).stdout
    assert all(word in report for word in ("config.yml", "Pulumi", "as far as is known"))


def test_fix_closes_what_is_gone_and_deletes_only_what_is_provably_ours(user, context, hotaisle):
    hotaisle.set_stock(None, 9)
    store = context.store
    vanished, leaving, given_up, forgotten = (rented(store) for _ in range(4))
    hotaisle.delete_by_hand(vanished.rental.machine_id)
    condemn(context, leaving, "terminated_by_user")
    store.instances.change(given_up, lambda i: i.with_rental(order=None, machine_id=None))
    store.instances.end(given_up, "error", utc_now())
    store.instances.live.remove(forgotten.id)
    theirs = hotaisle.add_foreign_vm()

    user.run("doctor", "--fix", code=1)

    assert [machine.name for machine in hotaisle.machines] == [forgotten.rental.machine_name, theirs.name]
    assert store.instances.live.all() == []


def test_an_order_in_doubt_is_answered_only_by_the_user(user, context, hotaisle, doubted):
    earlier, ours, later = hotaisle.machines
    bill = examine(context).bill
    assert [charge.machine for charge in bill.ours] == [f"{ours.name} or {later.name}"]
    assert [charge.machine for charge in bill.not_ours] == [earlier.name]
    fix(context)
    assert context.store.instances.get(doubted.id).rental.in_doubt
    for answer in (adopt, disown):
        with pytest.raises(GpufleetError, match="possible answer"):
            answer(context, earlier.name)

    shown = user.run("doctor", "--disown", later.name, code=1).stdout
    assert f"gpufleet doctor --adopt {ours.name}" in shown
    assert f"--adopt {later.name}" not in shown
    user.run("doctor", "--adopt", ours.name, code=None)

    assert context.store.instances.get(doubted.id).rental.machine_name == ours.name
    assert [machine.description for machine in hotaisle.machines] == ["", doubted.rental.mark, ""]


def test_disowning_every_suspect_closes_the_order(context, hotaisle, doubted):
    for machine in hotaisle.machines[1:]:
        disown(context, machine.name)
    assert (context.store.instances.live.all(), len(hotaisle.machines)) == ([], 3)


def test_an_offered_adoption_misses_a_newcomer_with_the_same_name(context, hotaisle, doubted):
    offered = examine(context).topics["drift"][0].repairs[0]
    hotaisle.delete_by_hand(hotaisle.machines[1].id)
    assert hotaisle.add_foreign_vm().name in offered.command
    assert "not adopted" in attempt(offered)


def test_on_a_terminal_it_asks(user, context, hotaisle):
    hotaisle.delete_by_hand(rented(context.store).rental.machine_id)
    keyboard, terminal = pty.openpty()
    process = user.spawn("doctor", stdin=terminal, stdout=terminal)
    os.close(terminal)
    os.write(keyboard, b"y\n")
    subprocess.run(["cat"], stdin=keyboard, capture_output=True)
    os.close(keyboard)

    assert "Close the record of pool-0? [y/N]" in process.communicate()[1]
    assert (process.returncode, context.store.instances.live.all()) == (0, [])


def test_what_a_dead_update_left_in_a_stack_is_cleared(user, context):
    user.apply(user.fleet(nodes="0..1"))
    root = context.store.checkpoints.folder / ".pulumi"
    lock = root / "locks/organization/gpufleet-cli/fleet.pool/dead.json"
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.write_text(json.dumps({"pid": os.getpid(), "hostname": "here", "username": "me"}))
    path = root / "stacks/gpufleet-cli/fleet.pool.json"
    state = json.loads(path.read_text())
    half_made = {"urn": "urn:pulumi:fleet.pool::gpufleet-cli::a:b:C::d", "custom": True, "type": "a:b:C"}
    state["checkpoint"]["latest"]["pending_operations"] = [{"resource": half_made, "type": "creating"}]
    path.write_text(json.dumps(state))

    assert "a stale lock and pending operations" in troubles(context, "drift")
    user.run("doctor", "--fix")

    store = context.store
    spec = store.keys.unseal(store.fleets.get("pool").sealed_spec)
    store.fleets.change(
        "pool", lambda f: f.but(sealed_spec=store.keys.seal({**spec, "nodes": 2}), outline=None)
    )
    assert "has 0 of its 2 instances" in troubles(context, "drift")
    assert examine(context).safe_repairs == []
    store.fleets.remove("pool")
    assert "has no fleet on record" in troubles(context, "drift")


def test_a_real_host_is_checked_taken_back_and_spared_while_busy(user, cloud):
    context, store = Context(user.store), user.store
    instance = booted(store, idle_seconds=0)
    job, (machine,) = run_job(store, instance, "train", "sleep 600", wait=False), cloud.machines
    assert [troubles(context, topic) for topic in ("hosts", "drivers", "drift", "strays")] == [""] * 4

    store.instances.live.remove(instance.id)
    assert adopt(context, machine.name).name == instance.name
    fix(context)
    assert cloud.machines == [machine]

    machine.host.run("mount -t tmpfs none /sys/class/kfd; rm /dev/kfd")
    assert instance.name in troubles(context, "drivers")

    context.agent(instance).stop(job, abort=True)
    assert "past its idle time" in troubles(context, "drift")
    fix(context)
    assert cloud.machines == []


def test_a_host_with_another_key_is_reported_and_left_alone(user, cloud):
    context = Context(user.store)
    booted(user.store, idle_seconds=0)
    host = cloud.machines[0].host
    host.power_off()
    (host.folder / "host_key").unlink()
    host.start()

    assert "host key" in troubles(context, "hosts")
    fix(context)
    assert len(cloud.machines) == 1
