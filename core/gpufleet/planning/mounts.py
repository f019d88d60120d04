"""Which volumes a run mounts, and where that lets it go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.errors import GpufleetError
from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.interpolation import interpolate
from gpufleet.spec.mounts import VolumeMount
from gpufleet.spec.runs import JobSpec, ServiceSpec, TaskSpec

_IN_NO_ZONE = "is in no zone, so only a machine without `availability_zones` can mount it"


@dataclass(frozen=True)
class Slot:
    """One mount of one node."""

    rank: int
    path: str
    names: tuple[str, ...]
    """Any one of these will do, the first for preference."""


@dataclass(frozen=True)
class VolumeOption:
    volume: VolumeRecord
    obstacle: str | None = None
    """Why it cannot be had now, to follow its name."""


def slots_of(spec: JobSpec) -> list[Slot]:
    mounts = [mount for mount in spec.volumes if isinstance(mount, VolumeMount)]
    return [
        Slot(rank, mount.path, tuple(_for_rank(name, rank) for name in mount.name))
        for rank in range(spec.total_nodes if isinstance(spec, TaskSpec) else 1)
        for mount in mounts
    ]


def _for_rank(name: str, rank: int) -> str:
    return interpolate(name, {"dstack": {"node_rank": str(rank), "job_num": str(rank)}})


def check_mounts(spec: JobSpec, volumes: Mapping[str, VolumeRecord]) -> None:
    """Raise if a run could never have its volumes, however long it waited."""
    slots = slots_of(spec)
    names = list(dict.fromkeys(name for slot in slots for name in slot.names))
    if missing := [name for name in names if name not in volumes]:
        raise GpufleetError(
            f"There is no volume named {missing[0]!r}. Apply a `type: volume` file for it first, "
            "or, to mount a folder of the host, give a path that starts with /."
        )
    # Whether nodes may share a claim is up to its access modes, which the cluster enforces.
    if not slots or all(volumes[name].backend == "kubernetes" for name in names):
        return
    if isinstance(spec, ServiceSpec):
        most = (
            sum(group.replicas.max or 0 for group in spec.groups) if spec.groups else spec.replicas.max or 0
        )
        if most * len(slots) > len(names):
            raise GpufleetError(
                f"A volume has one job at a time, so {most} replicas cannot share {', '.join(names)}. "
                "Give the mount a list of names with one for each replica."
            )
    options = [VolumeOption(volumes[name]) for name in names]
    if any(match(slots, options, o.volume.backend, o.volume.region) for o in options):
        return
    if _distinct_choices([slot.names for slot in slots]) is None:
        raise GpufleetError(
            f"Each mount of each node needs a volume of its own, so {len(slots)} cannot share "
            f"{', '.join(names)}. Nodes can name theirs like data-${{{{ dstack.node_rank }}}}."
        )
    places = ", ".join(f"{name} is on {volumes[name].place}" for name in names)
    raise GpufleetError(f"A run's volumes must be in one region of one backend, but {places}.")


def match(
    slots: Sequence[Slot], options: Iterable[VolumeOption], backend: str, region: str
) -> list[VolumeRecord] | None:
    """Return a different free volume of one region for each slot, or None if there are not enough."""
    free = {o.volume.name: o.volume for o in options if not o.obstacle and _is_in(o.volume, backend, region)}
    names = _distinct_choices([[name for name in slot.names if name in free] for slot in slots])
    return None if names is None else [free[name] for name in names]


def location_problem(
    spec: JobSpec, options: Sequence[VolumeOption], backend: str, region: str, *, zonal: bool = False
) -> str | None:
    """Say why a machine in this place could not mount a run's volumes. A `zonal` one is tied to one zone of it."""
    slots = slots_of(spec)
    if zonal:
        # Whether an adopted one is in that zone is left to the cloud.
        options = [o if o.volume.adopted else VolumeOption(o.volume, _IN_NO_ZONE) for o in options]
    if not slots or match(slots, options, backend, region) is not None:
        return None
    for option in options:
        if option.obstacle and _is_in(option.volume, backend, region):
            return f"cannot have volume {option.volume.name}, which {option.obstacle}"
    elsewhere = [o.volume for o in options if not _is_in(o.volume, backend, region)]
    return (
        f"is not on {elsewhere[0].place}, where volume {elsewhere[0].name} is"
        if elsewhere
        else "cannot have its volumes, which do not all exist"
    )


def unavailable(spec: JobSpec, options: Sequence[VolumeOption]) -> list[str]:
    """Say what keeps a run from its volumes wherever it goes. Empty if some place would do."""
    slots = slots_of(spec)
    if not slots or any(match(slots, options, o.volume.backend, o.volume.region) for o in options):
        return []
    reasons = [f"volume {o.volume.name} {o.obstacle}" for o in options if o.obstacle]
    return reasons or ["its volumes do not all exist"]


def _is_in(volume: VolumeRecord, backend: str, region: str) -> bool:
    return (volume.backend, volume.region.lower()) == (backend, region.lower())


def _distinct_choices(choices: Sequence[Sequence[str]]) -> list[str] | None:
    """Pick one name from each list, none twice. An earlier pick gives way where it has another."""
    owners: dict[str, int] = {}

    def seat(position: int, tried: set[str]) -> bool:
        for name in sorted(choices[position], key=lambda name: name in owners):
            if name not in tried:
                tried.add(name)
                if name not in owners or seat(owners[name], tried):
                    owners[name] = position
                    return True
        return False

    if not all(seat(position, set()) for position in range(len(choices))):
        return None
    return sorted(owners, key=owners.__getitem__)
