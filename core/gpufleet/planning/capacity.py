"""Which part of a machine a request for resources would take."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Literal

from gpufleet.agent.protocol import Claim, Gpu
from gpufleet.offers import Shape
from gpufleet.records.instance import InstanceRecord
from gpufleet.spec.resources import Resources

TOLERANCE = 0.1
"""Linux reports less memory and disk than were sold, so measured sizes may fall short by this much."""

_ROUNDING = 1e-6

Blocks = int | Literal["auto"]


@dataclass(frozen=True)
class Misfit:
    reason: str
    busy: bool = False
    """It would fit if other jobs were out of the way."""


@dataclass(frozen=True)
class Portion:
    """What a request would take of a machine, whoever else is on it."""

    blocks: int = 0
    gpu_count: int = 0
    suitable: tuple[int, ...] = ()
    """The positions of the GPUs that would do."""
    spare_cpus: int = 0
    whole_host: bool = False


@dataclass(frozen=True)
class Capacity:
    kind: Literal["offer", "rented", "owned", "local"]
    cpus: int
    memory_gb: float
    disk_gb: float
    arch: str
    gpus: tuple[Gpu, ...]
    blocks: Blocks = 1

    @classmethod
    def of_shape(cls, shape: Shape, blocks: Blocks = 1) -> "Capacity":
        gpus = tuple(
            Gpu(str(n), shape.gpu_vendor or "", shape.gpu_name or "", shape.gpu_memory_gb)
            for n in range(shape.gpu_count)
        )
        return cls("offer", shape.cpus, shape.memory_gb, shape.disk_gb, shape.arch, gpus, blocks)

    @classmethod
    def of_instance(cls, instance: InstanceRecord) -> "Capacity | None":
        found = instance.inventory
        if instance.offer:
            sold = cls.of_shape(instance.offer.shape)
            gpus = tuple(found.gpus) if found else sold.gpus
            return cls("rented", sold.cpus, sold.memory_gb, sold.disk_gb, sold.arch, gpus, instance.blocks)
        if found is None:
            return None
        sizes = (found.cpus, found.memory_gb, found.disk_gb, found.arch, tuple(found.gpus), instance.blocks)
        return cls("owned" if instance.target else "local", *sizes)

    @cached_property
    def model(self) -> Hashable:
        """The same for machines that differ only in which GPUs they have, and so give the same portions."""
        gpus = tuple((g.vendor, g.name, g.memory_gb, g.compute_capability, g.partition) for g in self.gpus)
        return (self.kind, self.cpus, self.memory_gb, self.disk_gb, self.arch, gpus, self.blocks)

    @property
    def paid_for(self) -> bool:
        return self.kind in ("offer", "rented")

    @property
    def block_count(self) -> int:
        if self.kind == "local":
            return len(self.gpus) or 1
        return (len(self.gpus) or self.cpus) if self.blocks == "auto" else self.blocks

    @property
    def blocks_problem(self) -> str | None:
        count, what = (len(self.gpus), "GPUs") if self.gpus else (self.cpus, "CPUs")
        return (
            f"`blocks: {self.blocks}` does not divide its {count} {what}"
            if count % self.block_count
            else None
        )

    def describe_gpus(self) -> str:
        names = [f"{gpu.name}/{gpu.partition}" if gpu.partition else gpu.name for gpu in self.gpus]
        sizes = [f":{gpu.memory_gb:.0f}GB" if gpu.memory_gb else "" for gpu in self.gpus]
        kinds = Counter(name + size for name, size in zip(names, sizes, strict=True))
        return ", ".join(f"{kind}:{count}" for kind, count in kinds.items()) or "no GPU"


def wants_gpu(resources: Resources) -> bool:
    return bool(resources.gpu and resources.gpu.count.min)


def fit(
    resources: Resources, capacity: Capacity, claims: Collection[Claim] = (), *, whole_host: bool = False
) -> Claim | Misfit:
    """Return the smallest claim that meets the request beside the claims that others hold."""
    return take(portion_of(resources, capacity, whole_host=whole_host), capacity, claims)


def portion_of(resources: Resources, capacity: Capacity, *, whole_host: bool = False) -> Portion | Misfit:
    if whole_host:
        if capacity.kind == "local":
            return Misfit("is this machine, which cannot be a node of a cluster")
        portion = portion_of(resources, replace(capacity, blocks=1))
        if isinstance(portion, Misfit):
            return portion
        return replace(portion, blocks=capacity.block_count, spare_cpus=0, whole_host=True)
    problem = capacity.blocks_problem or _too_small(resources, capacity, 1.0)
    if problem:
        return Misfit(problem)
    if wants_gpu(resources):
        return _portion_of_gpus(resources, capacity)
    if capacity.kind == "local":
        return Portion()
    if capacity.gpus:
        return _portion_of_spare_cpus(resources, capacity)
    total = capacity.block_count
    blocks = next(n for n in range(1, total + 1) if not _too_small(resources, capacity, n / total))
    return _too_large(resources, capacity, blocks / total) or Portion(blocks)


def take(portion: Portion | Misfit, capacity: Capacity, claims: Collection[Claim]) -> Claim | Misfit:
    """Claim a portion from what others have left."""
    if isinstance(portion, Misfit):
        return portion
    # The nodes of a run use their hosts' own network, so two of them cannot share one.
    if portion.whole_host and any(claim.share for claim in claims):
        return Misfit("is busy, and each node needs a whole host", busy=True)
    if portion.spare_cpus:
        spare = capacity.cpus - sum([claim.spare_cpus for claim in claims])
        if portion.spare_cpus > spare:
            return Misfit(f"is busy: {spare} of its {capacity.cpus} CPUs are free", busy=True)
        return Claim(spare_cpus=portion.spare_cpus)
    taken = set() if portion.whole_host else {gpu_id for claim in claims for gpu_id in claim.gpus}
    free = [gpu_id for n in portion.suitable if (gpu_id := capacity.gpus[n].id) not in taken]
    if len(free) < portion.gpu_count:
        why = f"is busy: {len(free)} of its {len(portion.suitable)} suitable GPUs are free"
        return Misfit(why, busy=True)
    gpus = free[: portion.gpu_count]
    return _take_blocks(capacity, portion.blocks, gpus, claims) if portion.blocks else Claim(gpus=gpus)


def take_port(claim: Claim | Misfit, ports: Sequence[int], claims: Collection[Claim]) -> Claim | Misfit:
    """Add to a claim the first of these ports that is free, if there are any to choose from."""
    if isinstance(claim, Misfit) or not ports:
        return claim
    taken = {port for other in claims for port in other.ports}
    free = next((port for port in ports if port not in taken), None)
    return replace(claim, ports=[free]) if free else Misfit(f"has a replica on port {ports[0]}", busy=True)


def whole_machine_problem(resources: Resources, shape: Shape) -> str | None:
    """Say why a machine is not what a fleet's `resources` describe."""
    capacity = Capacity.of_shape(shape)
    claim = fit(resources, capacity)
    if isinstance(claim, Misfit):
        return claim.reason
    if (
        resources.gpu
        and capacity.gpus
        and not resources.gpu.count.contains(len(_suitable(resources, capacity)))
    ):
        return f"has {capacity.describe_gpus()}"
    too_large = _too_large(resources, capacity, 1.0)
    return too_large.reason if too_large else None


def _portion_of_gpus(resources: Resources, capacity: Capacity) -> Portion | Misfit:
    assert resources.gpu is not None
    suitable = _suitable(resources, capacity)
    needed = _gpus_needed(resources, suitable)
    most = resources.gpu.count.max
    if needed > len(suitable) or (most is not None and needed > most):
        return Misfit(f"has {capacity.describe_gpus()}")
    total = capacity.block_count
    per_block = len(capacity.gpus) // total
    blocks = ceil(needed / per_block)
    while capacity.kind != "local" and _too_small(resources, capacity, blocks / total):
        blocks += 1
    count = min(blocks * per_block, len(suitable))
    if not capacity.paid_for:
        # The user's own host costs the same whatever runs on it, so a smaller job may have it.
        count = min(count, most or count)
    elif most is not None and count > most:
        return Misfit(f"has {capacity.describe_gpus()}, in blocks of {per_block}: more than was asked for")
    elif too_large := _too_large(resources, capacity, blocks / total, suitable[:count]):
        return too_large
    ids = {gpu.id for gpu in suitable}
    positions = tuple(n for n, gpu in enumerate(capacity.gpus) if gpu.id in ids)
    return Portion(0 if capacity.kind == "local" else blocks, count, positions)


def _portion_of_spare_cpus(resources: Resources, capacity: Capacity) -> Portion | Misfit:
    if capacity.kind == "offer" and resources.gpu and resources.gpu.count.max == 0:
        return Misfit("has GPUs, and `gpu: 0` rents none")
    if capacity.kind == "offer" and (too_large := _too_large(resources, capacity, 1.0)):
        return too_large
    return Portion(spare_cpus=min(resources.cpu.count.min or 1, capacity.cpus))


def _take_blocks(
    capacity: Capacity, blocks: int, gpus: list[str], claims: Collection[Claim]
) -> Claim | Misfit:
    total = capacity.block_count
    free = int((1 - sum([claim.share for claim in claims]) + _ROUNDING) * total)
    if blocks <= free:
        return Claim(gpus=gpus, share=blocks / total)
    if total == 1:
        return Misfit("is busy (set `blocks` on the fleet to share a host between jobs)", busy=True)
    return Misfit(f"is busy: {free} of its {total} blocks are free, and the job needs {blocks}", busy=True)


def _suitable(resources: Resources, capacity: Capacity) -> list[Gpu]:
    """Return the GPUs that meet the request. One job gets GPUs of one vendor only."""
    by_vendor: dict[str, list[Gpu]] = {}
    for gpu in capacity.gpus:
        if _suits(resources, gpu):
            by_vendor.setdefault(gpu.vendor, []).append(gpu)
    return max(by_vendor.values(), key=len, default=[])


def _suits(resources: Resources, gpu: Gpu) -> bool:
    wanted = resources.gpu
    assert wanted is not None
    if wanted.vendor and wanted.vendor != gpu.vendor:
        return False
    if wanted.name and gpu.name.lower() not in (name.lower() for name in wanted.name):
        return False
    # A part of a card bears the card's name, and passes only where its own memory is asked for.
    if wanted.name and gpu.partition and not wanted.memory:
        return False
    if wanted.memory and (gpu.memory_gb is None or not wanted.memory.contains(round(gpu.memory_gb))):
        return False
    if wanted.compute_capability:
        has = tuple(int(part) for part in gpu.compute_capability.split(".")) if gpu.compute_capability else ()
        return has >= tuple(wanted.compute_capability)
    return True


def _gpus_needed(resources: Resources, suitable: Sequence[Gpu]) -> int:
    assert resources.gpu is not None
    needed = resources.gpu.count.min or 1
    total = resources.gpu.total_memory
    if not (total and total.min and suitable):
        return needed
    each = min(round(gpu.memory_gb or 0) for gpu in suitable)
    return max(needed, ceil(total.min / each)) if each else len(suitable) + 1


def _too_small(resources: Resources, capacity: Capacity, share: float) -> str | None:
    if resources.cpu.arch and resources.cpu.arch != capacity.arch:
        return f"has an {capacity.arch} CPU, not {resources.cpu.arch}"
    slack = 1.0 if capacity.paid_for else 1 - TOLERANCE
    # The implicit minimums choose among offers, but never exclude a host that the user already has.
    binding = {"cpu", "memory", "disk"} if capacity.kind == "offer" else resources.written()
    disk = resources.disk.size.min if resources.disk else None
    for key, has, least, unit in (
        ("cpu", capacity.cpus * share, resources.cpu.count.min, " CPUs"),
        ("memory", capacity.memory_gb * share / slack, resources.memory.min, " GB of memory"),
        ("disk", capacity.disk_gb / slack, disk, " GB of disk"),
    ):
        if key in binding and least and has + _ROUNDING < least:
            shown = has if key == "cpu" else has * slack
            return f"has {shown:.0f}{unit}, and the job needs {least:g}"
    return None


def _too_large(
    resources: Resources, capacity: Capacity, share: float, gpus: Sequence[Gpu] = ()
) -> Misfit | None:
    """Upper bounds keep a job off dearer machines. A larger disk comes with the machine, so it is no bar."""
    if not capacity.paid_for:
        return None
    total = resources.gpu.total_memory if resources.gpu else None
    for has, most, unit in (
        (capacity.cpus * share, resources.cpu.count.max, "CPUs"),
        (capacity.memory_gb * share, resources.memory.max, "GB of memory"),
        (sum(gpu.memory_gb or 0 for gpu in gpus), total.max if total else None, "GB of GPU memory"),
    ):
        if most is not None and has > most + _ROUNDING:
            return Misfit(f"has {has:.0f} {unit}, and the job asks for at most {most:g}")
    return None
