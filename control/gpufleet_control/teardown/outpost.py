"""An outpost: a home on an always-on host, which guards a project's machines without having its records.

It adopts them for one pass at a time and stores none, so nothing here can act on a policy that has changed.
"""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import yaml

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import HostError, HostRefused
from gpufleet.planning.sighting import Sighting
from gpufleet.planning.teardown import due_for_teardown
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord, marked_instance
from gpufleet.store.files import write_file
from gpufleet.store.locks import LockHeld
from gpufleet.store.project import Store
from gpufleet_control.upkeep.reconcile import Report
from gpufleet_providers.clouds.registry import Backend, backend_of, open_backend, supported_backend_names
from gpufleet_providers.steps.briefing import Identity
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.marks import as_listed, as_noted, copy_logs
from gpufleet_providers.steps.machines.returning import terminate

OWNERS_HEAD_START = timedelta(seconds=10)
"""The owner's watcher goes first if it is awake: the two share no lock, and it can collect the logs."""

_AT_ONCE = 32


def is_outpost(store: Store) -> bool:
    return _marker(store).exists()


@contextmanager
def founding(store: Store, identity: Identity) -> Iterator[None]:
    """Make a home the outpost of a project. If the body fails, its earlier credentials are put back."""
    in_use = store.keys.has_id or store.home.config_file.exists()
    if in_use and not (is_outpost(store) and store.keys.project_id == identity.project_id):
        raise GpufleetError(f"{store.home.path} is in use as another home. Give the job a `home` of its own.")
    write_file(_marker(store), b"")
    write_file(store.folder / "keys" / "id", identity.project_id.encode())
    settings = yaml.safe_dump({"projects": [{"name": store.project, "backends": identity.backends}]})
    before = {path: path.read_bytes() for path in _secret_files(store) if path.exists()}
    try:
        for path, text in zip(_secret_files(store), (settings, identity.ssh_key), strict=True):
            write_file(path, text.encode())
        yield
    except BaseException:
        for path in _secret_files(store):
            write_file(path, before[path]) if path in before else path.unlink(missing_ok=True)
        raise


def disarm(store: Store) -> None:
    """Remove an outpost's keys. The logs that it saved may be the only copies, so they stay."""
    for path in _secret_files(store):
        path.unlink(missing_ok=True)


def patrol(context: Context, now: datetime | None = None) -> Report:
    """One pass: save the logs on the project's marked machines, and delete the machines that are due."""
    store, report = context.store, Report()
    # Two passes at once could each count on the other's machine to keep a fleet's minimum.
    with suppress(LockHeld), store.locks.hold("the patrol", wait_seconds=0):
        fleets: dict[str, list[Sighting]] = defaultdict(list)
        for sighting in _adopt_all(context, report):
            fleets[sighting.instance.fleet_key].append(sighting)
        for fleet in fleets.values():
            for sighting in _due(fleet, (now or utc_now()) - OWNERS_HEAD_START):
                try:
                    _retire(context, sighting.instance)
                except GpufleetError as error:
                    report.problems.append(f"{sighting.instance.label} is not confirmed deleted. {error}")
        store.logs.prune()
    return report


def _adopt_all(context: Context, report: Report) -> list[Sighting]:
    store, sightings = context.store, list[Sighting]()
    for name in supported_backend_names(store):
        try:
            backend = open_backend(store, name)
            machines = backend.cloud.machines()
        except GpufleetError as error:
            report.problems.append(f"{name} could not be listed. {error}")
            continue
        ours = [
            as_listed(id_, m) for m in machines if (id_ := marked_instance(m.mark, store.keys.project_id))
        ]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            sightings += filter(None, pool.map(partial(_adopt, context, backend, report), ours))
    return sightings


def _adopt(context: Context, backend: Backend, report: Report, listed: InstanceRecord) -> Sighting | None:
    assert listed.rental is not None
    label = f"{listed.rental.machine_name} ({backend.name})"
    try:
        instance = as_noted(context, backend, listed)
        if instance is None:
            report.warnings.append(f"{label} has no note of its policy yet, so it is left as it is.")
            return None
        status = context.agent(instance).status()
        sighting = Sighting(instance, utc_now(), status)
        copy_logs(context, instance, status)
    except HostError as error:
        report.problems.append(f"{label} did not answer, so it is left as it is. {error}")
        return None
    return sighting


def _due(fleet: list[Sighting], now: datetime) -> list[Sighting]:
    # A note may have missed a change to the fleet's size, so the largest minimum holds.
    keep = max(sighting.instance.policy.keep for sighting in fleet)
    agreed = [
        Sighting(s.instance.but(policy=s.instance.policy.but(keep=keep)), s.at, s.status) for s in fleet
    ]
    # A fenced host is on its way out, by whoever's hand, so no other may count on it.
    unfenced = [s for s in agreed if s.status and not s.status.fenced]
    fenced = [s for s in agreed if s not in unfenced]
    leaving = [s for s in fenced if len(unfenced) >= keep and _is_due_regardless_of_size(s, now)]
    return leaving + due_for_teardown(unfenced, now)


def _is_due_regardless_of_size(sighting: Sighting, now: datetime) -> bool:
    instance = sighting.instance.but(policy=sighting.instance.policy.but(keep=0))
    return bool(due_for_teardown([Sighting(instance, sighting.at, sighting.status)], now))


def _retire(context: Context, instance: InstanceRecord) -> None:
    assert instance.order and instance.rental and instance.rental.machine_id  # noqa: PT018
    agent, idle_seconds = context.agent(instance), instance.policy.least_idle_seconds
    cloud = backend_of(context.store, instance.order).cloud
    try:
        agent.fence(idle_seconds)
        copy_logs(context, instance, agent.status())
        # The owner shares no lock with this pass. It may have taken the host back by now, but cannot after this.
        agent.fence(idle_seconds, final=True)
    except HostRefused:
        return
    terminate(context, cloud, instance.rental.machine_id)
    context.store.known_hosts_file(instance.id).unlink(missing_ok=True)
    context.say(f"{instance.label} was idle, and has been deleted")


def _marker(store: Store) -> Path:
    return store.folder / "outpost"


def _secret_files(store: Store) -> tuple[Path, Path]:
    return store.home.config_file, store.folder / "keys" / "ssh_key"
