"""Who has a volume, what it has cost, and when it may be taken, changed or deleted."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta

from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.volumes import VolumeSpec

_CHANGEABLE = frozenset({"auto_cleanup_duration"})


def owner(volume: VolumeRecord, runs: Iterable[RunRecord]) -> RunRecord | None:
    """Return the run whose job has a volume, by the records. It has it until its outputs are collected."""
    held = volume.attachment
    if held is None:
        return None
    for run in runs:
        job = run.find_job(held.job_id)
        if job and job.instance_id == held.instance_id:
            return None if job.collected or (job.finished and not job.sent) else run
    return None


def about_to_take(name: str, runs: Iterable[RunRecord], own_jobs: Collection[str]) -> RunRecord | None:
    """Return a run on its way to a host that cannot do without a volume. None should be rented for another."""
    runs = list(runs)
    own = next((run for run in runs if run.job.id in own_jobs), None)
    for run in runs:
        ahead = run.placed or (run.renting_in and (own is None or run.submitted_at < own.submitted_at))
        starting = not run.ending and not all(job.sent for job in run.jobs)
        if run.job.id not in own_jobs and ahead and starting and name in needed_by(run):
            return run
    return None


def needed_by(run: RunRecord) -> dict[str, str]:
    """Return the volumes that a run cannot do without, each with the run's name."""
    return {names[0]: run.name for names in run.volumes if len(names) == 1}


def users(name: str, runs: Iterable[RunRecord], services: Iterable[ServiceRecord]) -> list[str]:
    """Name the services and runs that mount a volume, or may do so when their turn or time comes."""
    serving = {
        service.id: service.name
        for service in services
        if any(name in version.volumes for version in (service.version, service.fallback) if version)
    }
    mounting = [
        run.name
        for run in runs
        if any(name in names for names in run.volumes)
        and not (run.finished and run.collected)
        and not (run.replica and run.replica.service_id in serving)
    ]
    return [*serving.values(), *mounting]


def cleanup_time(volume: VolumeRecord, used_by: Sequence[str]) -> datetime | None:
    """Return when `auto_cleanup_duration` deletes a volume, unless it is used before then."""
    seconds = volume.spec.auto_cleanup_duration
    if not isinstance(seconds, int) or volume.adopted or volume.phase != "active" or used_by:
        return None
    return (volume.last_used_at or volume.created_at) + timedelta(seconds=seconds)


def changed_keys(before: VolumeSpec, after: VolumeSpec) -> list[str]:
    return [key for key in VolumeSpec.model_fields if getattr(before, key) != getattr(after, key)]


def change_problem(volume: VolumeRecord, spec: VolumeSpec, stack: str | None) -> str | None:
    """Say why a volume that is on record cannot be declared like this."""
    if volume.stack != stack and (volume.stack or volume.left_by != stack):
        owned_by = f"the Pulumi stack {volume.stack}" if volume.stack else "`gpufleet apply`"
        return f"Volume {volume.name} belongs to {owned_by}. Choose another name, or just mount it."
    if volume.phase == "deleting":
        return f"Volume {volume.name} is being deleted. Run `gpufleet reconcile` to finish that."
    fixed = [key for key in changed_keys(volume.spec, spec) if key not in _CHANGEABLE]
    if fixed and not is_empty_record(volume):
        return (
            f"The `{fixed[0]}` of volume {volume.name} cannot change, as replacing it would lose its data. "
            f"Choose another name, or run `gpufleet volume delete {volume.name}` first."
        )
    return None


def is_empty_record(volume: VolumeRecord) -> bool:
    """Whether it is certain that no disk stands behind a record."""
    return volume.ordered_at is None and volume.disk_id is None


def cost_since(volume: VolumeRecord, since: datetime, now: datetime) -> float:
    start = max(volume.billed_from or now, since)
    return volume.price * max(0.0, ((volume.ended_at or now) - start) / timedelta(hours=1))


def ignored_in_volume(spec: VolumeSpec) -> list[str]:
    """Return a warning for each field that has no effect."""
    warnings = []
    if spec.adopts:
        unused = [key for key in ("size", "tags", "storage_class_name") if getattr(spec, key)]
        unused += ["access_modes"] if "access_modes" in spec.model_fields_set else []
        warnings = [f"`{key}` has no effect: an adopted volume is left as it is." for key in unused]
    elif spec.tags and spec.backend != "azure":
        warnings.append(f"`tags` has no effect on volumes on {spec.backend}.")
    return warnings
