"""Moving a local project to a bucket.

Until its link is written, in one step, the folder is the project and the bucket has a copy that nobody can join.
From then on the bucket is. So a move can be interrupted anywhere, and is finished by running it again.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.bundles.progress import Meter
from gpufleet.errors import GpufleetError
from gpufleet.store.bucket import AT_ONCE, Bucket, BucketFolder
from gpufleet.store.bucket_client import BucketClient
from gpufleet.store.files import private_folder
from gpufleet.store.joining import check_vacant, claim, client_for, link_to, manifest_of
from gpufleet.store.links import MoveGate
from gpufleet.store.locks import LockHeld
from gpufleet.store.origins import Origin
from gpufleet.store.project import RECORDS, STATE, Store
from gpufleet.store.sharing import read_manifest, write_manifest
from gpufleet.store.shelf import Shelf
from gpufleet.store.storage import CHUNK_BYTES, Entry, Folder
from gpufleet.store.watcher import WATCHER_LOCK
from gpufleet_control.watcher.needs import resume_watching

BACKUP = "before-move"

_QUIET_SECONDS = 2
_PATIENCE_SECONDS = 15 * 60
_WATCHER_SECONDS = 30
_LEFT_BEHIND = ("store/ballast", "store/bundles/histories/", "state/.pulumi/locks/")
_UNCHANGING = ("store/bundles/blobs/", "store/logs/")
"""The bulk of a project. A name there always has the same content, so it is copied while work goes on."""


def move(store: Store, url: str, say: Callable[[str], None]) -> None:
    client = client_for(url)
    if store.link is None:
        _copy_and_switch(store, client, say)
    elif store.link.url != client.address.url:
        raise GpufleetError(f"Project {store.project} is in shared storage already: {store.link.url}.")
    moved = Store(store.home, store.project)
    moved.events.record("project.moved", store.project, f"Moved to {client.address}", once=client.address.url)
    moved.fleets.keys()  # The first contact opens it to teammates.
    for part in (RECORDS, STATE):
        if (store.folder / part).exists() and not (store.folder / BACKUP / part).exists():
            (store.folder / part).rename(private_folder(store.folder / BACKUP) / part)
    # The watcher of the folder ends by itself, and until then none can start for the bucket.
    with suppress(LockHeld), moved.own_locks.hold(WATCHER_LOCK, wait_seconds=_WATCHER_SECONDS):
        pass
    resume_watching(moved)


def _copy_and_switch(store: Store, client: BucketClient, say: Callable[[str], None]) -> None:
    _reserve(store, client)
    source, target = Folder(store.folder), Bucket(str(client.address), lambda: client).root
    _copy(source, target, [e for e in _missing(store.folder, target) if e.name.startswith(_UNCHANGING)], say)
    with MoveGate(store.folder).closed(_waiting(store, say)):
        if live := [lock for lock in store.checkpoints.engine_locks() if lock.live]:
            raise GpufleetError(
                f"Pulumi (process {live[0].pid}) is updating a stack. Move once it has ended."
            )
        _reserve(store, client)
        _copy(source, target, _missing(store.folder, target), say)
        _sign(store, target)
        wanted = {entry.name: entry.size for entry in _entries(store.folder)}
        found = {e.name: e.size for e in target.entries() if e.name.startswith((f"{RECORDS}/", f"{STATE}/"))}
        for name in found.keys() - wanted.keys():  # An earlier try copied what has gone since.
            target.remove(name)
        if lost := wanted.keys() - found.keys():
            raise GpufleetError(f"{target}{min(lost)} did not arrive, so the project stays here. Try again.")
        store.home.save_link(store.project, link_to(client, store.keys, None))


def _reserve(store: Store, client: BucketClient) -> None:
    ours, there = manifest_of(store.keys, store.project).but(complete=False), read_manifest(client)
    if there is None:
        check_vacant(client)
        claim(client, ours)
    elif there.id != ours.id or there.complete:
        raise GpufleetError(f"{client.address} holds the project {there.name}. Choose an empty folder.")
    else:
        write_manifest(client, ours)


def _entries(folder: Path) -> Iterator[Entry]:
    for part in (RECORDS, STATE):
        for entry in Folder(folder / part).entries():
            name = f"{part}/{entry.name}"
            if not (name.startswith(_LEFT_BEHIND) or name.endswith((".attrs", "/ballast"))):
                yield entry._replace(name=name)


def _missing(folder: Path, target: BucketFolder) -> list[Entry]:
    there = {entry.name: entry.size for entry in target.entries() if entry.name.startswith(_UNCHANGING)}
    return [entry for entry in _entries(folder) if there.get(entry.name) != entry.size]


def _copy(source: Folder, target: BucketFolder, entries: list[Entry], say: Callable[[str], None]) -> None:
    def copy(entry: Entry) -> int:
        with suppress(FileNotFoundError):  # It has been pruned meanwhile.
            if entry.size > CHUNK_BYTES:
                target.write_stream(entry.name, source.stream(entry.name))
            else:
                target.write(entry.name, b"".join(source.stream(entry.name)))
        return entry.size

    meter, total, done = Meter(say, "Copying the project"), sum(entry.size for entry in entries), 0
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for size in pool.map(copy, entries):
            meter(done := done + size, total)


def _sign(store: Store, target: BucketFolder) -> None:
    """Say whose machine `local` is, in the records of what is under way."""
    shelves: list[Shelf[Any]] = [store.runs.live, store.instances.live, store.services]
    origin = Origin(store.home.id)
    for shelf in shelves:
        copy = shelf.moved_to(target / RECORDS / shelf.storage.name, origin)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(copy.put, shelf.all()))


def _waiting(store: Store, say: Callable[[str], None]) -> Callable[[float], None]:
    told: list[None] = []

    def waiting(seconds: float) -> None:
        if seconds > _PATIENCE_SECONDS:
            raise GpufleetError(
                f"Project {store.project} is still being changed, so it stays here. Try later."
            )
        if seconds > _QUIET_SECONDS and not told:
            told.append(None)
            say("Waiting for an update that is under way, such as a machine's boot")

    return waiting
