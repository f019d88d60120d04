"""A cluster's nodes, from the API's objects."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpufleet.agent.protocol import Gpu
from gpufleet.offers import Shape
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.kubernetes.objects import Object, has_ended
from gpufleet.planning.kubernetes.vendors import RESOURCES, Card, card_of

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
ARCH = "kubernetes.io/arch"
ARCHITECTURES = {"x86": "amd64", "arm": "arm64"}
GIB = 2**30

_QUANTITY = re.compile(r"([+-]?[\d.]+(?:[eE][+-]?\d+)?)([a-zA-Z]*)")
_FACTORS = {
    **{unit: 1000.0**power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", start=1)},
}


@dataclass(frozen=True)
class Node:
    name: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, float]
    taken: Mapping[str, float]
    """What its pods have asked for."""
    vendor: str | None
    card: Card
    problem: str | None
    """Why it takes no pod of ours."""
    taints: Sequence[str] = ()

    @property
    def shape(self) -> Shape:
        return Shape(
            cpus=round(self.allocatable.get("cpu", 0)),
            memory_gb=round(self.allocatable.get("memory", 0) / GIB, 1),
            disk_gb=round(self.allocatable.get("ephemeral-storage", 0) / GIB, 1),
            arch="arm" if self.labels.get(ARCH) == "arm64" else "x86",
            gpu_count=int(self.allocatable[RESOURCES[self.vendor]]) if self.vendor else 0,
            gpu_vendor=self.vendor,
            gpu_name=self.card.name or (RESOURCES[self.vendor] if self.vendor else None),
            gpu_memory_gb=self.card.memory_gb,
        )

    @property
    def capacity(self) -> Capacity:
        """As for this machine, a job gets just the GPUs that it asks for, and no blocks."""
        shape, card = self.shape, self.card
        kind = (self.vendor or "", shape.gpu_name or "", card.memory_gb)
        gpus = tuple(
            Gpu(str(n), *kind, compute_capability=card.compute_capability, partition=card.partition)
            for n in range(shape.gpu_count)
        )
        return Capacity("local", shape.cpus, shape.memory_gb, shape.disk_gb, shape.arch, gpus)

    def room(self, requests: Mapping[str, float], *, now: bool) -> int:
        """Return for how many such pods it has room: now, or if it were empty."""
        left = {
            key: self.allocatable.get(key, 0) - (self.taken.get(key, 0) if now else 0)
            for key in ("pods", *requests)
        }
        return max(0, min(int(left[key] / each) for key, each in {"pods": 1, **requests}.items() if each))


def quantity(text: object) -> float:
    match = _QUANTITY.fullmatch(str(text))
    return float(match[1]) * _FACTORS.get(match[2], 0) if match else 0.0


def read_nodes(nodes: Sequence[Object], pods: Sequence[Object]) -> list[Node]:
    taken: dict[str, dict[str, float]] = {}
    for pod in pods:
        if not has_ended(pod):
            total = taken.setdefault(pod["spec"].get("nodeName", ""), defaultdict(float))
            total["pods"] += 1
            for container in pod["spec"]["containers"]:
                for key, amount in container.get("resources", {}).get("requests", {}).items():
                    total[key] += quantity(amount)
    return [_node(node, taken.get(node["metadata"]["name"], {})) for node in nodes]


def _node(node: Object, taken: Mapping[str, float]) -> Node:
    labels = node["metadata"].get("labels", {})
    allocatable = {key: quantity(text) for key, text in node["status"].get("allocatable", {}).items()}
    vendor = next((vendor for vendor, key in RESOURCES.items() if allocatable.get(key)), None)
    card = card_of(vendor, labels) if vendor else Card()
    return Node(
        node["metadata"]["name"], labels, allocatable, taken, vendor, card, _problem(node), _taints(node)
    )


def _problem(node: Object) -> str | None:
    conditions = {each["type"]: each["status"] for each in node["status"].get("conditions", [])}
    if conditions.get("Ready") != "True":
        return "is not ready"
    if node["spec"].get("unschedulable"):
        return "is cordoned"
    return next((f"has the taint {key}" for key in _taints(node) if key not in RESOURCES.values()), None)


def _taints(node: Object) -> list[str]:
    return [taint["key"] for taint in node["spec"].get("taints", []) if taint["effect"] != "PreferNoSchedule"]
