"""The SSH aliases of the runs under way, in one file for all of a home's projects."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.hosts.ssh_command import hops
from gpufleet.records.base import Value
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.files import names_in, private_folder, write_file
from gpufleet.store.locks import Locks
from gpufleet.store.project import Home, Store
from gpufleet_control.access.mirrors import mirrors, satchels_home
from gpufleet_control.access.user_config import UserConfig


@dataclass(frozen=True)
class _Destination:
    """A job, or with `instance` its machine."""

    store: Store
    run: RunRecord
    rank: int
    instance: InstanceRecord | None = None
    names: list[str] = field(default_factory=list)
    """The best first."""
    login: str | None = None
    """Set for a job behind a server."""


class _Seen(Value):
    runs: list[RunRecord] = []
    instances: list[InstanceRecord] = []


def sync_aliases(home: Home) -> dict[tuple[str, int], str]:
    """Make the file match the records. Returns the best alias of each job, by run id and rank."""
    config = UserConfig(home)
    destinations = _named_destinations(home, config)
    if _stale(config, destinations):
        with Locks(config.aliases_file.parent / "locks").hold("the SSH aliases"):
            destinations = _named_destinations(home, config)
            _write(home, config, destinations)
    return {(d.run.id, d.rank): d.names[0] for d in destinations if d.instance is None}


def tend_aliases(home: Home) -> None:
    """Do the same in passing, for a command that must not fail over it."""
    with suppress(GpufleetError, OSError):
        sync_aliases(home)


def retire_aliases(store: Store, runs: Iterable[RunRecord]) -> None:
    """Note the runs that a host has reported as ended, which their records tell only once they are collected."""
    live = set(store.runs.live.keys())
    with suppress(OSError):
        for run in runs:
            if run.finished and run.id in live:
                (private_folder(_ended_folder(store.home)) / run.id).touch()


def _ended_folder(home: Home) -> Path:
    return home.path / "ssh" / "ended"


def _named_destinations(home: Home, config: UserConfig) -> list[_Destination]:
    stores = [Store(home, path.name) for path in (home.path / "projects").glob("[!.]*/")]
    ended = set(names_in(_ended_folder(home), ""))
    seen = {store: _under_way(store) for store in stores}
    runs = [(store, run) for store in stores for run in seen[store].runs]
    for collected in ended - {run.id for _, run in runs}:
        (_ended_folder(home) / collected).unlink(missing_ok=True)
    runs = [(store, run) for store, run in runs if run.id not in ended]
    mirrored = list(mirrors(home))
    logins = {job: login for _, mirror in mirrored for job, login in mirror.logins.items()}
    own = {run.id for _, run in runs}  # The server may be this home's own.
    served = [(store, run) for store, mirror in mirrored for run in mirror.runs if run.id not in own | ended]
    if not (runs or served):
        return []
    runs.sort(key=lambda pair: pair[1].submitted_at)
    instances = {instance.id: instance for store in stores for instance in seen[store].instances}
    jobs = [_Destination(store, run, rank) for store, run in runs for rank in range(len(run.jobs))]
    behind_servers = [
        _Destination(store, run, rank, login=logins[job.id])
        for store, run in served
        for rank, job in enumerate(run.jobs)
    ]
    hosts = [
        _Destination(job.store, job.run, job.rank, instance)
        for job in jobs
        if (instance := instances.get(job.run.jobs[job.rank].instance_id or "")) and instance.target
    ]
    # An alias with the name of a fleet's host would take gpufleet's own connections to it.
    taken = {hop.hostname.lower() for i in instances.values() if i.target for hop in hops(i.target)}
    _give_names([*jobs, *hosts, *behind_servers], lambda name: name not in taken and not config.knows(name))
    return [*jobs, *hosts, *behind_servers]


def _under_way(store: Store) -> _Seen:
    """A bucket that this command has not needed is not asked: no project is to wait for another's network."""
    file = store.folder / "last-seen.json"
    before = file.read_bytes() if store.bucket and file.exists() else b"{}"
    if store.bucket and not store.bucket.in_use:
        with suppress(ValueError):
            return _Seen.model_validate_json(before)
        return _Seen()
    runs = [run.but(notes=[]) for run in store.runs.live.all() if not run.finished]
    seen = _Seen(runs=runs, instances=store.instances.live.all() if runs else [])
    if store.bucket and (content := seen.model_dump_json().encode()) != before:
        write_file(file, content)
    return seen


def _give_names(destinations: list[_Destination], is_free: Callable[[str], bool]) -> None:
    given: set[str] = set()
    for each in destinations:
        stems = [*([each.run.name] if each.rank == 0 else []), each.run.jobs[each.rank].name]
        wanted = [f"{stem}-host" if each.instance else stem for stem in stems]
        short = [name for name in wanted if name not in given and is_free(name)]
        given.update(short)
        # The one with the id is always there, and never means another run.
        unique = f"{wanted[0]}.{each.run.id[:8]}"
        each.names.extend([*short, unique] if wanted[0] in short else [unique, *short])


def _heading(config: UserConfig, destinations: list[_Destination]) -> bytes:
    facts = [(d.run.id, d.rank, d.names, d.run.jobs[d.rank].instance_id, d.login) for d in destinations]
    digest = hashlib.sha256(repr([facts, sys.executable, config.aliases_file]).encode()).hexdigest()[:16]
    return f"# Written by gpufleet whenever a run starts or ends, so edits are lost. {digest}\n".encode()


def _stale(config: UserConfig, destinations: list[_Destination]) -> bool:
    try:
        return not config.aliases_file.read_bytes().startswith(_heading(config, destinations))
    except FileNotFoundError:
        return bool(destinations)


def _write(home: Home, config: UserConfig, destinations: list[_Destination]) -> None:
    from gpufleet_control.access.stanzas import Stanzas

    stanzas = Stanzas()
    heading, text = _heading(config, destinations), ""
    for each in destinations:
        try:
            if each.instance is None:
                text += "\n" + stanzas.for_job(each.names, each.store, each.run, each.rank, home, each.login)
            else:
                text += "\n" + stanzas.for_host(each.names, each.store, each.instance)
        except (GpufleetError, OSError, subprocess.SubprocessError) as error:
            # The other runs still get theirs, and without the digest the next command tries again.
            heading = b""
            text += f"\n# {each.names[0]} is left out: {' '.join(str(error).split())}\n"
    write_file(config.aliases_file, heading + os.fsencode(text))
    live = {each.run.id for each in destinations}
    for pins in (each.path / "ssh" / "known_hosts" for each in (home, satchels_home(home))):
        for name in names_in(pins, ""):
            if name.rpartition(".")[0] not in live:
                (pins / name).unlink(missing_ok=True)
