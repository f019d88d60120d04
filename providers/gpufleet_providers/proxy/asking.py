"""Learning where new replicas listen, which a host knows only after `apply -d` has returned."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.records.run import RunRecord
from gpufleet.store.project import Store
from gpufleet.store.watcher import watcher_running
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.gateways.routes import publish_gateways
from gpufleet_providers.steps.observing import as_seen


class Asker:
    """It stands in for the watcher, in a thread, so that a silent host holds no route up."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def ask_about(self, store: Store, runs: Sequence[RunRecord]) -> None:
        unknown = [run for run in runs if _lacks_address(run)]
        if unknown and not (self._thread and self._thread.is_alive()) and not watcher_running(store):
            self._thread = threading.Thread(target=_ask, args=(Context(store), unknown), daemon=True)
            self._thread.start()


def _lacks_address(run: RunRecord) -> bool:
    job = run.job
    if run.replica is None or run.stack or run.pod or job.finished or job.accepted_at is None:
        return False
    return not (job.serving and job.serving.endpoint)


def _ask(context: Context, runs: Sequence[RunRecord]) -> None:
    for run in runs:
        with suppress(GpufleetError, OSError):
            if instance := context.store.instances.host_of(run.job):
                status = context.agent(instance).status()
                if not _lacks_address(context.store.runs.change(run, partial(as_seen, status=status))):
                    publish_gateways(context)
