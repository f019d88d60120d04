"""Whether there is anything to watch, from the records alone. Every command asks as it ends, so this imports little."""

from contextlib import suppress

from gpufleet.errors import GpufleetError
from gpufleet.planning.queue import in_order
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord, kubernetes_instance
from gpufleet.records.run import RunRecord
from gpufleet.store.instances import BUILT_IN
from gpufleet.store.project import Store
from gpufleet.store.watcher import ensure_watcher

_UNTIDY_STACKS = 50


def resume_watching(store: Store) -> None:
    """Start the watcher if anything is rented or queued, or if finished runs have piled up."""
    if (
        needs_watching(store)
        or len(store.checkpoints.stacks()) - len(store.runs.live.keys()) > _UNTIDY_STACKS
    ):
        ensure_watcher(store)


def needs_watching(store: Store) -> bool:
    return bool(
        _has_rentals(store)
        or store.instances.given_up.keys()
        or store.services.keys()
        or _runs_to_watch(store)
        or has_announcements(store)
        or volumes_need_watching(store)
    )


def teardown_obstacles(store: Store) -> list[str]:
    """Listings do not read the settings, without which the watcher can give no machine back."""
    try:
        if _has_rentals(store):
            store.settings()
    except GpufleetError as error:
        return [f"Idle machines cannot be deleted, and go on billing, until this is mended. {error}"]
    return []


def instances_to_watch(store: Store) -> list[InstanceRecord]:
    """Return the rented instances, and the others on whose news a run depends."""
    runs = _runs_to_watch(store)
    hosts = {job.instance_id for run in runs for job in run.jobs}
    fleets = {fleet for run in in_order(runs, utc_now()) for fleet in run.fleets}
    instances = [*store.instances.live.all(), BUILT_IN, *namespaces_of(runs)]
    return [i for i in instances if not i.home and (i.rental or i.id in hosts or i.fleet_key in fleets)]


def _has_rentals(store: Store) -> bool:
    return any(instance.rental for instance in store.instances.live.all())


def _runs_to_watch(store: Store) -> list[RunRecord]:
    """A webhook is to hear of a run's end although nobody is looking, and so is the team of this member."""
    runs = [run for run in store.runs.live.all() if not is_for_a_teammate(store, run)]
    if runs and has_webhook(store):
        return runs
    return [run for run in runs if _needs_attention(run) or (store.bucket and run.home is None)]


def _needs_attention(run: RunRecord) -> bool:
    """Whether anything is to happen to a run that its host cannot do alone."""
    repeats = run.repetition.retry_on or run.repetition.cron
    return run.queued or run.stop_requested or len(run.jobs) > 1 or bool(repeats or run.replica or run.pod)


def is_for_a_teammate(store: Store, run: RunRecord) -> bool:
    """Whether it may go to a machine that only another member can reach, who must then be the one to place it."""
    return bool(run.home) and store.instances.are_out_of_reach(run.fleets)


def namespaces_of(runs: list[RunRecord]) -> list[InstanceRecord]:
    return list(map(kubernetes_instance, dict.fromkeys(run.pod.namespace for run in runs if run.pod)))


def has_webhook(store: Store) -> bool:
    with suppress(GpufleetError):
        return store.settings().webhook is not None
    return False


def has_announcements(store: Store) -> bool:
    return bool(store.events.outbox.keys()) and has_webhook(store)


def volumes_need_watching(store: Store) -> bool:
    return any(
        volume.phase in ("provisioning", "deleting")
        or (volume.phase == "active" and isinstance(volume.spec.auto_cleanup_duration, int))
        for volume in store.volumes.live.all()
    )
