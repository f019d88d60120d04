"""What runs, and how large it is, when there is nothing to do."""

import time

import psutil

from benchmarks.speed.measuring import MB, Figure, peaks_mb
from benchmarks.speed.site import Site, add_fleet, agent_peaks_mb
from tests.fakes.hotaisle import FakeHotAisle
from tests.lab.lab import Lab
from tests.user import User, eventually

SETTLING_SECONDS = 5
GPU = {"gpu": "MI300X:1"}


def reconcile(site: Site):
    user = site.user(site.lab.start_host(gpus=0, docker=False))
    user.apply(user.task("done", "true"))
    assert _starts_pulumi(user), "the first pass removes a stack, and so shows that Pulumi would be noticed"
    started = _starts_pulumi(user)
    figure = "starts Pulumi" if started else "starts none"
    yield Figure("A reconcile with nothing to do", "starts no Pulumi process", figure, not started)


def _starts_pulumi(user: User) -> bool:
    with peaks_mb(lambda: psutil.Process().children(recursive=True)) as seen:
        user.run("reconcile")
    return "pulumi" in seen


def memory(site: Site):
    with FakeHotAisle(site.lab) as cloud:
        cloud.set_minimum_minutes(None, 0)
        user = site.user()
        user.configure(cloud.backend)
        user.apply(user.fleet(nodes="0..1", idle_duration=1, resources=GPU))
        user.env["GPUFLEET_WATCH"] = "1"
        user.apply(user.task("rest", "sleep 3600", image=Lab.IMAGE, resources=GPU), "-d")
        user.wait_for_status("rest", "running")
        time.sleep(SETTLING_SECONDS)
        watcher = max(process.memory_info().rss for process in eventually(user.watchers)) / MB
        agent = max(agent_peaks_mb(cloud.machines[0].host))
        yield Figure(
            "The watcher's memory, with a rented machine", "under 60 MB", f"{watcher:.0f} MB", watcher < 60
        )
        yield Figure("The agent's largest process there", "under 25 MB", f"{agent:.0f} MB", agent < 25)
        user.run("stop", "-y", "--abort", "rest")
        eventually(lambda: not (cloud.machines or user.watchers()))

    host = site.lab.start_host(gpus=0)
    add_fleet(user, "own", [host])
    user.apply(user.task("done", "true", image=Lab.IMAGE, fleets=["own"]))
    time.sleep(SETTLING_SECONDS)
    # A shared SSH connection closes by itself after 30 s.
    left = len([p for p in user.processes() if p.name() != "ssh"]) + len(agent_peaks_mb(host))
    yield Figure("Processes with nothing rented or queued", "none", str(left or "none"), not left)
