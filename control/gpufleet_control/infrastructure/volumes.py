"""A project's volumes: planning, applying, listing and deleting them. Each of the CLI's has a stack."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.planning.volumes import cleanup_time, ignored_in_volume, users
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.volumes import VolumeSpec
from gpufleet.store.project import Store
from gpufleet_control.api import Api, served
from gpufleet_control.changes import VolumeChange
from gpufleet_control.reports.listings import current
from gpufleet_control.stacks.engine import hold_stack
from gpufleet_providers.steps import volumes as steps
from gpufleet_providers.steps.collecting import collect_run
from gpufleet_providers.steps.context import Context


def volume_stack(name: str) -> str:
    return f"volume.{name}"


@dataclass(frozen=True)
class VolumeListing:
    volume: VolumeRecord
    instance: str | None
    """The instance that it is attached to."""
    used_by: list[str]
    """The runs that mount it, or wait to."""
    cleanup_at: datetime | None


def plan_change(store: Store, spec: VolumeSpec) -> VolumeChange:
    if spec.name is None:
        raise GpufleetError("A volume needs a `name`, by which runs mount it.")
    plan = steps.plan_volume(store, spec)
    warnings = [*ignored_in_volume(spec), *plan.warnings]
    return VolumeChange(spec.name, spec, plan.action, plan.volume, plan.changed_keys, warnings)


class Volumes(Api):
    @served("member")
    def apply(self, change: VolumeChange) -> None:
        """Create, adopt or update a volume as it was planned."""
        if change.action != "none":
            with hold_stack(self.context, volume_stack(change.name)) as stack:
                stack.up(partial(_program, change.volume))

    @served("viewer")
    def all(self) -> list[VolumeListing]:
        """Return the volumes, and what uses each."""
        return self._listings(self.store.volumes.live.all())

    @served("viewer")
    def get(self, name: str) -> VolumeListing:
        """Return one volume."""
        return self._listings([self._require(name)])[0]

    @served("member")
    def delete(self, name: str, volume_id: str | None = None, *, force: bool = False) -> None:
        """Delete a volume and its data, or only forget an adopted one. `volume_id` is the id that was confirmed."""
        volume = self._require(name)
        if volume_id not in (None, volume.id):
            raise GpufleetError(f"Volume {name} has been made anew since you were asked, so it was kept.")
        if volume.stack and not force:
            raise GpufleetError(
                f"Volume {name} belongs to the Pulumi stack {volume.stack}. Remove it from that stack first, "
                "or pass --force if the stack is lost."
            )
        for run in self.store.runs.live.all():
            if any(name in names for names in run.volumes):
                collect_run(self.context, run)
        steps.delete(self.context, volume)
        # The volume is gone whatever Pulumi says, and reconcile tidies what is left.
        with suppress(GpufleetError):
            remove_stack(self.context, name)

    def _require(self, name: str) -> VolumeRecord:
        if volume := self.store.volumes.live.get(name):
            return volume
        raise GpufleetError(
            f"Project {self.store.project} has no volume named {name}. `gpufleet volume` lists them."
        )

    def _listings(self, volumes: Sequence[VolumeRecord]) -> list[VolumeListing]:
        runs = [current(self.context, run).run for run in self.store.runs.live.all() if run.volumes]
        unfinished, services = [run for run in runs if not run.finished], self.store.services.all()
        listings = []
        for volume in volumes:
            held, names = volume.attachment, users(volume.name, unfinished, services)
            instance = held.instance if held and self.store.instances.live.get(held.instance_id) else None
            listings.append(VolumeListing(volume, instance, names, cleanup_time(volume, names)))
        return listings


def remove_stack(context: Context, name: str) -> None:
    with hold_stack(context, volume_stack(name), wait=False) as stack:
        if context.store.volumes.live.get(name) is None:
            stack.remove()


def _program(volume: VolumeRecord) -> None:
    from pulumi_gpufleet.volume import Volume

    Volume(volume.name, _record=volume)
