"""A job's container, as the engine wants it described. Nothing is run here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..accelerators import DockerAccess
from ..cluster import mpi_hostfile
from ..environment import COLUMNS, ROWS, TERMINAL
from ..paths import is_within
from ..protocol import Launch, Mount
from ..shell import command_with_rc_files, is_posix
from .delivery import Delivery
from .layout import Layout

SCRIPT_PATH = "/.gpufleet/script"
HOSTFILE_PATH = "/dstack/mpi/hostfile"
DAEMON_FOLDER = "/var/lib/docker"
GIB = 2**30
MIN_CPUS = 0.01
MIN_MEMORY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Capacity:
    cpus: int
    schedulable_cpus: int
    memory_bytes: int


@dataclass(frozen=True)
class Blueprint:
    launch: Launch
    token: str
    image_id: str
    layout: Layout
    access: DockerAccess
    capacity: Capacity
    visibility: dict[str, str | None]
    """Variables that hide other jobs' GPUs from a privileged container, which has every device."""


def resource_name(token: str) -> str:
    """The name of the job's container, and of its network."""
    return f"gpufleet-{token}"


def start_mark(launch: Launch, token: str) -> str:
    """What the shell prints before it runs the script. Empty if no such shell is used."""
    return f"<{resource_name(token)}>" if launch.script is not None and is_posix(launch.shell) else ""


def container_config(plan: Blueprint, unlimited_memlock: bool) -> dict[str, Any]:
    launch = plan.launch
    config = {
        "Image": plan.image_id,
        "Env": [f"{name}={value}" for name, value in _variables(plan).items()],
        "WorkingDir": plan.layout.working_dir,
        "User": launch.user or "",
        "Labels": {
            "gpufleet.job": launch.job_id,
            "gpufleet.name": launch.name,
            "gpufleet.start-mark": start_mark(launch, plan.token),
        },
        # One terminal for both streams keeps them in order, and makes programs flush each line.
        "Tty": True,
        "OpenStdin": True,
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {**_host_config(plan, unlimited_memlock), **_limits(plan), **_mounts(plan)},
    }
    if launch.docker_daemon and not any(is_within(DAEMON_FOLDER, mount.path) for mount in plan.layout.mounts):
        # The daemon's overlays cannot lie on the container's own. The volume goes with the container.
        config["Volumes"] = {DAEMON_FOLDER: {}}
    if launch.script is not None:
        config["Entrypoint"] = command_with_rc_files(
            launch.shell, SCRIPT_PATH, start_mark(launch, plan.token)
        )
    elif launch.argv:
        config["Entrypoint"] = launch.argv
    return config


def container_files(plan: Blueprint) -> Delivery:
    """Return what to add to the container. A bind mount would fail on an NFS home."""
    files, owner = Delivery(), (plan.layout.uid, plan.layout.gid)
    for folder in plan.layout.new_folders:
        files.add(folder, None, 0o755, *owner)
    files.add(HOSTFILE_PATH, mpi_hostfile(plan.launch), 0o644, *owner)
    if plan.launch.script is not None:
        files.add(SCRIPT_PATH, plan.launch.script + "\n", 0o644, *owner)
    return files


def _variables(plan: Blueprint) -> dict[str, str]:
    return {
        **TERMINAL,
        **{name: value for name, value in plan.visibility.items() if value is not None},
        **plan.access.env,
        **({"HOME": plan.layout.home} if plan.layout.home else {}),
        "DSTACK_WORKING_DIR": plan.layout.working_dir,
        "DSTACK_MPI_HOSTFILE": HOSTFILE_PATH,
        **plan.launch.env,
        # CUDA images say `all`, which NVIDIA's runtime obeys whatever devices were asked for.
        "NVIDIA_VISIBLE_DEVICES": ",".join(plan.access.nvidia_ids) or "void",
        # Docker's init then passes a stop on to the shell's children too, as Ctrl-C would.
        "TINI_KILL_PROCESS_GROUP": "1",
    }


def _host_config(plan: Blueprint, unlimited_memlock: bool) -> dict[str, Any]:
    access = plan.access
    nvidia = {"Driver": "", "DeviceIDs": access.nvidia_ids, "Capabilities": [["gpu"]]}
    return {
        "Init": True,
        "NetworkMode": "host" if plan.launch.shares_network else resource_name(plan.token),
        "CapAdd": ["IPC_LOCK"] if plan.launch.shares_network else [],
        "Privileged": plan.launch.privileged or access.privileged,
        "ConsoleSize": [ROWS, COLUMNS],
        "Devices": [
            {"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rw"}
            for path in access.devices
        ],
        "DeviceRequests": [nvidia] if access.nvidia_ids else [],
        "GroupAdd": [str(gid) for gid in access.group_ids],
        "SecurityOpt": access.security_options,
        "Ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}] if unlimited_memlock else [],
        # Read only after a supervisor has died. The default driver is unbounded and garbles bytes.
        "LogConfig": {"Type": "local", "Config": {"max-size": "32m", "max-file": "2", "compress": "false"}},
    }


def _limits(plan: Blueprint) -> dict[str, int]:
    launch, capacity, share = plan.launch, plan.capacity, plan.launch.claim.share
    limits, memory = {}, capacity.memory_bytes
    if 0 < share < 1:
        cpus = min(max(capacity.cpus * share, MIN_CPUS), capacity.schedulable_cpus)
        memory = max(int(memory * share), MIN_MEMORY_BYTES)
        limits = {"NanoCpus": int(cpus * 1e9), "Memory": memory, "MemorySwap": memory}
    if launch.shm_gb:
        limits["ShmSize"] = int(launch.shm_gb * GIB)
    elif launch.claim.gpus:
        limits["ShmSize"] = memory // 2
    return limits


def _mounts(plan: Blueprint) -> dict[str, Any]:
    mounts = list(plan.layout.mounts)
    mounts += [Mount(path, path) for path in plan.access.mounts if path not in {each.path for each in mounts}]
    # Only `Binds` creates a missing folder on the host, and only `Mounts` takes a colon in a path.
    plain = [mount for mount in mounts if ":" not in mount.host_path + mount.path]
    return {
        "Binds": [f"{mount.host_path}:{mount.path}" for mount in plain],
        "Mounts": [
            {"Type": "bind", "Source": mount.host_path, "Target": mount.path}
            for mount in mounts
            if mount not in plain
        ],
    }
