"""One watcher a project. One in trouble or out of date makes way, but only for a successor that can do the job."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from gpufleet.errors import GpufleetError
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet.store.watcher import WATCHER_LOCK, ensure_watcher, trouble_file
from gpufleet.upgrades import Upgrade
from gpufleet_providers.clouds.registry import backend_of

_SUCCESSOR_LOCK = "the next watcher"
_HANDOVER_SECONDS = 60.0
_OUTDATED = "gpufleet's files have changed, and the new code has not taken over yet. watcher.log says why."


@contextmanager
def in_office(store: Store) -> Iterator[None]:
    """Be the project's watcher. Raises LockHeld if another is, and should stay."""
    with ExitStack() as office:
        try:
            office.enter_context(store.own_locks.hold(WATCHER_LOCK, wait_seconds=0))
        except LockHeld:
            if not (trouble_file(store).exists() and _has_credentials(store)):
                raise
            with store.own_locks.hold(_SUCCESSOR_LOCK, wait_seconds=0):
                office.enter_context(store.own_locks.hold(WATCHER_LOCK, wait_seconds=_HANDOVER_SECONDS))
        trouble_file(store).unlink(missing_ok=True)
        yield


class Trouble:
    """Publishes what the watcher cannot deal with, which has the next command offer a successor."""

    def __init__(self, store: Store, upgrade: Upgrade | None) -> None:
        self._store = store
        self._upgrade = upgrade
        self._told = ""

    def publish(self, problems: Sequence[str]) -> None:
        """After an upgrade it offers one itself, as no command may come."""
        outdated = [_OUTDATED] if self._upgrade and self._upgrade.waiting_seconds() else []
        text, file = "\n".join([*problems, *outdated]), trouble_file(self._store)
        if text != self._told:
            with suppress(OSError):
                file.write_text(text) if text else file.unlink(missing_ok=True)
                self._told = text
        if self._upgrade and self._upgrade.take_try():
            with suppress(OSError):
                ensure_watcher(self._store)

    @property
    def successor_waits(self) -> bool:
        return bool(self._told) and self._store.own_locks.held(_SUCCESSOR_LOCK)


def _has_credentials(store: Store) -> bool:
    orders = {i.order.account: i.order for i in store.instances.live.all() if i.order}
    try:
        for order in orders.values():
            backend_of(store, order).cloud.machines()
    except GpufleetError:
        return False
    return True
