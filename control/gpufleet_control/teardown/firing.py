"""What a timer does each time that it fires."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet.records.guard import GuardRecord
from gpufleet.store.project import Store
from gpufleet_control.teardown.outpost import disarm, founding, is_outpost, patrol
from gpufleet_control.upkeep.reconcile import Report, reconcile
from gpufleet_control.watcher.needs import resume_watching
from gpufleet_providers.clouds.registry import open_backend, supported_backend_names
from gpufleet_providers.steps.briefing import Briefing
from gpufleet_providers.steps.context import Context

LOG_BYTES = 1024 * 1024


def log_file(store: Store, timer_id: str) -> Path:
    return store.guards.folder / f"{timer_id}.log"


def one_pass(context: Context) -> Report:
    return patrol(context) if is_outpost(context.store) else reconcile(context)


def fire(context: Context, timer_id: str) -> Report:
    """Take on the timer's variables, renew or withdraw its proof, and reconcile."""
    store = context.store
    timer = store.guards.get(timer_id)
    if timer is None:
        raise GpufleetError(f"The timer {timer_id} is not on record. Run `gpufleet teardown install` again.")
    with suppress(OSError):
        if (log := log_file(store, timer_id)).stat().st_size > LOG_BYTES:
            log.replace(f"{log}.1")
    proof = _prove(store, timer)
    # An install may have changed the credentials meanwhile. And a full disk must not stop a teardown.
    with suppress(OSError):
        store.guards.change(
            timer_id, lambda stored: proof if stored.sealed_env == timer.sealed_env else stored
        )
    if proof.problem:
        context.say(f"This timer does not count as a guard. {proof.problem}")
    report = one_pass(context)
    if not proof.problem:
        resume_watching(store)  # After a reboot, nothing else would.
    return report


def visit(
    context: Context, briefing: Briefing, every_seconds: int, tell: Callable[[GuardRecord], None]
) -> Report:
    """A pass of a CronJob, whose home holds the project's keys only while it lasts. `tell` is given the proof."""
    store = context.store
    if briefing.identity is None:
        raise GpufleetError("Standard input is not what a TeardownJob sends to Kubernetes.")
    with store.locks.hold("the visit"), founding(store, briefing.identity):
        try:
            os.environ.update(briefing.variables)
            proof = _prove(store, GuardRecord(id="cron", scheduler="kubernetes", every_seconds=every_seconds))
            if not proof.problem:
                tell(proof)
            # One cloud that fails must not keep the others' machines billing.
            report = patrol(context)
        finally:
            disarm(store)
    report.problems += [proof.problem] if proof.problem else []
    return report


def _prove(store: Store, timer: GuardRecord) -> GuardRecord:
    try:
        os.environ.update(store.keys.unseal(timer.sealed_env) if timer.sealed_env else {})
        if shutil.which("ssh") is None:
            raise GpufleetError("It finds no `ssh`, with which to ask whether a machine is idle.")
        store.instances.live.keys()  # In a shared project, this proves the keys of the bucket.
        clouds = [open_backend(store, name).cloud for name in supported_backend_names(store)]
        for cloud in clouds:
            cloud.machines()
    except GpufleetError as error:
        return timer.but(proved_at=None, proved_accounts=[], problem=str(error))
    return timer.but(proved_at=utc_now(), proved_accounts=[cloud.account for cloud in clouds], problem=None)
