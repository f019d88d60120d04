"""Runs that wait, are retried, or start on a schedule."""

from datetime import timedelta

import pytest

from gpufleet.records.base import utc_now
from tests.user import eventually

PATIENT = {"on_events": ["no-capacity"], "duration": "1h"}


def make_due(user, name):
    """Move a waiting run's start to now, in place of waiting for it."""
    run = eventually(lambda: (run := user.store.runs.named(name)).wait and run)
    now = utc_now() - timedelta(seconds=1)
    user.store.runs.change(run, lambda r: r.but(wait=r.wait.but(not_before=now, try_at=now)))


@pytest.mark.extended
def test_a_freed_host_takes_the_next_run_by_priority(user, lab, gpu_task):
    host = lab.start_host(gpus=1)
    ssh = {"user": "root", "identity_file": str(host.identity_file), "hosts": [host.address]}
    user.apply(user.fleet(ssh_config=ssh))
    user.apply(
        gpu_task("first", "until [ -e /gate/open ]; do sleep 0.2; done", volumes=["/srv/gate:/gate"]), "-d"
    )
    assert "pool-0 is busy" in user.apply(gpu_task("impatient", "true"), code=1).stderr

    low, high = gpu_task("low", "true", retry=PATIENT), gpu_task("high", "true", retry=PATIENT, priority=50)
    user.apply(low, "-d")
    user.apply(high, "-d", env={"GPUFLEET_WATCH": "1"})

    runs = user.runs()
    assert [(runs[name]["status"], runs[name]["position"]) for name in ("high", "low")] == [
        ("pending", 1),
        ("pending", 2),
    ]
    assert "high: No capacity: pool-0 is busy" in user.run("ps").stdout
    # With every timed try put off, only the news of a freed host can start them.
    later = utc_now() + timedelta(minutes=30)
    for run in user.store.runs.live.all():
        user.store.runs.change(run, lambda r: r.but(wait=r.wait and r.wait.but(try_at=later)))
    host.run("touch /srv/gate/open")

    last = user.wait_for_status("low", "done")
    assert user.runs()["high"]["jobs"][0]["finished_at"] <= last["jobs"][0]["started_at"]
    eventually(lambda: not user.watchers())


@pytest.mark.extended
def test_a_run_waits_for_stock_and_is_retried_when_its_machine_vanishes(user, cloud, gpu_task):
    cloud.set_stock(None, 0, listed=True)
    user.apply(user.fleet(nodes="0..1"))
    task = gpu_task("train", "sleep 600", retry={"on_events": ["no-capacity", "interruption"]})

    assert "$2.99/h" in user.apply(task, "-d").stderr
    assert "sold out" in user.runs()["train"]["reason"]

    cloud.set_stock(1, 5)
    user.run("reconcile")
    user.wait_for_status("train", "running")
    cloud.delete_by_hand(cloud.machines[0].id)
    assert user.wait_for_status("train", "pending")["retries"] == 1

    make_due(user, "train")
    user.run("reconcile")
    assert user.wait_for_status("train", "running")["jobs"][0]["instance"] == "pool-1"
    assert (len(cloud.history), len(cloud.machines)) == (2, 1)


@pytest.mark.extended
def test_an_attached_run_is_followed_through_its_retry(user, tmp_path):
    marker = tmp_path / "tried"
    task = user.task(
        "flaky", f"[ -e {marker} ] || {{ touch {marker}; echo first; exit 3; }}", "echo second", retry=True
    )
    apply = user.spawn("apply", "-y", "-f", task)

    assert apply.stdout.readline() == "first\n"
    make_due(user, "flaky")

    assert (apply.stdout.read(), apply.wait()) == ("second\n", 0)
    assert "Retry 1" in apply.stderr.read()


def test_a_scheduled_run_starts_when_due_and_then_waits_for_its_next_time(user, tmp_path):
    ticks = tmp_path / "ticks"
    user.apply(user.task("nightly", f"echo tick | tee -a {ticks}", schedule={"cron": "0 3 29 feb *"}))
    user.run("reconcile")
    assert not ticks.exists()

    make_due(user, "nightly")
    eventually(lambda: user.run("reconcile") and user.store.runs.named("nightly").earlier_jobs)

    run = user.runs()["nightly"]
    assert (run["status"], ticks.read_text()) == ("pending", "tick\n")
    assert "-02-29 03:00:00 UTC" in run["reason"]
    assert user.run("logs", "nightly").stdout == "tick\n"
    user.run("stop", "-y", "nightly")
    assert user.runs()["nightly"]["status"] == "terminated"


def test_a_refused_rental_is_not_repeated_before_its_pause_is_over(user, hotaisle):
    hotaisle.account.balance_cents = 0
    user.configure(hotaisle.backend)
    task = user.task("train", "true", image="rocm/pytorch", resources={"gpu": 1}, retry=PATIENT)
    user.run("apply", "-y", "-d", "-f", user.fleet(nodes="0..1"), "-f", task)
    run = user.store.runs.named("train")
    user.store.runs.change(run, lambda r: r.but(wait=r.wait.but(try_at=utc_now() + timedelta(hours=1))))

    user.run("reconcile")

    assert len(hotaisle.requests_to("POST", "virtual_machines/$")) == 1
    assert user.runs()["train"]["reason"] == run.wait.reason


@pytest.mark.extended
def test_a_replaced_run_keeps_its_place_from_the_queue(user, lab, gpu_task):
    host = lab.start_host(gpus=1)
    ssh = {"user": "root", "identity_file": str(host.identity_file), "hosts": [host.address]}
    user.env["GPUFLEET_WATCH"] = "1"
    user.run("apply", "-y", "-d", "-f", user.fleet(ssh_config=ssh), "-f", gpu_task("main", "sleep 600"))
    user.apply(gpu_task("eager", "sleep 600", retry=PATIENT), "-d")

    user.apply(gpu_task("main", "sleep 601"), "-d")

    user.wait_for_status("main", "running")
    assert user.runs()["eager"]["status"] == "pending"


@pytest.mark.extended
def test_a_sweep_waits_in_order_and_holds_up_no_run_that_asks_for_less(user, lab):
    host = lab.start_host(gpus=1, docker=False)
    ssh = {"user": "root", "identity_file": str(host.identity_file), "hosts": [host.address]}
    user.apply(user.fleet(ssh_config=ssh))
    sweep = [user.task(f"try-{n}", f"sleep 60{n}", resources={"gpu": 1}, retry=PATIENT) for n in range(4)]
    files = [*sweep, user.task("chore", "sleep 600", retry=PATIENT)]

    user.run("apply", "-y", "-d", *(f"--file={file}" for file in files))

    runs = user.runs()
    assert [runs[file.stem]["position"] for file in files] == [None, 1, 2, 3, None]
    assert "pool-0 is busy" in runs["try-3"]["reason"]
    assert user.store.runs.named("try-0").sent
    assert user.store.runs.named("chore").sent
