"""Each instance is tended on a thread of its own, so that a slow host cannot delay another's deadline.

Nothing is polled but the local clock and the records. Deadlines are compared with the wall clock
each second, because timers stand still while a laptop sleeps.
"""

import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from importlib import import_module

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet.upgrades import Upgrade
from gpufleet_control.presets.records import stop_abandoned_trials
from gpufleet_control.upkeep.announcing import announce, note_budgets
from gpufleet_control.upkeep.reconcile import is_being_placed, pending_updates
from gpufleet_control.watcher.needs import instances_to_watch, needs_watching
from gpufleet_control.watcher.succession import Trouble, in_office
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.strays import sweep_strays
from gpufleet_providers.steps.machines.tending import Tended, tend
from gpufleet_providers.steps.steering import seconds_to_next_look, steer

HEAD_START = timedelta(seconds=5)

_TICK_SECONDS = 0.5
_LONGEST_SECONDS = 300.0
"""Everything is looked at this often, whatever it reports."""
_LEAST_SECONDS = 0.5
_RETRY_SECONDS = 30.0
_RECORDS_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 60.0
_PASSES_AT_ONCE = 3
_IMPORTED_ON_USE = (
    "gpufleet.hosts.elsewhere",
    "gpufleet.planning.services.summaries",
    "gpufleet.records.guard",
    "gpufleet.store.chronicle",
    "gpufleet.store.metrics",
    "gpufleet.store.secrets",
)
"""A watcher takes these at once: when a machine is due, the files may be gone, or another version's."""


def watch(context: Context, upgrade: Upgrade | None = None) -> None:
    """Only a watcher that is a process of its own can make way for an `upgrade`."""
    store = context.store
    for module in _IMPORTED_ON_USE:
        import_module(module)
    # The check is repeated without the lock: whoever added work just then saw a watcher and started none.
    while store.is_current and _has_work(store):
        try:
            with in_office(store):
                context.say("watching")
                if not Watcher(context, upgrade=upgrade).run():
                    return
        except LockHeld:
            return
    context.say("nothing left to watch")


@dataclass
class _Chore:
    due_at: float = 0.0
    running: bool = False
    listening: bool = False
    revision: int | None = None
    problems: list[str] = field(default_factory=list)
    pause: float = 0.0


class Watcher:
    def __init__(
        self, context: Context, clock: Callable[[], float] = time.time, upgrade: Upgrade | None = None
    ) -> None:
        self._context = context
        self._store = context.store
        self._clock = clock
        self._wake = threading.Event()
        self._instances: dict[str, InstanceRecord] = {}
        self._chores: dict[str, _Chore] = {}
        self._sweep = _Chore()
        self._webhook, self._budgets, self._trials = _Chore(), _Chore(), _Chore()
        self._services: dict[str, _Chore] = {}
        self._passes = [_Chore() for _ in range(_PASSES_AT_ONCE)]
        self._freed = True
        """Whether a host may have room that the runs in the queue have not been offered."""
        self._stamp: object = None
        self._seen: object = None
        self._read_at = 0.0
        self._has_work = True
        self._looking_out = False
        self._trouble = Trouble(context.store, upgrade)
        self._unreadable: list[str] = []

    def run(self) -> bool:
        """Watch until nothing is left, and return True; or return False to make way for a successor."""
        while self._store.is_current:
            self._read_records()
            if not (
                self._has_work
                or any(
                    c.running
                    for c in (self._sweep, *self._passes, *self._chores.values(), *self._services.values())
                )
            ):
                return True
            self._trouble.publish(self._problems())
            if self._trouble.successor_waits:
                return False
            for instance in self._instances.values():
                self._start_if_due(self._chores[instance.id], partial(self._tend, instance))
            for service_id, chore in self._services.items():
                self._start_if_due(chore, partial(self._steer, service_id))
            self._sweep_if_due()
            self._start_if_due(self._webhook, self._announce)
            self._start_if_due(self._budgets, self._note_budgets)
            self._start_if_due(self._trials, lambda: (stop_abandoned_trials(self._context), _RETRY_SECONDS))
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
        return False

    def _read_records(self) -> None:
        store = self._store
        shelves = (
            store.instances.live,
            store.instances.given_up,
            store.runs.live,
            store.fleets,
            store.services,
        )
        try:
            stamp = [shelf.stamp() for shelf in shelves]
            if stamp == self._stamp and abs(self._clock() - self._read_at) < _RECORDS_SECONDS:
                return
            news = stamp != self._seen
            self._stamp, self._seen, self._read_at = stamp, stamp, self._clock()
            self._looking_out = bool(store.instances.given_up.keys())
            # Machines come first, so that nothing wrong with a stack can keep one billing.
            self._follow({instance.id: instance for instance in instances_to_watch(store)})
            self._services = {key: self._services.get(key) or _Chore() for key in store.services.keys()}  # noqa: SIM118
            for chore in self._services.values() if news else ():
                chore.due_at = 0.0
            self._has_work = _has_work(store)
            if any(pending_updates(store, HEAD_START, freed=self._freed)):
                self._start_pass()
            self._unreadable = []
        except Exception as error:
            problem = str(error) if isinstance(error, GpufleetError) else traceback.format_exc()
            if problem not in self._unreadable:
                self._context.say(problem)
            self._unreadable = [problem]

    def _follow(self, watched: dict[str, InstanceRecord]) -> None:
        if _outline(watched) != _outline(self._instances):
            # One machine's coming or going can move another's deadline, through the fleet's minimum.
            for chore in self._chores.values():
                chore.due_at = 0.0
            self._freed, self._stamp = True, None
        self._instances = watched
        self._chores = {key: self._chores.get(key) or _Chore() for key in watched}

    def _sweep_if_due(self) -> None:
        if self._looking_out and not self._sweep.running:
            self._sweep.due_at = min(self._sweep.due_at, self._clock() + _RETRY_SECONDS)
        if self._looking_out or any(instance.rental for instance in self._instances.values()):
            self._start_if_due(self._sweep, lambda: (sweep_strays(self._context), _LONGEST_SECONDS))

    def _announce(self) -> tuple[list[str], float]:
        for problem in announce(self._store):
            self._context.say(problem)
        return [], _RECORDS_SECONDS

    def _note_budgets(self) -> tuple[list[str], float]:
        note_budgets(self._store)
        return [], _LONGEST_SECONDS

    def _problems(self) -> list[str]:
        chores = (self._sweep, *self._chores.values())
        return [*self._unreadable, *(problem for chore in chores for problem in chore.problems)]

    def _start_pass(self) -> None:
        # A pass that waits for a machine to boot must not keep the next run from a host that has come free.
        spare = [chore for chore in self._passes if not chore.running]
        if spare and self._freed:
            spare[0].due_at, self._freed = 0.0, is_being_placed(self._store)
            self._start_if_due(spare[0], partial(self._converge, freed=True))
        elif spare:
            self._start_if_due(spare[0], partial(self._converge, freed=False))

    def _start_if_due(self, chore: _Chore, work: Callable[[], tuple[list[str], float]]) -> None:
        """`work` returns its problems, and in how many seconds it should run again."""

        def run() -> None:
            try:
                problems, seconds = work()
            except Exception:
                problems, seconds = [traceback.format_exc()], _RETRY_SECONDS
            for problem in set(problems) - set(chore.problems):
                self._context.say(problem)
            if problems and chore.problems:
                # What has failed twice running is likely to wait for a person.
                seconds = min(2 * chore.pause, _LONGEST_RETRY_SECONDS)
            chore.problems, chore.pause = problems, seconds
            chore.due_at = min(chore.due_at, self._clock() + seconds)
            chore.running, self._stamp = False, None
            self._wake.set()

        if not chore.running and self._clock() >= chore.due_at:
            chore.running, chore.due_at = True, float("inf")
            threading.Thread(target=run, daemon=True).start()

    def _tend(self, instance: InstanceRecord) -> tuple[list[str], float]:
        chore = self._chores.get(instance.id)
        tended = tend(self._context, self._store.instances.latest(instance))
        if chore and tended.revision != chore.revision:
            chore.revision, self._freed = tended.revision, True
        if chore and tended.revision is not None and not chore.listening:
            chore.listening = True
            threading.Thread(target=self._listen, args=(chore, tended), daemon=True).start()
        seconds = tended.next_at.timestamp() - time.time() if tended.next_at else _LONGEST_SECONDS
        if tended.next_at and seconds < -_LEAST_SECONDS:
            seconds = _LEAST_SECONDS  # The host refused a fence that seemed due.
        return [tended.problem] if tended.problem else [], min(seconds, _LONGEST_SECONDS)

    def _steer(self, service_id: str) -> tuple[list[str], float]:
        try:
            steer(self._context, service_id)
        except GpufleetError as error:
            return [str(error)], _RECORDS_SECONDS
        service = self._store.services.get(service_id)
        return [], seconds_to_next_look(self._store, service) if service else _LONGEST_SECONDS

    def _listen(self, chore: _Chore, tended: Tended) -> None:
        """Wait on one connection until the host has news, or the connection is lost."""
        assert tended.revision is not None
        try:
            self._context.agent(tended.instance).wait(tended.revision, _LONGEST_SECONDS)
        except HostError:
            time.sleep(1)
        finally:
            chore.listening, chore.due_at = False, 0.0
            self._wake.set()

    def _converge(self, *, freed: bool) -> tuple[list[str], float]:
        # In a process of its own, so that Pulumi's memory is given back.
        command = [
            sys.executable,
            "-P",
            "-m",
            __package__,
            self._store.project,
            "freed" if freed else "converge",
        ]
        return [], _RETRY_SECONDS if subprocess.run(command, check=False).returncode else 1.0


def _outline(instances: dict[str, InstanceRecord]) -> dict[str, object]:
    return {key: (instance.phase, instance.policy, instance.rental) for key, instance in instances.items()}


def _has_work(store: Store) -> bool:
    return needs_watching(store) or any(update.tidies for update in pending_updates(store))
