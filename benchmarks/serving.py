"""The service of a chaos run: someone who keeps changing it, and callers with and without the token."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from random import Random

import httpx

from benchmarks.mischief import Deck
from benchmarks.witness import FOLDER, Witness, replica_command
from tests.lab.lab import Lab

URL = "http://127.0.0.1:3000/proxy/services/main/web/"
"""In a lab that port is free, and it must stay the same through every restart of the proxy."""
_RECOVERY_SECONDS = 300
_SIZES = (
    {"replicas": 1},
    {"replicas": 2},
    {
        "replicas": "1..2",
        "scaling": {"metric": "rps", "target": 1, "window": 30, "scale_up_delay": 0, "scale_down_delay": 0},
    },
)


class Callers(threading.Thread):
    """One has the token, one a wrong one, and one none."""

    def __init__(self, url: str, token: str):
        super().__init__(daemon=True)
        self._client = httpx.Client(base_url=url, timeout=3, trust_env=False)
        self._token, self._leaving = token, threading.Event()
        self.seen: Counter = Counter()
        self.answered_at: dict[str, float] = {}
        """When the last request was sent that each service has answered."""

    def run(self):
        strangers = itertools.cycle([None, self._token[::-1]])
        while not self._leaving.wait(0.5):
            sent_at = time.monotonic()
            if (name := self._call("member", self._token)) is not None:
                self.answered_at[name] = sent_at
            self._call("stranger", next(strangers))

    def leave(self) -> None:
        self._leaving.set()
        self.join()
        self._client.close()

    def _call(self, who, token) -> str | None:
        self.seen[f"{who}'s requests"] += 1
        try:
            response = self._client.get(who, headers={"Authorization": f"Bearer {token}"} if token else {})
        except httpx.HTTPError:
            return None
        self.seen[f"{who}'s requests answered"] += response.is_success
        return response.text if response.is_success else None


class Operator:
    """The service is always `web`. Each of its lives, from an apply to a stop, has its own name for the witness."""

    def __init__(self, user, witness: Witness, command: Callable[..., int], url: str = URL):
        self._user, self._witness, self._command = user, witness, command
        self._lives, self._versions = itertools.count(1), itertools.count(1)
        self._life, self._version, self._size = f"web-{next(self._lives)}", "good-0", _SIZES[0]
        self._deck = Deck("good update", "broken update", "broken update", "scaling", "scaling", "stop")
        self._changes: Counter = Counter()
        self._outages: list[str] = []
        self._callers = Callers(url, user.run("token").stdout.strip())
        self._callers.start()

    @property
    def seen(self) -> Counter:
        return self._changes + self._callers.seen

    @property
    def owed(self) -> bool:
        """Whether the service has answered, and nobody has asked it to stop."""
        return self._life in self._callers.answered_at and self._life not in self._witness.stopped

    def act(self, random: Random) -> None:
        change = self._deck.draw(random) if self._life in self._callers.answered_at else "good update"
        if change == "stop" or self._life in self._witness.stopped:
            self._stop(random)
            return
        self._changes[change] += 1
        if change == "scaling":
            self._size = random.choice([size for size in _SIZES if size != self._size])
        elif change == "good update":
            self._version = f"good-{next(self._versions)}"
        self._apply(random, f"broken-{next(self._versions)}" if change == "broken update" else self._version)

    def expect_service(self, answer_reports: Callable[[], None], seconds: float = _RECOVERY_SECONDS) -> None:
        """Call it when the faults have stopped. A service that has ever answered must do so again, unaided."""
        if self._life in self._witness.stopped:
            self._stop(None)
        began, owed = time.monotonic(), self.owed
        if owed:
            # As any command would, it starts a watcher that was killed.
            self._command(None, "reconcile")
        applied = owed
        while self._callers.answered_at.get(self._life, 0) < began:
            if time.monotonic() > began + seconds:
                self._outages.append(f"{self._life} at {time.strftime('%X')}")
                return
            answer_reports()
            if not applied or (not owed and self._user.runs()["web"]["status"] == "failed"):
                applied = self._apply(None, self._version) == 0
            time.sleep(min(4, seconds))
        self._changes["served again" if owed else "served anew"] += 1

    def retire(self) -> None:
        self._stop(None)
        self._callers.leave()

    def verdict(self) -> dict[str, list[str]]:
        let_in = self._callers.seen["stranger's requests answered"]
        return {
            "not served again": self._outages,
            "answered without the token": [f"{let_in} requests"] if let_in else [],
        }

    def _apply(self, random, version) -> int:
        spec = {
            "type": "service",
            "name": "web",
            "port": 8000,
            "image": Lab.IMAGE,
            "commands": ["exec " + replica_command(self._life, version)],
            "resources": {"gpu": 1},
            "spot_policy": "auto",
            "volumes": [f"{FOLDER}:/witness"],
        }
        return self._command(
            random, "apply", "-y", "-d", "-f", self._user.write("web.yml", spec | self._size)
        )

    def _stop(self, random):
        self._witness.stopped.add(self._life)
        if self._command(random, "stop", "-y", "web") == 0:
            self._changes["stop"] += 1
            self._witness.ended.add(self._life)
            self._witness.visit_hosts()
            self._life = f"web-{next(self._lives)}"
