"""Concurrent commands on real stacks and lab hosts, under faults. Needs root, like the lab.

    python -m benchmarks.chaos --seed 1 --faults 70 --clouds hotaisle,azure

The seed fixes the commands and faults that are drawn. Where they meet depends on timing too.
"""

import argparse
import itertools
import json
import math
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from random import Random

from benchmarks.accounts import account_at
from benchmarks.mischief import Mischief
from benchmarks.serving import Operator
from benchmarks.witness import FOLDER, Witness, probe_command
from gpufleet.tools import CADDY, find, find_pulumi
from tests.fakes.clouds import FAKES
from tests.lab.lab import Lab
from tests.user import User

FLEET = {"blocks": "auto", "idle_duration": 6, "spot_policy": "auto", "resources": {"gpu": 2}}
_PATIENCE_SECONDS = 600
_PLANTED = 2
"""For each cloud, in each round."""
_ROUNDS_TO_A_LULL = 3


class Chaos:
    """With `exclusive`, gpufleet adopts Hot Aisle's unmarked machines, so the teammate's have descriptions."""

    def __init__(self, fakes, user: User, seed: int, *, exclusive: bool, services: bool = False):
        self._accounts = [account_at(fake, exclusive=exclusive) for fake in fakes]
        self._user, self._exclusive = user, exclusive
        self._random, self._numbers = Random(seed), itertools.count(1)
        self._witness = Witness(self._accounts)
        self._mischief = Mischief(self._accounts, user, self._witness)
        self._commands: Counter = Counter()
        self._tasks: list[str] = []
        self._declared: list[str] = []
        self._unexpected: list[str] = []
        self._transcript = user.folder / "transcript"
        user.configure(*(account.backend for account in self._accounts))
        user.env["GPUFLEET_WATCH"] = "1"
        user.apply(user.fleet(nodes=f"0..{2 * len(fakes) + services}", **FLEET))
        self._operator = Operator(user, self._witness, self._command) if services else None

    def run(self, faults: int, minutes: float = math.inf) -> dict:
        deadline, rounds = time.monotonic() + 60 * minutes, 0
        while not self._has_had(faults) and time.monotonic() < deadline:
            if self._operator and rounds % _ROUNDS_TO_A_LULL == 0 and (self._operator.owed or not rounds):
                self._lull()
            self._round()
            rounds += 1
        self._lull()
        if self._operator:
            self._operator.retire()
        stuck = self._calm_down()
        for log in (self._user.store.folder / "watcher.log", self._user.home / "proxy/proxy.log"):
            self._note_surprises(log.read_text() if log.exists() else "")
        broken = self._witness.verdict() | (self._operator.verdict() if self._operator else {})
        return {
            "faults": dict(self._mischief.struck),
            "commands": dict(self._commands),
            "machines rented": {account.name: account.count("api") for account in self._accounts},
            "teammate's machines": sum(account.count("teammate") for account in self._accounts),
            "tasks started": len(self._witness.starts),
            "replica starts": len(self._witness.said("replica")),
            "service": dict(self._operator.seen) if self._operator else None,
            "broken": {**broken, "stuck": stuck, "crashed": self._unexpected},
        }

    def _has_had(self, faults: int) -> bool:
        rented = len(self._accounts) == 1 or all(account.count("api") for account in self._accounts)
        return self._mischief.tally() >= faults and rented

    def _round(self):
        for _ in range(_PLANTED * len(self._accounts)):
            self._mischief.plant(self._dice())
        others = [self._up, self._stop, self._reconcile, self._delete]
        acts = [self._apply, self._teammate, self._mischief.disturb, self._mischief.disturb]
        if self._operator:
            acts += [
                self._apply,
                self._operator.act,
                self._mischief.hit_proxy,
                self._mischief.hit_proxy,
                self._dice().choice([*others, self._delete]),
            ]
        else:
            acts += self._dice().sample([self._apply, *others], 2)
        over = threading.Event()
        with ThreadPoolExecutor(len(acts) + 1) as pool:
            drizzle = pool.submit(self._mischief.drizzle, self._dice(), over)
            outcomes = [pool.submit(act, self._dice()) for act in acts]
            wait(outcomes)
            over.set()
        for outcome in (drizzle, *outcomes):
            outcome.result()
        self._answer_reports()
        if self._witness.ended:
            self._witness.visit_hosts()

    def _lull(self):
        self._mischief.relent()
        if self._operator:
            self._operator.expect_service(self._answer_reports)

    def _dice(self) -> Random:
        return Random(self._random.getrandbits(64))

    def _task(self, random) -> tuple[str, dict]:
        name = f"task-{next(self._numbers)}"
        return name, {
            "commands": [probe_command(name, random.choice([1, 5, 15, 30]))],
            "image": Lab.IMAGE,
            "resources": {"gpu": 1},
            "spot_policy": "auto",
            "volumes": [f"{FOLDER}:/witness"],
        }

    def _apply(self, random):
        name, fields = self._task(random)
        # Half go to the cloud that has rented least. The others take any room, and so meet each other.
        if random.random() < 0.5:
            least = min(self._accounts, key=lambda account: (account.count("api"), random.random()))
            fields["backends"] = [least.name]
        self._tasks.append(name)
        file = self._user.write(f"{name}.yml", {"type": "task", "name": name, **fields})
        self._command(random, "apply", "-y", "-d", "-f", file)

    def _up(self, random):
        """Update a stack of the user's own, which keeps its last task and gets a new one."""
        name, fields = self._task(random)
        self._declared = [*self._declared[-1:], f"Task({name!r}, fleet=own, **{fields!r})"]
        self._user.program("\n".join([f"own = Fleet('own', nodes='0..1', **{FLEET!r})", *self._declared]))
        if self._command(random, "pulumi", "up", "--yes", "--skip-preview") < 0:
            self._user.run("pulumi", "cancel", "--yes")

    def _stop(self, random):
        for name in self._tasks[-3:][:1]:
            self._witness.stopped.add(name)
            self._command(random, "stop", "-y", name)

    def _reconcile(self, random):
        self._command(random, "reconcile")

    def _delete(self, random):
        if names := [i["name"] for i in self._user.instances() if i["name"].startswith("pool-")]:
            self._give_back(random, random.choice(names))

    def _give_back(self, random, instance):
        if instance.startswith("pool-"):
            self._command(random, "fleet", "delete", "pool", "-y", "-i", instance.removeprefix("pool-"))
        else:
            self._command(random, "pulumi", "destroy", "--yes", "--skip-preview")

    def _teammate(self, random):
        time.sleep(random.uniform(0, 8))
        for account in self._accounts:
            if len(theirs := account.theirs) > 3:
                account.fake.delete_by_hand(random.choice(theirs).id)
            account.rent_for_teammate()

    def _command(self, random, *arguments) -> int:
        self._commands[" ".join(word for word in arguments[:2] if word.isalpha())] += 1
        with tempfile.TemporaryFile("w+") as output:
            process = self._user.spawn(*arguments, stdout=output, stderr=output)
            if random and random.random() < 0.5:
                self._mischief.ambush(random, process)
            code = process.wait(_PATIENCE_SECONDS)
            output.seek(0)
            text = output.read()
        with self._transcript.open("a") as transcript:
            transcript.write(f"\n$ {time.strftime('%X')} {arguments} -> {code}\n{text}")
            transcript.write(f"({self._mischief.struck.total()} faults so far)\n")
        self._note_surprises(text)
        return code

    def _note_surprises(self, text):
        self._unexpected += re.findall(r"Unexpected \w+|Traceback \(most.*|.*snapshot integrity.*", text)

    def _answer_reports(self):
        """Do as a report asks, like a user who has asked the teammate whose machine it is."""
        unmarked = not self._exclusive and any(account.name == "hotaisle" for account in self._accounts)
        for instance in self._user.instances() if unmarked else []:
            for name in re.findall(r"\(\$\d+\.\d\d/h\).*--adopt ([\w-]+)", instance["problem"] or ""):
                ours = any(machine.name == name for machine in self._witness.ours)
                self._command(None, "doctor", "--adopt" if ours else "--disown", name)

    def _calm_down(self) -> list[str]:
        """Let idle teardown give everything back. Returns what gpufleet still lists as billing after that."""
        prepaid = {account.name for account in self._accounts if account.prepaid}
        deadline = time.monotonic() + _PATIENCE_SECONDS / 2
        while True:
            self._command(None, "reconcile")
            self._answer_reports()
            left = [instance for instance in self._user.instances() if instance["price"]]
            billing = any(account.billing for account in self._accounts)
            if not (left or billing) or time.monotonic() > deadline:
                return [instance["name"] for instance in left]
            for instance in left:
                # These are rightly kept for as long as they are paid for, which is too long to wait.
                if instance["backend"] in prepaid and instance["status"] == "idle":
                    self._give_back(None, instance["name"])
            time.sleep(5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--faults", type=int, default=100, help="go on until this many have struck, and each cloud has rented"
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="or until this time is up")
    parser.add_argument("--exclusive", action="store_true", help="declare the Hot Aisle team exclusive")
    parser.add_argument("--clouds", default=",".join(FAKES), help="with commas between; by default all")
    options = parser.parse_args()
    if unknown := set(clouds := options.clouds.split(",")) - set(FAKES):
        parser.error(f"no cloud is called {min(unknown)!r}; there are {', '.join(FAKES)}")
    find_pulumi(), find(CADDY)  # A lab has no way out.
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-chaos-"))
    print(f"The home and the commands' transcript are in {folder}", file=sys.stderr)
    with Lab() as lab, lab.entered(), ExitStack() as running:
        fakes = [running.enter_context(FAKES[name](lab)) for name in clouds]
        user = User(folder)
        try:
            chaos = Chaos(fakes, user, options.seed, exclusive=options.exclusive, services=True)
            result = chaos.run(options.faults, options.minutes)
        finally:
            user.log_off()
        print(json.dumps(result, indent=2))
    return int(any(result["broken"].values()))


if __name__ == "__main__":
    sys.exit(main())
