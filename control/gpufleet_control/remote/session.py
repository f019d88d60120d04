"""The client's side of a call: what it sends in place of records, plans and folders."""

import inspect
import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from gpufleet.bundles.keeping import keep, kept_here, prune
from gpufleet.bundles.packing import Bundle, Packed, pack
from gpufleet.bundles.progress import Meter, size_text
from gpufleet.bundles.unsent import unsent_files
from gpufleet.errors import GpufleetError
from gpufleet.hosts.transfer import Parcel
from gpufleet.records.run import RunRecord
from gpufleet.spec.containers import RunBase
from gpufleet.store.project import Home, Store
from gpufleet.store.servers import only_there
from gpufleet_control.changes import Change, Request
from gpufleet_control.remote.connection import Connection
from gpufleet_control.remote.operations import CHANGES, Operation, decode_change, each_in, operations
from gpufleet_control.remote.wire import Approval, Planned, RunReference, Submission, encode
from gpufleet_control.teams.uploads import BATCH_BYTES, BATCH_CHUNKS, require_size

_PROXIED = re.compile(r"http://[^/]+(/proxy/(?:services|models)/.*)")


class Session:
    def __init__(self, connection: Connection, home: Home, satchel: Store) -> None:
        self.connection, self.home = connection, home
        self.satchel = satchel
        """What this machine keeps for the project: an SSH key, packed files and the runs that have aliases."""
        self._bundles: dict[str, Bundle] = {}
        self._tickets: list[tuple[Change, str]] = []

    def method(self, operation: Operation) -> Callable[..., Any]:
        def call(*positional: Any, **named: Any) -> Any:
            _, *given = inspect.signature(operation.method).bind(None, *positional, **named).arguments.items()
            values = self._values(operation, dict(given))
            if operation.streams:
                return values
            (result,) = values
            return result

        return call

    def call(self, path: str, **arguments: Any) -> Any:
        return self.method(operations()[path])(**arguments)

    def upload(self, parcel: Parcel) -> str:
        """Send what the server lacks of a parcel, and return its manifest's digest."""
        require_size(parcel.sizes, parcel.manifest)
        lacking = self.call("uploads/begin", manifest=parcel.read(parcel.manifest))
        meter, done = Meter(self.connection.say, "Uploading files"), 0
        total = sum(parcel.sizes[digest] for digest in lacking)
        for batch in _batches(parcel, lacking):
            self.call("uploads/add", chunks=batch)
            meter(done := done + sum(map(len, batch)), total)
        self.connection.say(f"Uploaded {size_text(total)}" if total else "The server has the files already")
        return parcel.manifest

    def _values(self, operation: Operation, arguments: dict[str, Any]) -> Generator[Any, None, None]:
        sent = encode({name: each_in(value, self._sent) for name, value in arguments.items()}, reveal=True)
        body, key = json.dumps(sent).encode(), "item" if operation.streams else "result"
        if len(body) > operation.terms.megabytes * 2**20:
            raise GpufleetError(f"That is more than the {operation.terms.megabytes} MB that a server takes.")
        with closing(self.connection.frames(operation.path, body)) as frames:
            for frame in filter(lambda frame: key in frame, frames):
                try:
                    value = each_in(
                        getattr(operation.reply.model_validate(_rebased(frame, self.connection.url)), key),
                        self._received,
                    )
                except (ValidationError, KeyError):
                    raise GpufleetError(
                        f"The answer of {self.connection.url} cannot be read. Use the server's version of gpufleet."
                    ) from None
                yield value

    def _sent(self, value: Any) -> Any:
        if isinstance(value, RunRecord):
            return RunReference(id=value.id, version=value.service.version if value.service else None)
        if isinstance(value, Request):
            return Submission(spec=value.spec.to_stored(), packed=self._packed(value))
        return self._approval(value) if type(value) in CHANGES.values() else value

    def _received(self, value: Any) -> Any:
        if not isinstance(value, Planned):
            return value
        change = decode_change(value.kind, value.change)
        self._tickets.append((change, value.ticket))
        return change

    def _packed(self, request: Request) -> Packed:
        if not isinstance(request.spec, RunBase):
            return Packed()
        bundle = pack(request.spec, request.folder)
        packed = Packed(warnings=tuple(unsent_files(request.spec, request.folder, bundle)))
        if bundle is None:
            return packed
        self._bundles[bundle.id] = bundle
        return replace(packed, id=bundle.id, files=bundle.files, bytes=bundle.bytes)

    def _approval(self, change: Any) -> Approval:
        ticket = next((ticket for planned, ticket in self._tickets if planned is change), None)
        if ticket is None:
            raise GpufleetError("A server applies only what this Project's `plan` has returned, unchanged.")
        planned: Bundle | None = getattr(change, "bundle", None)
        if planned is None or change.problem:
            return Approval(ticket=ticket)
        bundle = self._bundles[planned.id.partition("-")[0]]  # The server has added whose it is.
        keep(self.satchel, bundle, self.connection.say)
        manifest = self.upload(kept_here(self.satchel, bundle.id))
        prune(self.satchel)
        return Approval(ticket=ticket, manifest=manifest)


class OverHttp:
    """The base of the HTTP form of `Project` and of its parts. What is not served ends up here."""

    session: Session

    def __getattr__(self, name: str) -> Any:
        if name not in ("store", "context"):
            raise AttributeError(name)
        raise only_there(self.session.connection.project, self.session.connection.url)


def _rebased(fields: Any, url: str, key: str = "") -> Any:
    """A server does not know by which name, or through which TLS proxy, its services are reached."""
    if isinstance(fields, dict):
        return {name: _rebased(item, url, name) for name, item in fields.items()}
    if isinstance(fields, list):
        return [_rebased(item, url) for item in fields]
    proxied = key in ("url", "model_url") and isinstance(fields, str) and _PROXIED.fullmatch(fields)
    return url + proxied[1] if proxied else fields


def _batches(parcel: Parcel, digests: list[str]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for digest in digests:
        if size + parcel.sizes[digest] > BATCH_BYTES or len(batch) == BATCH_CHUNKS:
            yield batch
            batch, size = [], 0
        batch.append(parcel.read(digest))
        size += parcel.sizes[digest]
    if batch:
        yield batch
