"""The faults of a chaos run. Each is counted only once it has struck."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from random import Random

import psutil

from tests.fakes.faults import Drop, Hang, Late, Status
from tests.lab.scripts import LabError

KILLS = (
    "SIGKILL of the command",
    "SIGKILL of the engine",
    "SIGKILL of the group",
    "SIGKILL of all",
    "Ctrl-C",
)
# More than the client's attempts at one call, so that its caller sees the failure.
_BURST = 5
_PROXY_PARTS = {"the proxy": "gpufleet_providers.proxy", "Caddy": "run", "a tunnel": "-N"}
"""A word in the arguments of each."""


class Deck:
    """Draws each choice once before any comes again, so that a short run meets them all."""

    def __init__(self, *choices):
        self._choices, self._left, self._drawing = choices, [], threading.Lock()

    def draw(self, random: Random):
        with self._drawing:
            self._left = self._left or random.sample(self._choices, len(self._choices))
            return self._left.pop()


class Mischief:
    def __init__(self, accounts, user, witness):
        self._accounts, self._user, self._witness = accounts, user, witness
        self._planted, self._late = [], []
        self._kills = Deck(*KILLS)
        self.struck: Counter = Counter()

    def plant(self, random: Random, *, orders: bool = True) -> None:
        """Break one of a cloud's next calls, unless a fault is waiting for that call already."""
        account = random.choice(self._accounts)
        call = random.choice([*account.calls, "delete", "list", "list"])
        self.tally()
        if (call == "create" and not orders) or any(at == (account, call) for at, _, _ in self._planted):
            return
        if call == "create" and account.name != "hotaisle" and random.random() < 0.3:
            self._planted.append(((account, call), "sold out", account.sell_out_once()))
            return
        after = random.random() < 0.5
        kind, fault = random.choice(
            [
                ("5xx", Status(random.choice([500, 502, 503]), after=after)),
                ("dropped reply", Drop(after=after)),
                # Some land within the settling time, and some after it.
                ("timeout, carried out late", Late(random.choice([1, 8]))),
            ]
        )
        times = 1 if call == "create" else random.choice([1, 1, 1, _BURST])
        account.fake.fail_next(*account.calls[call], fault, times)
        self._planted.append(((account, call), kind, fault.arrived))
        if isinstance(fault, Late):
            self._late.append(fault)

    def drizzle(self, random: Random, over: threading.Event) -> None:
        """Keep planting, which costs next to nothing. Orders are left alone, or none would ever succeed."""
        while not over.wait(6 / len(self._accounts)):
            self.plant(random, orders=False)

    def relent(self) -> None:
        """Withdraw the faults that have not struck, and carry out the late calls."""
        for account in self._accounts:
            account.clear_faults()
        self.tally()
        self._planted = []
        while self._late:
            self._late.pop().land()

    def ambush(self, random: Random, process: subprocess.Popen) -> None:
        """Kill a command, at a random moment or while one of its calls to the cloud is under way."""
        how, call = (
            self._kills.draw(random),
            random.choice(["create", "create", "mark", "delete", "state", None]),
        )
        held = Hang(after=random.random() < 0.5)
        for account in (account for account in self._accounts if call in account.calls):
            account.fake.fail_next(*account.calls[call], held)
        # Counted in CPU time, so that kills reach the same steps on a slow or busy machine.
        budget = random.uniform(0.4, 3 if call else 2)
        while process.poll() is None and not held.arrived.wait(0.25) and _cpu_seconds(process.pid) < budget:
            pass
        while process.poll() is None:
            if _kill(how, process.pid):
                self.struck[how] += 1
                break
            if held.arrived.wait(0.25):
                break
        held.release()

    def disturb(self, random: Random) -> None:
        """Cut off, reboot or evict one of our hosts, or kill the watcher, a moment from now."""
        time.sleep(random.uniform(0, 6))
        kind, pick, seconds = (
            random.choice(["partition", "partition", "reboot", "watcher", "eviction"]),
            random.random(),
            random.uniform(2, 15),
        )
        if kind == "watcher":
            for watcher in self._user.watchers()[:1]:
                with suppress(psutil.Error):
                    watcher.kill()
                    self.struck["SIGKILL of the watcher"] += 1
            return
        spot = [(account, machine) for account in self._accounts for machine in account.spot]
        if kind == "eviction" and spot:
            account, machine = spot[int(pick * len(spot))]
            account.fake.delete_by_hand(machine.id)
            self.struck["spot eviction"] += machine.deleted_by == "hand"
            return
        kind = "reboot" if kind == "eviction" else kind
        up = [m for account in self._accounts for m in account.ours if m.host and m.booted.is_set()]
        if not up:
            return
        machine = up[int(pick * len(up))]
        with machine.deleting:
            if machine.deleted_at:
                return
            self.struck[kind] += 1
            self._reboot(machine) if kind == "reboot" else machine.host.cut()
        if not machine.booted.is_set():
            next(a for a in self._accounts if machine in a.fake.history).fake.delete_by_hand(machine.id)
        elif kind == "partition":
            machine.deleted.wait(seconds)
            with machine.deleting:
                if not machine.deleted_at:
                    machine.host.mend()

    def _reboot(self, machine):
        """Docker does not always survive a power cut. Such a host is then taken away, as by its cloud."""
        self._witness.hear(machine)
        try:
            machine.host.reboot()
        except LabError:
            log = (machine.host.folder / "log/dockerd.log").read_text()
            print(f"{machine.name} did not come back:\n{log[-5000:]}", file=sys.stderr)
            machine.booted.clear()

    def hit_proxy(self, random: Random) -> None:
        """Kill the proxy, its Caddy or a tunnel, or a shell that minds one of those, a moment from now."""
        time.sleep(random.uniform(0, 20))
        part = random.choice([*_PROXY_PARTS])
        proxies = [p for p in self._user.processes() if _PROXY_PARTS["the proxy"] in p.info["cmdline"]]
        family = [member for proxy in proxies for member in _family(proxy.pid)]
        for process in random.sample(family, len(family)):
            with suppress(psutil.Error):
                if _PROXY_PARTS[part] in process.cmdline():
                    process.kill()
                    self.struck[f"SIGKILL of {part}"] += 1
                    return

    def tally(self) -> int:
        """Count the planted faults that have struck, and return the total so far."""
        arrived = [planted for planted in self._planted if planted[2].is_set()]
        self.struck.update(kind for _, kind, _ in arrived)
        self._planted = [planted for planted in self._planted if planted not in arrived]
        return self.struck.total()


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def _cpu_seconds(pid: int) -> float:
    seconds = 0.0
    for member in _family(pid):
        with suppress(psutil.Error):
            seconds += sum(member.cpu_times()[:4])
    return seconds


def _kill(how: str, pid: int) -> bool:
    """Returns whether there was something to hit."""
    with suppress(psutil.Error, ProcessLookupError):
        if how in ("SIGKILL of the group", "Ctrl-C"):
            os.killpg(pid, signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
            return True
        family = _family(pid)
        engines = [member for member in family if member.name() == "pulumi"]
        victims = {"SIGKILL of the command": family[:1], "SIGKILL of the engine": engines}.get(how, family)
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        return bool(victims)
    return False
