"""Persistent volume claims, as the disks behind volumes."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpufleet.hosts.errors import HostError
from gpufleet.planning.kubernetes.claims import MARK, VOLUME_LABEL, claim_manifest, namespace_of
from gpufleet.planning.kubernetes.nodes import GIB, quantity
from gpufleet.planning.kubernetes.objects import UNFINISHED, Object
from gpufleet.records.kubernetes import Namespace
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.volumes import VolumeSpec
from gpufleet.store.project import Store
from gpufleet_providers.clouds.base import CloudError, Refused
from gpufleet_providers.clouds.volumes import Disk
from gpufleet_providers.kubernetes.kubeconfig import read_kubeconfig
from gpufleet_providers.kubernetes.kubectl import Denied, Kubectl, NotFound

_KIND = "persistentvolumeclaims"
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_ACCESS_MODES = ("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod")


class Claims:
    """A volume's `region` is a context. With none, it is in the project's first."""

    def __init__(self, store: Store, region: str = "") -> None:
        self._store, self._region = store, region
        self._namespaces = read_kubeconfig(store).namespaces

    @property
    def account(self) -> str:
        namespace = self._namespace(self._region)
        return f"{namespace.context}/{namespace.name}"

    def monthly_price(self, spec: VolumeSpec) -> float:
        if unknown := [mode for mode in spec.access_modes if mode not in _ACCESS_MODES]:
            raise Refused(f"{unknown[0]!r} is not an access mode. Choose from {', '.join(_ACCESS_MODES)}.")
        # A claim of an unknown class would be accepted, and keep every pod that mounts it waiting.
        with self._calling(spec.region or "") as kubectl, suppress(Denied):
            classes = kubectl.get(kubectl.path("storageclasses", everywhere=True))["items"]
            names = [each["metadata"]["name"] for each in classes]
            if spec.storage_class_name and spec.storage_class_name not in names:
                raise Refused(
                    f"{kubectl.namespace.context} has no storage class {spec.storage_class_name!r}. "
                    f"It has {', '.join(names) or 'none'}."
                )
        return 0.0

    def disks(self, region: str) -> list[Disk]:
        found = []
        for each in [region] if region else ["", *(other.context for other in self._namespaces[1:])]:
            with self._calling(each) as kubectl:
                found += [_disk(claim, each) for claim in kubectl.items(_KIND, labelSelector=VOLUME_LABEL)]
        return found

    def disk(self, disk_id: str, region: str) -> Disk | None:
        with self._calling(region) as kubectl, suppress(NotFound):
            if _NAME.fullmatch(disk_id):
                disk = _disk(kubectl.get(kubectl.path(_KIND, disk_id)), region)
                return replace(disk, machine_id=_mounter(kubectl, disk_id))
        return None

    def create(self, volume: VolumeRecord) -> Disk:
        """The Volume component declares the claim, so this only restores one that has gone before its first use."""
        with self._calling(volume.region) as kubectl:
            claim = claim_manifest(volume, kubectl.namespace)
            kubectl.run("create", "--filename=-", stdin=json.dumps(claim).encode())
        return _disk(claim, volume.region)

    def attach(self, disk: Disk, machine_id: str) -> list[str]:
        raise Refused("A claim can be mounted only on Kubernetes.")

    def detach(self, disk: Disk) -> None:
        """Kubernetes does that when the pod ends."""

    def delete(self, disk: Disk) -> None:
        with self._calling(disk.region) as kubectl:
            kubectl.run("delete", _KIND, disk.id, "--ignore-not-found", "--wait=false")

    def _namespace(self, region: str) -> Namespace:
        namespace = namespace_of(region, self._namespaces)
        if namespace is None:
            known = ", ".join(each.context for each in self._namespaces)
            raise Refused(f"`region` names the context {region!r}, but the kubernetes backend has {known}.")
        return namespace

    @contextmanager
    def _calling(self, region: str) -> Iterator[Kubectl]:
        try:
            yield Kubectl(self._store, self._namespace(region))
        except Denied as error:
            raise Refused(str(error)) from None
        except HostError as error:
            raise CloudError(str(error)) from None


def _mounter(kubectl: Kubectl, claim: str) -> str | None:
    """Kubernetes would accept the deletion of a claim in use, and carry it out when that pod has gone."""
    for pod in kubectl.items("pods", fieldSelector=UNFINISHED):
        claims = [
            each.get("persistentVolumeClaim", {}).get("claimName") for each in pod["spec"].get("volumes", [])
        ]
        if claim in claims and not pod["metadata"].get("deletionTimestamp"):
            return str(pod["metadata"]["name"])
    return None


def _disk(claim: Object, region: str) -> Disk:
    name, size = claim["metadata"]["name"], claim["spec"]["resources"]["requests"]["storage"]
    return Disk(
        name, name, region, quantity(size) / GIB, claim["metadata"].get("annotations", {}).get(MARK, "")
    )
