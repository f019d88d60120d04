"""Volumes' part of reconcile: orders in doubt, disks to detach, deletions to finish, and clean-up."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.volumes import cleanup_time, owner
from gpufleet.records.base import utc_now
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.values import format_duration
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet_control.infrastructure.volumes import remove_stack, volume_stack
from gpufleet_control.stacks.engine import is_being_updated
from gpufleet_providers.steps import volumes as steps
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.volume_mounts import let_go, volume_lock

_PAUSE = timedelta(seconds=30)

_Step = Callable[[Context, VolumeRecord], object]


def tend_volumes(context: Context) -> list[str]:
    """Take every volume a step on, and return what failed."""
    problems = []
    for volume in context.store.volumes.live.all():
        try:
            _tend(context, volume)
        except LockHeld:
            continue
        except GpufleetError as error:
            problems.append(str(error) if volume.name in str(error) else f"Volume {volume.label}: {error}")
    return problems


def volume_work(store: Store) -> Iterator[tuple[str, Callable[[Context], object]]]:
    """Find what is due, from the records alone. Yields a subject and its work."""
    stacks, volumes, now = store.checkpoints.stacks(), store.volumes.live.all(), utc_now()
    for volume in volumes:
        resting = volume.retry_at and now < volume.retry_at
        if not resting and _next_step(store, volume, now) and not store.locks.held(volume_lock(volume.name)):
            yield f"volume {volume.name}", partial(_tend, volume=volume)
    for stack in set(stacks) - {volume_stack(volume.name) for volume in volumes}:
        if stack.startswith(volume_stack("")) and not is_being_updated(store, stack):
            yield f"stack {stack}", partial(remove_stack, name=stack.removeprefix(volume_stack("")))


def _next_step(store: Store, volume: VolumeRecord, now: datetime) -> _Step | None:
    if volume.phase == "provisioning":
        return steps.settle
    if volume.phase == "deleting":
        return partial(steps.delete, wait=False)
    deadline = cleanup_time(volume, [])
    if deadline and deadline <= now and not steps.users_of(store, volume):
        return _clean_up
    return _detach if volume.attachment and owner(volume, store.runs.live.all()) is None else None


def _tend(context: Context, volume: VolumeRecord) -> None:
    volumes, now = context.store.volumes, utc_now()
    # A create may land after all, so one that was given up is looked for on every full pass.
    step = _next_step(context.store, volume, now) or (steps.settle if volume.phase == "failed" else None)
    if step is None:
        return
    try:
        step(context, volume)
    except LockHeld:
        raise
    except GpufleetError as error:
        problem = str(error)
        volumes.change(volume, lambda v: v.but(problem=problem, retry_at=now + _PAUSE))
        raise
    volumes.change(
        volume,
        lambda v: v.but(problem=None, retry_at=None) if v.phase == "active" else v.but(retry_at=now + _PAUSE),
    )


def _detach(context: Context, volume: VolumeRecord) -> None:
    with context.hold(volume_lock(volume.name), wait=False):
        current = context.store.volumes.current(volume)
        if current and owner(current, context.store.runs.live.all()) is None:
            let_go(context, current)


def _clean_up(context: Context, volume: VolumeRecord) -> None:
    seconds = volume.spec.auto_cleanup_duration
    assert isinstance(seconds, int)
    if steps.delete(context, volume, only_if_due=True, wait=False):
        context.store.notices.post(
            f"Volume {volume.label} was deleted after {format_duration(seconds)} unused (`auto_cleanup_duration`)."
        )
