"""What a person waits for at the prompt: starting up, one apply, and a folder of runs."""

import statistics
import sys
import time
from functools import partial
from uuid import uuid4

from benchmarks.speed.measuring import Figure, alternating, quietly, seconds
from benchmarks.speed.site import Site, add_history
from gpufleet.tools import find_pulumi
from tests.lab.lab import Lab
from tests.user import User

QUEUED = 100
PEERS = ("dstack/bin/dstack", "skypilot/bin/sky")


def startup(site: Site):
    user = site.user()
    user.apply(user.task("seed", "true"))
    add_history(user, "seed", 9)
    assert len(user.runs()) == 10
    # Nothing is rented from it, but few users have no settings.
    user.configure(
        {"type": "hotaisle", "team_handle": "team", "creds": {"type": "api_key", "api_key": "key"}}
    )
    # The peers call home by default. Here they have a lab's network, which leads nowhere, and an empty HOME.
    env = {"HOME": str(site.folder), "PATH": "/usr/bin"}
    peers = [partial(seconds, quietly, site.peers / each, "--help", env=env) for each in PEERS]
    ours = [partial(seconds, user.run, *arguments) for arguments in (["--help"], ["ps", "-a"])]
    alternating(1, *peers)
    dstack, sky, helping, listing = alternating(3 * site.rounds, *peers, *ours)
    for measure, took, times in (("`--help`", helping, 6), ("`ps` with 10 runs", listing, 4)):
        figure = f"{dstack / took:.1f} times: {took:.2f} s against {dstack:.2f} s (SkyPilot's: {sky:.2f} s)"
        yield Figure(measure, f"{times} times faster than dstack's `--help`", figure, dstack / took >= times)


def apply_once(user: User) -> tuple[float, float]:
    """Return the seconds to the job's first instruction, and to the CLI's exit. Hosts share our clock."""
    task = user.task("hi", "echo $EPOCHREALTIME", image=Lab.IMAGE, fleets=["pool"])
    began = time.time()
    printed = user.apply(task, "--force").stdout
    return float(printed) - began, time.time() - began


def apply(site: Site):
    host, pulumi = site.lab.start_host(gpus=0), find_pulumi()
    user, exits = site.user(host), []

    def floor() -> float:
        update = ["-m", "benchmarks.speed.floor", pulumi.path, pulumi.version, site.folder, uuid4().hex]
        container = f"docker run {Lab.IMAGE} true"
        return seconds(quietly, sys.executable, *update, env=user.env) + seconds(
            quietly, *host.ssh_command, container
        )

    def ours() -> float:
        first, last = apply_once(user)
        exits.append(last - first)
        return first

    least, first = alternating(3 * site.rounds, floor, ours)
    more = statistics.median(exits)
    yield Figure(
        "`apply` to the job's first instruction, on an idle SSH host",
        "at most 1.4 times the floor",
        f"{first / least:.2f} times: {first:.1f} s against {least:.1f} s",
        first <= 1.4 * least,
    )
    yield Figure("From there to the CLI's exit", "at most 1 s", f"{more:.2f} s", more <= 1)


def queue(site: Site):
    user = site.user(site.lab.start_host(gpus=1, docker=False))
    wants = {"resources": {"gpu": 1}, "retry": {"on_events": ["no-capacity"], "duration": "1h"}}
    one = seconds(user.apply, user.task("holder", "sleep 3600", **wants), "-d")
    for number in range(QUEUED):
        user.write(
            f"sweep/{number}.dstack.yml",
            {"type": "task", "name": f"t{number}", "commands": ["true"], **wants},
        )
    many = seconds(user.apply, user.folder / "sweep", "-d", timeout=600)
    assert sum(bool(run.waiting) for run in user.store.runs.live.all()) == QUEUED
    yield Figure(
        f"{QUEUED} runs queued from one folder with `-d`",
        "under 3 times one run's apply",
        f"{many / one:.1f} times: {many:.1f} s against {one:.1f} s",
        many < 3 * one,
    )
