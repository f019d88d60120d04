"""Handing a volume to one job at a time. It leaves a machine only once that has unmounted it, or is gone."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from gpufleet.agent.protocol import BlockMount
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, HostRefused
from gpufleet.hosts.volumes import unmount
from gpufleet.planning.mounts import VolumeOption, check_mounts, match, slots_of, unavailable
from gpufleet.planning.volumes import about_to_take, owner
from gpufleet.records.base import utc_now
from gpufleet.records.event import SYSTEM
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.records.volume import Attachment, VolumeRecord
from gpufleet.spec.runs import JobSpec
from gpufleet.store.project import Store
from gpufleet_providers.clouds.volumes import disks_of
from gpufleet_providers.steps.collecting import collect_run
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.inquiries import is_gone
from gpufleet_providers.steps.machines.survey import sight
from gpufleet_providers.steps.observing import as_seen

_OBSTACLES = {"deleting": "is being deleted", "failed": "could not be created"}


class VolumeError(GpufleetError):
    """A job's volume could not be attached, so the job has not started."""


def volume_lock(name: str) -> str:
    return f"volume {name}"


def checked_volumes(
    store: Store,
    spec: JobSpec,
    own_jobs: Collection[str],
    planned: Mapping[str, VolumeRecord],
    promised: Mapping[str, str] | None = None,
) -> tuple[VolumeOption, ...]:
    """Look at a new run's volumes, and raise if it could never have them.

    `promised` names the runs, earlier in the same plan, that will take some.
    """
    options = volume_options(store, spec, own_jobs, planned)
    check_mounts(spec, {option.volume.name: option.volume for option in options})
    return tuple(
        VolumeOption(option.volume, f"is about to be used by {rival}")
        if (rival := (promised or {}).get(option.volume.name))
        else option
        for option in options
    )


def volume_options(
    store: Store, spec: JobSpec, own_jobs: Collection[str], planned: Mapping[str, VolumeRecord] | None = None
) -> tuple[VolumeOption, ...]:
    """Look at the volumes that a run names, some of which may only be `planned`. Changes nothing."""
    names = dict.fromkeys(name for slot in slots_of(spec) for name in slot.names)
    planned, runs = planned or {}, store.runs.live.all() if names else []
    options = []
    for name in names:
        if volume := planned.get(name) or _named(store, name):
            obstacle = None if name in planned else _unready(volume)
            obstacle = obstacle or _occupied(Context(store), volume, runs, own_jobs)
            if not obstacle and (rival := about_to_take(name, runs, own_jobs)):
                obstacle = f"is about to be used by {rival.name}"
            options.append(VolumeOption(volume, obstacle))
    return tuple(options)


def _named(store: Store, name: str) -> VolumeRecord | None:
    # A mount may hold any text, which the shelf would refuse as a key.
    return store.volumes.live.get(name) if name in store.volumes.live.keys() else None  # noqa: SIM118


def _unready(volume: VolumeRecord) -> str | None:
    return None if volume.phase == "active" else _OBSTACLES.get(volume.phase, "is not ready yet")


def _occupied(
    context: Context, volume: VolumeRecord, runs: list[RunRecord], own_jobs: Collection[str]
) -> str | None:
    held = volume.attachment
    instance = context.store.instances.get(held.instance_id) if held else None
    if held is None or instance is None or held.job_id in own_jobs:
        return None
    # The records may be behind: nobody need have seen the job end.
    sighting, run = sight(context, instance), owner(volume, runs)
    if sighting.gone:
        return None
    if sighting.status is None:
        return f"is attached to {instance.name}, which is {'being deleted' if instance.leaving else 'unreachable'}"
    job = as_seen(run, sighting.status).find_job(held.job_id) if run else None
    return f"is in use by {run.name}" if run and job and not job.finished else None


def attach_for(
    context: Context, run: RunRecord, job: JobRecord, instance: InstanceRecord, spec: JobSpec
) -> list[BlockMount]:
    """Make a job the owner of its volumes, and attach them to its machine. Raises HostRefused if one is taken."""
    slots, rank = slots_of(spec), [peer.id for peer in run.jobs].index(job.id)
    if not slots:
        return []
    own_jobs = {peer.id for peer in run.jobs}
    # Placed runs that each see the other as about to take a volume are told apart below, under its lock.
    options = [
        VolumeOption(
            volume, _unready(volume) or _occupied(context, volume, context.store.runs.live.all(), own_jobs)
        )
        for name in dict.fromkeys(name for slot in slots for name in slot.names)
        if (volume := context.store.volumes.live.get(name))
    ]
    chosen = match(slots, options, instance.backend, instance.offer.region if instance.offer else "")
    if chosen is None:
        why = "; ".join(unavailable(spec, options)) or "its volumes are elsewhere"
        raise HostRefused(f"It cannot start, as {why}.", reason="no_room")
    return [
        BlockMount(volume.name, _take(context, volume, run, job, instance), slot.path)
        for slot, volume in zip(slots, chosen, strict=True)
        if slot.rank == rank
    ]


def _take(
    context: Context, volume: VolumeRecord, run: RunRecord, job: JobRecord, instance: InstanceRecord
) -> list[str]:
    store = context.store
    assert instance.rental is not None
    assert instance.rental.machine_id is not None
    wanted = Attachment(
        run_id=run.id,
        job_id=job.id,
        instance_id=instance.id,
        instance=instance.name,
        machine_id=instance.rental.machine_id,
    )
    with context.hold(volume_lock(volume.name)):
        try:
            current = store.volumes.current(volume)
            if current is None or current.phase != "active":
                raise GpufleetError("It has been deleted.")
            if current.attachment != wanted:
                current = let_go(context, current, stay_on=wanted.machine_id)
            return _attach(context, current, wanted)
        except HostRefused:
            raise
        except GpufleetError as error:
            raise VolumeError(f"Volume {volume.name} was not attached to {instance.name}. {error}") from None


def _attach(context: Context, volume: VolumeRecord, wanted: Attachment) -> list[str]:
    assert volume.disk_id is not None
    api = disks_of(context.store, volume).api
    disk = api.disk(volume.disk_id, volume.region)
    if disk is None:
        raise GpufleetError(f"It no longer exists on {volume.place}.")
    if disk.machine_id not in (None, wanted.machine_id):
        raise GpufleetError(f"It is attached to machine {disk.machine_id}, though not by gpufleet.")
    context.store.volumes.change(volume, lambda v: v.but(attachment=wanted, last_used_at=utc_now()))
    context.say(f"{wanted.instance}: attaching volume {volume.name}")
    context.store.runs.note(wanted.run_id, f"Attaching volume {volume.name} to {wanted.instance}")
    devices = api.attach(disk, wanted.machine_id)
    text = f"Attached volume {volume.name} to {wanted.instance}"
    context.store.events.record("volume.attached", volume.name, text, by=SYSTEM, once=wanted.job_id)
    return devices


def let_go(context: Context, volume: VolumeRecord, stay_on: str | None = None) -> VolumeRecord:
    """Take a volume off the machine of a job that is over, unless that is `stay_on`. The caller has its lock."""
    held = volume.attachment
    if held is None:
        return volume
    try:
        return _let_go(context, volume, held, stay_on)
    except GpufleetError:
        instance = context.store.instances.get(held.instance_id)
        if not (instance and instance.leaving):
            raise
    # Its machine is being deleted at this moment, which frees it too.
    with context.working_on(instance):
        pass
    return _let_go(context, volume, held, stay_on)


def _let_go(context: Context, volume: VolumeRecord, held: Attachment, stay_on: str | None) -> VolumeRecord:
    store = context.store
    assert volume.disk_id is not None
    instance = store.instances.get(held.instance_id)
    if instance and instance.phase != "terminated":
        _vacate(context, volume, instance)
    if held.machine_id == stay_on:
        return volume
    api = disks_of(store, volume).api
    disk = api.disk(volume.disk_id, volume.region)
    if disk and disk.machine_id == held.machine_id:
        context.say(f"{held.instance}: detaching volume {volume.name}")
        store.locks.check()  # Under a lost lock, the disk may be the next job's by now.
        api.detach(disk)
        text = f"Detached volume {volume.name} from {held.instance}"
        store.events.record("volume.detached", volume.name, text, by=SYSTEM)
    return store.volumes.change(volume, lambda v: v.but(attachment=None))


def _vacate(context: Context, volume: VolumeRecord, instance: InstanceRecord) -> None:
    store = context.store
    if (run := owner(volume, store.runs.live.all())) and run.sent:
        with suppress(HostError):
            collect_run(context, run)
    if run := owner(volume, store.runs.live.all()):
        if is_gone(store, instance):
            return
        raise HostRefused(f"Volume {volume.name} is in use by {run.name}.", reason="no_room")
    try:
        unmount(context.agent(instance), volume.name)
    except HostRefused:
        raise
    except HostError as error:
        if is_gone(store, instance):
            return
        raise GpufleetError(
            f"{instance.name} may still be writing to volume {volume.name}. {error} If it never answers, "
            f"run `gpufleet fleet delete {instance.fleet} -i {instance.number}`."
        ) from None
