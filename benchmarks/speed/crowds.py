"""Many runs, and many machines."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speed.applying import apply_once
from benchmarks.speed.measuring import Figure, alternating, seconds
from benchmarks.speed.site import Site, add_fleet, add_history, copy_of
from gpufleet.agent.protocol import Claim, Launch
from gpufleet.hosts.transports import control_path
from gpufleet_providers.steps.context import Context
from tests.fakes.hotaisle import FakeHotAisle
from tests.user import User

HOSTS, LIVE, FINISHED = 20, 200, 1000
MACHINES, BOOT_SECONDS = 50, 10


def crowd(site: Site):
    idle = site.lab.start_host(gpus=0)
    hosts = [site.lab.start_host(gpus=0, docker=False) for _ in range(HOSTS)]
    empty, busy = site.user(idle), site.user(idle)
    apply_once(busy)
    add_history(busy, "hi", FINISHED)
    add_fleet(busy, "many", hosts)
    _add_live_runs(busy)
    alone, crowded = alternating(site.rounds, lambda: apply_once(empty)[1], lambda: apply_once(busy)[1])
    yield Figure(
        f"That apply, with {FINISHED:,} finished and {LIVE} live runs",
        "at most 1.2 times an empty project's",
        f"{crowded / alone:.2f} times: {crowded:.1f} s against {alone:.1f} s",
        crowded <= 1.2 * alone,
    )

    assert [run["status"] for run in busy.json("ps")["runs"]].count("running") == LIVE
    ps = partial(seconds, busy.run, "ps")
    cold, warm = alternating(site.rounds, lambda: _disconnect(busy) or ps(), ps)
    yield Figure(f"`ps` with those runs on {HOSTS} hosts", "under 2 s", f"{warm:.1f} s", warm < 2)
    yield Figure("The same, logging in to each host anew", "under 2 s", f"{cold:.1f} s", cold < 2)
    hosts[0].cut()
    more = alternating(site.rounds, ps)[0] - warm
    assert sum(run["unreachable"] for run in busy.json("ps")["runs"]) == LIVE // HOSTS
    yield Figure("With one host unreachable", "at most 2 s more", f"{more:.1f} s more", more <= 2)


def _add_live_runs(user: User) -> None:
    """One run is applied. The others are copies of its record, each with a real job that its agent is given."""
    user.apply(user.task("live", "sleep 3600", fleets=["many"]), "-d")
    store = user.store
    seed, instances = store.runs.named("live"), store.instances.of_fleet("many")

    def start(number: int) -> None:
        run, instance = copy_of(seed, f"live-{number}"), instances[number % HOSTS]
        Context(store).agent(instance).submit(Launch(run.job.id, run.job.name, Claim(), script="sleep 3600"))
        store.runs.live.put(run.but(jobs=[run.job.placed_on(instance, Claim())]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start, range(1, LIVE)))


def _disconnect(user: User) -> None:
    store = user.store
    for instance in store.instances.live.all():
        control_path(instance.target, store.known_hosts_file(instance.id)).unlink(missing_ok=True)


def fleet(site: Site):
    one, many = (_rent(site, machines) for machines in (1, MACHINES))
    yield Figure(
        f"A fleet of {MACHINES} machines that take {BOOT_SECONDS} s each to boot",
        "at most 2 times a fleet of one",
        f"{many / one:.1f} times: {many:.0f} s against {one:.0f} s",
        many <= 2 * one,
    )


def _rent(site: Site, machines: int) -> float:
    user, here = site.user(), Path(__file__).parent
    user.env["PYTHONPATH"] = os.pathsep.join([str(here / "fake_hosts"), str(here.parent.parent)])
    user.env["BOOT_SECONDS"] = str(BOOT_SECONDS)
    with FakeHotAisle() as cloud:
        cloud.set_minimum_minutes(None, 0)
        cloud.set_stock(1, machines)
        cloud.account.maximum_vms, cloud.account.balance_cents = machines, 10**8
        user.configure(cloud.backend)
        took = seconds(user.apply, user.fleet(nodes=machines, resources={"gpu": "MI300X:1"}), timeout=600)
    assert [instance.phase for instance in user.store.instances.live.all()] == ["ready"] * machines
    return took
