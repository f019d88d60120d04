"""The background watcher. How soon it deletes is measured in benchmarks/, not here."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpufleet.hosts.client import Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet.store.watcher import WATCHER_LOCK, ensure_watcher, trouble_file, watcher_running
from gpufleet_control.watcher.loop import Watcher
from gpufleet_providers.steps.machines.renting import NotRented
from tests.fakes.hotaisle import Late
from tests.faults.bench import CREATE, DELETE, HOUR
from tests.installation import Installation
from tests.user import eventually

pytestmark = pytest.mark.slow

GPU = {"gpu": "MI300X:1"}


class Clock:
    """A wall clock that stands still until it is set, and so lets no deadline pass by itself."""

    def __init__(self):
        self.now, self._reads = time.time(), 0

    def __call__(self):
        self._reads += 1
        return self.now

    def let_it_tick(self):
        enough = self._reads + 15
        eventually(lambda: self._reads > enough)


@pytest.fixture
def watch(bench):
    """Start a watcher on a thread. It ends with the project's folder."""
    threads = []

    def start(clock=time.time):
        threads.append(threading.Thread(target=Watcher(bench.context, clock).run, daemon=True))
        threads[-1].start()
        return threads[-1]

    yield start
    bench.store.folder.rename(bench.store.folder.with_name("removed"))
    for thread in threads:
        thread.join(5)


def test_it_polls_neither_cloud_nor_host_and_wakes_at_once_when_the_work_ends(bench, watch):
    instance, clock = bench.ready(idle_seconds=0), Clock()
    job, host = bench.work(instance), bench.host(instance)
    eventually(lambda: host.job(job).started_at)
    host.calls.clear()
    requests = len(bench.cloud.requests)
    watcher = watch(clock)
    eventually(lambda: "wait" in host.calls)

    clock.let_it_tick()
    assert host.calls == ["status", "wait"]
    assert len(bench.cloud.requests) - requests <= 4  # One sweep for strays.

    host.stop(job, abort=True)
    eventually(lambda: not watcher.is_alive())
    assert bench.cloud.machines == []


def test_after_the_laptops_sleep_it_goes_by_the_wall_clock(bench, watch):
    instance, clock = bench.ready(idle_seconds=0), Clock()
    bench.host(instance).failure = Unreachable("The network is down.")
    watch(clock)
    eventually(trouble_file(bench.store).exists)
    bench.host(instance).failure = None
    clock.let_it_tick()
    assert bench.cloud.requests_to(*DELETE) == []

    clock.now += 8 * HOUR

    eventually(lambda: not bench.cloud.machines)


def test_a_broken_stack_does_not_keep_a_machine_billing(bench, watch):
    bench.ready(idle_seconds=0)
    bench.store.fleets.put(FleetRecord(id="pool", sealed_spec="", created_at=utc_now()))
    stacks = bench.store.checkpoints.folder / ".pulumi/stacks/gpufleet-cli"
    stacks.mkdir(parents=True)
    (stacks / "fleet.pool.json").write_text("{")

    watch()

    eventually(lambda: not bench.cloud.machines)


def test_it_stays_to_look_out_for_the_machine_of_an_order_that_was_given_up(bench, watch):
    bench.configure(exclusive=True)
    late, clock = bench.cloud.fail_next(*CREATE, Late()), Clock()
    with pytest.raises(NotRented):
        bench.rent()
    bench.configure(exclusive=True, settling_time=HOUR)
    watcher = watch(clock)
    clock.let_it_tick()

    late.land()

    def has_left():
        clock.now += 10  # Again and again, as its first sweep may still be under way.
        return not watcher.is_alive()

    eventually(has_left)
    assert [machine.deleted_by for machine in bench.cloud.history] == ["api"]


def alive(watchers):
    return [
        watcher for watcher in watchers if watcher.is_running() and watcher.status() != psutil.STATUS_ZOMBIE
    ]


@pytest.mark.extended
def test_there_is_one_and_it_is_replaced_only_by_one_with_credentials(user, cloud):
    user.configure({**cloud.backend, "creds": {"type": "api_key", "api_key": "${KEY}"}})
    with_key, without = {"GPUFLEET_WATCH": "1", "KEY": cloud.api_key}, {"GPUFLEET_WATCH": "1"}
    user.apply(user.fleet(nodes=1, resources=GPU), env={"KEY": cloud.api_key})
    assert user.watchers() == []

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: user.run("ps", env=without), range(2)))
    eventually(lambda: trouble_file(user.store).exists() and len(user.watchers()) == 1)
    first = user.watchers()
    user.run("ps", env=without)
    eventually(lambda: len(user.watchers()) == 1)
    assert user.watchers() == first

    user.run("ps", env=with_key)
    eventually(lambda: not alive(first))
    (second,) = user.watchers()
    eventually(lambda: watcher_running(user.store) and not trouble_file(user.store).exists())

    second.suspend()
    user.apply(user.fleet(nodes="0..1", idle_duration=HOUR, resources=GPU), env=with_key)
    (instance,) = user.store.instances.live.all()
    user.store.instances.change(instance, lambda i: i.but(policy=i.policy.but(idle_seconds=0)))
    assert len(cloud.machines) == 1
    second.resume()

    eventually(lambda: not cloud.machines)
    eventually(lambda: not user.watchers())
    assert user.store.checkpoints.read("fleet.pool").instances() == []


def test_it_starts_after_a_plain_pulumi_up_and_serves_that_stack_without_running_pulumi(user, cloud, lab):
    user.env["GPUFLEET_WATCH"] = "1"
    user.program(f"""
        pool = Fleet("pool", nodes="0..1", idle_duration=0, resources={GPU})
        Task("train", fleet=pool, image="{lab.IMAGE}", commands=["echo trained"], resources={GPU})
    """)
    user.up()
    state = user.store.checkpoints.folder / ".pulumi/stacks/research/dev.json"
    before = state.read_bytes()

    eventually(lambda: not cloud.machines)
    eventually(lambda: not user.watchers())

    assert state.read_bytes() == before
    assert user.run("logs", "train").stdout == "trained\n"
    user.up()
    assert b"gpufleet:Machine" not in state.read_bytes()
    assert len(cloud.history) == 1


def test_after_an_upgrade_it_stays_until_new_code_has_started_and_is_waiting(bench, tmp_path, monkeypatch):
    installation, store, user = Installation(tmp_path / "code", monkeypatch), bench.store, bench.user
    bench.lease()
    monkeypatch.setenv("GPUFLEET_WATCH", "1")
    try:
        ensure_watcher(store)
        eventually(lambda: watcher_running(store))
        (old,) = user.watchers()

        installation.upgrade("raise ImportError('half installed')")
        eventually(lambda: "half installed" in (store.folder / "watcher.log").read_text(), 20)
        assert "has not taken over" in trouble_file(store).read_text()
        assert store.own_locks.holder(WATCHER_LOCK).startswith(f"process {old.pid} ")

        installation.upgrade()
        eventually(lambda: not alive([old]))
        eventually(lambda: watcher_running(store) and not trouble_file(store).exists())
        assert installation.is_new(psutil.Process(int(store.own_locks.holder(WATCHER_LOCK).split()[1])))
    finally:
        user.log_off()


WATCH_WHILE_UNINSTALLED = """
import os, sys
from gpufleet.store.project import Home
from gpufleet_control.watcher.loop import watch
from gpufleet_providers.clouds.registry import open_backend
from gpufleet_providers.steps.context import Context

def say(text):
    print(text, flush=True)
    if "Traceback" in text:
        os._exit(1)
    for name, module in list(sys.modules.items()):
        if name.startswith("gpufleet") and hasattr(module, "__path__"):
            module.__path__ = []

store = Home().open("main")
open_backend(store, "hotaisle").cloud.machines()
watch(Context(store, say))
"""


def test_it_gives_a_machine_back_although_its_own_files_have_gone(bench):
    bench.edit(bench.rent(), phase="terminating")

    command = [sys.executable, "-c", WATCH_WHILE_UNINSTALLED]
    watcher = subprocess.run(command, env=bench.user.env, capture_output=True, text=True, timeout=60)

    assert watcher.returncode == 0, watcher.stdout + watcher.stderr
    assert (bench.cloud.machines, bench.store.instances.live.all()) == ([], [])


def test_settings_that_keep_it_from_deleting_are_told_with_a_listing(bench):
    bench.rent()
    assert "billing" not in bench.user.run("ps").stderr

    bench.store.home.config_file.write_text("projects: [")

    told = " ".join(bench.user.run("ps").stderr.split())
    assert "go on billing" in told
    assert "config.yml" in told.replace(" ", "")
