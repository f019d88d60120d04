"""`project.uploads`: how a server's client sends files, a manifest first and then the chunks that are new."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from gpufleet.agent.transfer.blobs import DIGEST, digest_of
from gpufleet.agent.transfer.manifest import CHUNK_BYTES, chunk_sizes, decode
from gpufleet.agent.wire import AgentError
from gpufleet.bundles import keeping
from gpufleet.bundles.progress import size_text
from gpufleet.errors import GpufleetError, is_full
from gpufleet.hosts.transfer import Parcel
from gpufleet.store.project import Store
from gpufleet_control.api import Api, served

MAX_BYTES = 20 * 2**30
MANIFEST_BYTES = 48 * 2**20
BATCH_BYTES = 4 * CHUNK_BYTES
BATCH_CHUNKS = 5000


class Uploads(Api):
    @served("member", megabytes=65)
    def begin(self, manifest: bytes) -> list[str]:
        """Take the manifest of some files, and return the digests of the chunks that the server lacks."""
        digest = digest_of(manifest)
        sizes = _chunks_of(manifest)
        require_size({**sizes, digest: len(manifest)}, digest)
        with _with_room():
            # Under a name, its chunks are not pruned while the rest arrives.
            keeping.name_manifest(self.store, _name(digest), manifest)
        return keeping.lacking(self.store, sizes)

    @served("member", megabytes=24)
    def add(self, chunks: list[bytes]) -> None:
        """Take chunks of files. The server works out their digests itself."""
        if len(chunks) > BATCH_CHUNKS or any(len(chunk) > CHUNK_BYTES for chunk in chunks):
            raise GpufleetError(
                f"Send up to {BATCH_CHUNKS} chunks at once, of up to {size_text(CHUNK_BYTES)}."
            )
        with _with_room():
            keeping.add_chunks(self.store, chunks)


def uploaded(store: Store, manifest: str) -> Parcel:
    """Return an upload that is complete."""
    if not DIGEST.fullmatch(manifest):
        raise GpufleetError("A manifest is named by its SHA-256 digest.")
    parcel = keeping.kept_here(store, _name(manifest))
    if keeping.lacking(store, parcel.sizes):
        raise GpufleetError("Some of the files have not been uploaded. Try again.")
    return parcel


def require_size(sizes: Mapping[str, int], manifest: str) -> None:
    advice = "List some in .gpufleetignore, or have the job fetch them."
    if sizes[manifest] > MANIFEST_BYTES:
        limit = size_text(MANIFEST_BYTES)
        raise GpufleetError(f"There are too many files for a server: their list is above {limit}. {advice}")
    if (total := sum(sizes.values())) > MAX_BYTES:
        raise GpufleetError(
            f"A server takes {size_text(MAX_BYTES)} of files, not {size_text(total)}. {advice}"
        )


def _name(manifest: str) -> str:
    return f"upload-{manifest}"


def _chunks_of(manifest: bytes) -> dict[str, int]:
    with suppress(AgentError):
        sizes = chunk_sizes(decode(manifest))
        if all(map(DIGEST.fullmatch, sizes)):
            return sizes
    raise GpufleetError("That is not a manifest of files. Use the server's version of gpufleet.")


@contextmanager
def _with_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise
        raise GpufleetError("The server has no room for the files. Tell its admin.") from None
