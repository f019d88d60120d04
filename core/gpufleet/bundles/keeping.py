"""Bundles in the project's store, from where runs get them however the originals change."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpufleet.agent.transfer.blobs import Blobs, digest_of
from gpufleet.agent.transfer.manifest import (
    CHUNK_BYTES,
    FILE,
    Entry,
    Tree,
    chunk_sizes,
    decode,
    encode,
    job_trees,
)
from gpufleet.agent.wire import AgentError
from gpufleet.bundles.cache import drop_unused
from gpufleet.bundles.git import GitFailed
from gpufleet.bundles.history import git_folder
from gpufleet.bundles.packing import Bundle, Source
from gpufleet.bundles.progress import Meter, size_text
from gpufleet.bundles.shared import SharedBundles
from gpufleet.errors import GpufleetError, is_full
from gpufleet.hosts.transfer import Parcel
from gpufleet.store.files import names_in, write_file
from gpufleet.store.locks import LockHeld, Locks
from gpufleet.store.project import RECORDS, Store

SPARE_BYTES = 2 * 2**30
"""What no run needs is kept up to this size, so that the next submission need not copy it again."""
UNCLAIMED_SECONDS = 2 * 3600
"""A Pulumi program records its run only once a machine has booted."""
REMEMBERED_REPOS = 100
_LOCK = "the store's bundles"


def keep(store: Store, bundle: Bundle, say: Callable[[str], None] = lambda _: None) -> None:
    if bundle.packed:
        return  # Its client has uploaded it.
    blobs, meter, done = _blobs(store), Meter(say, "Packing files"), 0
    total = bundle.bytes
    try:
        with _locks(store).hold(_LOCK, say=say):
            for source in bundle.sources:
                for size in _copy(source, blobs):
                    meter(done := done + size, total)
            trees = [_with_history(store, source, bundle.single_branch) for source in bundle.sources]
            write_file(_folder(store) / "ids" / bundle.id, blobs.add(encode(trees)).encode())
    except OSError as error:
        if not is_full(error):
            raise
        raise GpufleetError(
            f"There is no room in {store.folder} for a copy of the run's files ({size_text(total)}). "
            "Free some space, or list some in .gpufleetignore."
        ) from None
    share(store, bundle.id, say)


def share(store: Store, bundle_id: str, say: Callable[[str], None] = lambda _: None) -> None:
    """Give the team, if there is one, a bundle that has been kept on this machine."""
    if store.bucket:
        SharedBundles(store).upload(bundle_id, kept_here(store, bundle_id), say)


def kept(store: Store, bundle_id: str, *, with_build: bool = False) -> Parcel:
    """What an image is built from is left out unless it is asked for."""
    whole = _whole(store, bundle_id)
    trees = decode(whole.read(whole.manifest))
    if with_build or job_trees(trees) == trees:
        return whole
    content = encode(job_trees(trees))
    manifest = digest_of(content)
    return _parcel(manifest, lambda digest: content if digest == manifest else whole.read(digest))


def _whole(store: Store, bundle_id: str) -> Parcel:
    if store.bucket is None:
        return kept_here(store, bundle_id)
    shared, blobs = SharedBundles(store), _blobs(store)

    def read(digest: str) -> bytes:
        with suppress(AgentError):
            return blobs.read(digest)
        return shared.read(digest)

    return _parcel(shared.manifest(bundle_id), read)


def kept_here(store: Store, bundle_id: str) -> Parcel:
    blobs = _blobs(store)

    def read(digest: str) -> bytes:
        try:
            return blobs.read(digest)
        except AgentError as error:
            raise GpufleetError(str(error)) from None

    try:
        manifest = (_folder(store) / "ids" / bundle_id).read_text()
    except FileNotFoundError:
        raise GpufleetError(f"The run's files are no longer in {_folder(store)}. Apply again.") from None
    return _parcel(manifest, read)


def _parcel(manifest: str, read: Callable[[str], bytes]) -> Parcel:
    content = read(manifest)
    return Parcel(manifest, {manifest: len(content), **chunk_sizes(decode(content))}, read)


def name_manifest(store: Store, bundle_id: str, manifest: bytes) -> None:
    """Keep a bundle that was packed elsewhere. Its chunks come through `add_chunks`."""
    with _locks(store).hold(_LOCK):
        write_file(_folder(store) / "ids" / bundle_id, _blobs(store).add(manifest).encode())


def lacking(store: Store, sizes: Mapping[str, int]) -> list[str]:
    blobs = _blobs(store)
    return [digest for digest, size in sizes.items() if not blobs.touch(digest, size)]


def add_chunks(store: Store, chunks: Iterable[bytes]) -> None:
    blobs = _blobs(store)
    for chunk in chunks:
        blobs.add(chunk)


def prune(store: Store, spare_bytes: int = SPARE_BYTES, unclaimed_seconds: float = UNCLAIMED_SECONDS) -> None:
    """Drop the bundles that no live run needs. It does next to nothing while there are none."""
    if store.bucket:
        SharedBundles(store).prune(_claimed(store))
    ids = _folder(store) / "ids"
    if not names_in(ids, ""):
        return
    with suppress(LockHeld), _locks(store).hold(_LOCK, wait_seconds=0):
        claimed, now = _claimed(store), time.time()
        unclaimed = [ids / name for name in names_in(ids, "") if name not in claimed]
        expired = [file for file in unclaimed if now - file.stat().st_mtime >= unclaimed_seconds]
        if not expired:
            return
        for file in expired:
            file.unlink()
        needed: set[str] = set()
        for name in names_in(ids, ""):
            with suppress(GpufleetError):
                needed.update(kept_here(store, name).sizes)
        _blobs(store).evict(needed, spare_bytes)
        drop_unused(_folder(store) / "histories", REMEMBERED_REPOS)


def straight_from(root: Path, tree: Tree) -> Parcel:
    """Return a parcel that reads the originals, for a copy that is sent at once."""
    content = encode([tree])
    manifest = digest_of(content)
    places = {digest: (entry, index) for entry in tree.entries for index, digest in enumerate(entry.chunks)}

    def read(digest: str) -> bytes:
        return content if digest == manifest else _read_chunk(root, *places[digest])

    return Parcel(manifest, {manifest: len(content), **chunk_sizes([tree])}, read)


def _claimed(store: Store) -> set[str | None]:
    """A service needs its files also while it has no replica, and those of the version that it may go back to."""
    versions = [v for service in store.services.all() for v in (service.version, service.fallback) if v]
    return {version.bundle for version in versions} | {run.bundle for run in store.runs.live.all()}


def _copy(source: Source, blobs: Blobs) -> Iterator[int]:
    for entry in source.tree.entries:
        for index, (digest, size) in enumerate(entry.sized_chunks()):
            if not blobs.touch(digest, size):
                blobs.add(_read_chunk(source.root, entry, index))
            yield size


def _read_chunk(root: Path, entry: Entry, index: int) -> bytes:
    with suppress(FileNotFoundError, IsADirectoryError), (root / entry.name).open("rb") as file:
        file.seek(index * CHUNK_BYTES)
        chunk = file.read(min(CHUNK_BYTES, entry.size - index * CHUNK_BYTES))
        if digest_of(chunk) == entry.chunks[index]:
            return chunk
    raise GpufleetError(f"{root / entry.name} changed while it was being sent. Try again.")


def _with_history(store: Store, source: Source, single_branch: bool) -> Tree:
    if source.head is None:
        return source.tree
    blobs = _blobs(store)

    def add(name: str, path: Path) -> Entry:
        with path.open("rb") as file:
            chunks = tuple(map(blobs.add, iter(partial(file.read, CHUNK_BYTES), b"")))
            return Entry(name, FILE, 0o644, file.tell(), chunks)

    try:
        entries = git_folder(source.head, single_branch, _folder(store) / "histories", blobs, add)
    except GitFailed as error:
        raise GpufleetError(
            f"Git cannot pack the history of {source.head.git.folder}: {error}. "
            "To send the folder without it, list it under `files`."
        ) from None
    return source.tree._replace(entries=[*source.tree.entries, *entries])


def _folder(store: Store) -> Path:
    """In a shared project it is only this member's cache."""
    return store.folder / RECORDS / "bundles"


def _locks(store: Store) -> Locks:
    return store.own_locks if store.bucket else store.locks


def _blobs(store: Store) -> Blobs:
    return Blobs(str(_folder(store) / "blobs"))
