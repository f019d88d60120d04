"""Storage in an S3-compatible bucket."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from gpufleet.store.bucket_client import BucketClient
from gpufleet.store.leases import Leases
from gpufleet.store.storage import Entry, Item

AT_ONCE = 16

_STAMP_SECONDS = 5


class Bucket:
    """One process's connection to a project's bucket. No request is made until one is needed."""

    poll_seconds = 2.0

    def __init__(self, label: str, connect: Callable[[], BucketClient]) -> None:
        self.label = label
        self.leases = Leases(lambda: self.client)
        self.known: dict[str, dict[str, Item]] = {}
        """For each folder, what `read_all` last saw, which it need not fetch again."""
        self._connect = connect
        self._client: BucketClient | None = None

    @property
    def client(self) -> BucketClient:
        self._client = self._client or self._connect()
        return self._client

    @property
    def in_use(self) -> bool:
        return self._client is not None

    @property
    def root(self) -> "BucketFolder":
        return BucketFolder(self, "")


@dataclass(frozen=True)
class BucketFolder:
    """It changes nothing for a process that has lost a lock."""

    bucket: Bucket
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.bucket.label}/{self.path}"

    def __truediv__(self, name: str) -> "BucketFolder":
        return replace(self, path=self._key(name))

    def names(self, suffix: str = "") -> list[str]:
        return [name.removesuffix(suffix) for name in self._versions(suffix)]

    def entries(self) -> list[Entry]:
        found = self.bucket.client.listing(self.path, deep=True)
        return sorted(Entry(e.key.removeprefix(self._key("")), e.size, e.modified_at) for e in found)

    def size(self, name: str) -> int | None:
        found = self.bucket.client.head(self._key(name))
        return found.size if found else None

    def read(self, name: str) -> Item | None:
        return self.bucket.client.read(self._key(name))

    def read_many(self, names: Sequence[str]) -> Iterator[Item | None]:
        # The first comes alone, as it is often the only one that is looked at.
        yield from map(self.read, names[:1])
        for start in range(1, len(names), AT_ONCE):
            with ThreadPoolExecutor(AT_ONCE) as pool:
                batch = list(pool.map(self.read, names[start : start + AT_ONCE]))
            yield from batch

    def read_all(self, suffix: str) -> dict[str, bytes]:
        versions, before = self._versions(suffix), self.bucket.known.get(self.path, {})
        items = {name: item for name, item in before.items() if versions.get(name) == item.version}
        wanted = [name for name in versions if name not in items]
        items |= {name: item for name, item in zip(wanted, self.read_many(wanted), strict=True) if item}
        self.bucket.known[self.path] = items
        return {name.removesuffix(suffix): items[name].content for name in versions if name in items}

    def stream(self, name: str, start: int = 0) -> Iterator[bytes]:
        return self.bucket.client.stream(self._key(name), start)

    def write(self, name: str, content: bytes, *, over: str | None = None) -> None:
        self._writer().put(self._key(name), content, over)

    def write_stream(self, name: str, chunks: Iterable[bytes]) -> None:
        self._writer().put_stream(self._key(name), chunks)

    def remove(self, name: str) -> None:
        self._writer().delete(self._key(name))

    def clear(self) -> None:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(self.remove, [entry.name for entry in self.entries()]))

    def stamp(self) -> object:
        # Asking whether anything has changed costs as much as reading it.
        return time.time() // _STAMP_SECONDS

    def _versions(self, suffix: str) -> dict[str, str]:
        listed = self.bucket.client.listing(self.path, deep=False)
        found = {each.key.rpartition("/")[2]: each.version for each in listed if each.key != self.path}
        names = [name for name in found if name.endswith(suffix) and not name.startswith(".")]
        return {name: found[name] for name in sorted(names, key=lambda name: name.removesuffix(suffix))}

    def _writer(self) -> BucketClient:
        self.bucket.leases.check()
        return self.bucket.client

    def _key(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name
