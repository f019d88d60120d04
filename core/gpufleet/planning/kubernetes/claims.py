"""The claim behind a volume, and which claims a run's pods mount."""

from collections.abc import Sequence

from gpufleet.planning.demand import Demand
from gpufleet.planning.kubernetes.objects import Object, own_metadata
from gpufleet.planning.mounts import slots_of
from gpufleet.records.kubernetes import KUBERNETES, ClaimMount, Namespace
from gpufleet.records.volume import VolumeRecord

MARK = "gpufleet/mark"
VOLUME_LABEL = "gpufleet/volume"


def namespace_of(region: str, namespaces: Sequence[Namespace]) -> Namespace | None:
    return next((each for each in namespaces if region in ("", each.context)), None)


def claim_manifest(volume: VolumeRecord, namespace: Namespace) -> Object:
    spec = volume.spec
    claim = {"accessModes": spec.access_modes, "resources": {"requests": {"storage": f"{spec.whole_gb}Gi"}}}
    metadata = own_metadata(volume.disk_name, namespace, {VOLUME_LABEL: volume.id})
    metadata["annotations"][MARK] = volume.mark
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": claim | ({"storageClassName": spec.storage_class_name} if spec.storage_class_name else {}),
    }


def claim_mounts(
    demand: Demand, namespace: Namespace, namespaces: Sequence[Namespace]
) -> list[ClaimMount] | str:
    """Return what each pod mounts in one of the project's namespaces, or why it cannot have its volumes there."""
    here = {
        option.volume.name: option
        for option in demand.volumes
        if option.volume.backend == KUBERNETES and namespace_of(option.volume.region, namespaces) == namespace
    }
    mounts = []
    for slot in slots_of(demand.task):
        options = [here[name] for name in slot.names if name in here]
        if not options:
            return f"volume {slot.names[0]} is not in {namespace.context}"
        # Other runs are no obstacle, as a claim may be shared.
        volume = next((o.volume for o in options if o.volume.phase not in ("failed", "deleting")), None)
        if volume is None:
            return f"volume {options[0].volume.name} {options[0].obstacle}"
        if slot.rank == 0:
            claim = volume.disk_id or volume.disk_name
            mounts.append(ClaimMount(claim=claim, path=slot.path, read_only=volume.spec.read_only))
    return mounts
