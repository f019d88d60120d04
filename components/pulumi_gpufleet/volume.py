from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import pulumi
from pulumi import Output, ResourceOptions

from gpufleet.errors import GpufleetError
from gpufleet.planning.volumes import ignored_in_volume
from gpufleet.records.kubernetes import KUBERNETES
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.loading import parse_configuration
from gpufleet.spec.volumes import VolumeSpec
from gpufleet_providers.steps.volumes import provide, record
from gpufleet_providers.volume import Disk, VolumeLease
from pulumi_gpufleet.arguments import Duration
from pulumi_gpufleet.component import Component
from pulumi_gpufleet.kubernetes import declare_claim
from pulumi_gpufleet.scope import plain_errors


class VolumeArgs(TypedDict, total=False):
    backend: str
    region: str
    size: int | str
    volume_id: str
    auto_cleanup_duration: Duration
    tags: Mapping[str, str]
    claim_name: str
    storage_class_name: str
    access_modes: Sequence[str]
    read_only: bool


class Volume(Component):
    """Storage that outlives runs and machines. Runs declared after it mount it by name.

    The keyword arguments are the keys of `type: volume`; or pass a `spec` that was read from a file. A volume
    that leaves its stack is kept, unless an earlier update has confirmed its deletion with `delete_data=True`.
    """

    volume_id: Output[str]
    """The backend's id for it."""
    monthly_price: Output[float]

    _why_not_retained = "`delete_data` asks for the opposite"

    def __init__(
        self,
        name: str,
        spec: VolumeSpec | None = None,
        opts: ResourceOptions | None = None,
        *,
        delete_data: bool = False,
        _record: VolumeRecord | None = None,
        **fields: Unpack[VolumeArgs],
    ) -> None:
        super().__init__("gpufleet:index:Volume", name, opts if delete_data else _kept(opts), kind="volume")
        scope = self._scope
        with plain_errors():
            # The CLI has planned it already.
            self.record = _record or self._plan(self._written("volume", spec, fields))
        lease = VolumeLease(scope.project, self.record, delete_data, ResourceOptions(parent=self))
        is_own_claim = self.record.backend == KUBERNETES and not self.record.adopted
        claims = [declare_claim(self.record, lease.volume, self)] if is_own_claim else []
        disk = Disk(scope.project, self.record, lease, ResourceOptions(parent=self, depends_on=claims))
        scope.volumes[name], scope.disks[name] = self.record, disk
        self.volume_id = disk.disk_id
        self.monthly_price = Output.from_input(self.record.monthly_price)
        self.register_outputs({"volume_id": self.volume_id, "monthly_price": self.monthly_price})

    def _plan(self, written: Mapping[str, object]) -> VolumeRecord:
        scope = self._scope
        spec = parse_configuration(written)
        assert isinstance(spec, VolumeSpec)
        if self._protected and isinstance(spec.auto_cleanup_duration, int):
            raise GpufleetError(
                f"Volume {self.name} is protected, and `auto_cleanup_duration` would delete it. Remove one."
            )
        leases = (
            VolumeRecord.model_validate_json(o["volume"]) for o in scope.state.outputs_of("VolumeLease")
        )
        remembered = next((volume for volume in leases if volume.name == self.name), None)
        plan = scope.plan_volume(spec, remembered)
        self._warn(*ignored_in_volume(spec), *plan.warnings)
        if plan.action == "create":
            pulumi.log.info(f"{'Adopts' if plan.volume.adopted else 'Creates'} {plan.volume.label}.", self)
        unrecorded = scope.context.store.volumes.current(plan.volume) is None
        if unrecorded and remembered and remembered.id == plan.volume.id and not scope.preview:
            # Only the stack knows of it, and its resources would see nothing to do.
            return provide(scope.context, record(scope.context, plan.volume))
        return plan.volume


def _kept(opts: ResourceOptions | None) -> ResourceOptions | None:
    """Deleting the lease keeps the data and hands the volume to the CLI, so Pulumi must not skip that."""
    retained = opts and opts.retain_on_delete
    return ResourceOptions.merge(opts, ResourceOptions(retain_on_delete=False)) if retained else opts
