"""Reading Pulumi's state without starting Pulumi. The one module that knows its layout."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet.errors import GpufleetError
from gpufleet.records.instance import InstanceRecord
from gpufleet.store.storage import Folder, Storage

PULUMI_PROJECT = "gpufleet-cli"

_KNOWN_VERSIONS = (3, 4)
_KNOWN_LAYOUT = b"version: 1"


@dataclass(frozen=True)
class StackState:
    resources: tuple[dict[str, Any], ...] = ()
    interrupted: bool = False
    """An update died with operations under way."""

    @classmethod
    def from_export(cls, document: dict[str, Any]) -> "StackState":
        """Read a checkpoint file, or what `pulumi stack export` prints."""
        if document.get("version") not in _KNOWN_VERSIONS:
            raise GpufleetError(
                f"Pulumi's state has version {document.get('version')}, which this gpufleet cannot read. "
                "Upgrade gpufleet."
            )
        latest = document.get("deployment") or document.get("checkpoint", {}).get("latest") or {}
        return cls(tuple(latest.get("resources") or ()), bool(latest.get("pending_operations")))

    def outputs_of(self, kind: str) -> list[dict[str, Any]]:
        """Return the outputs of our dynamic resources of one kind. Secrets are ciphertext."""
        token = f"pulumi-python:dynamic/gpufleet:{kind}"
        return [r.get("outputs") or {} for r in self.resources if r["type"] == token and not r.get("delete")]

    def component(self, token: str, name: str) -> dict[str, Any]:
        return next((r for r in self.resources if r["type"] == token and r["urn"].endswith(f"::{name}")), {})

    def component_outputs(self, token: str, name: str) -> dict[str, Any]:
        return self.component(token, name).get("outputs") or {}

    @property
    def stack_outputs(self) -> dict[str, Any]:
        return (
            next((r for r in self.resources if r["type"] == "pulumi:pulumi:Stack"), {}).get("outputs") or {}
        )

    def instances(self) -> list[InstanceRecord]:
        """Return the latest copy that the state has of each instance's record."""
        outputs = [o for kind in ("Lease", "Machine", "Host") for o in self.outputs_of(kind)]
        records = (InstanceRecord.model_validate_json(o["instance"]) for o in outputs)
        return list({record.id: record for record in records}.values())


@dataclass(frozen=True)
class EngineLock:
    name: str
    pid: int
    """0 if it is not known, or is that of another machine."""

    @property
    def live(self) -> bool:
        import psutil

        # A pid may have been reused.
        try:
            process = psutil.Process(self.pid)
            return bool(process.name() == "pulumi" and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False


class Checkpoints:
    """The CLI's stacks, laid out as in Pulumi's own backend. Of a backend elsewhere, it holds copies."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._root = storage / ".pulumi"
        self._stacks = self._root / "stacks" / PULUMI_PROJECT
        self._locks = self._root / "locks" / "organization"

    @property
    def folder(self) -> Path:
        """Only for state on this machine."""
        assert isinstance(self.storage, Folder)
        return self.storage.path

    def stacks(self) -> list[str]:
        return self._stacks.names(".json")

    def users_stacks(self) -> list[str]:
        """Return the stacks that `gpufleet pulumi` keeps here and that still have resources."""
        folder = self._root / "stacks"
        names = [e.name for e in folder.entries() if e.name.endswith(".json")]
        theirs = [name for name in names if not name.startswith(f"{PULUMI_PROJECT}/")]
        return [
            name.removesuffix(".json")
            for name, item in zip(theirs, folder.read_many(theirs), strict=True)
            if item and StackState.from_export(json.loads(item.content)).resources
        ]

    def read(self, stack: str) -> StackState | None:
        item = self._stacks.read(f"{stack}.json")
        return StackState.from_export(json.loads(item.content)) if item else None

    def add_empty(self, stack: str) -> bool:
        """Write what `pulumi stack init` would. Returns False unless Pulumi has set this backend up in a known way."""
        meta = self._root.read("meta.yaml")
        if meta is None or meta.content.strip() != _KNOWN_LAYOUT:
            return False
        empty = {"version": 3, "checkpoint": {"stack": f"organization/{PULUMI_PROJECT}/{stack}"}}
        # A stack that was removed in a crash may have left the checksum of its last state.
        self._stacks.remove(f"{stack}.json.attrs")
        self._stacks.write(f"{stack}.json", json.dumps(empty).encode())
        return True

    def engine_locks(self, stack: str | None = None) -> list[EngineLock]:
        """Return those of one of the CLI's stacks, or of every stack here, the user's own included."""
        below = f"{PULUMI_PROJECT}/{stack}/" if stack else ""
        folder = self._locks / below.rstrip("/") if stack else self._locks
        names = [below + entry.name for entry in folder.entries() if entry.name.endswith(".json")]
        return [EngineLock(n, self._pid(item.content)) for n in names if (item := self._locks.read(n))]

    def remove_lock(self, lock: EngineLock) -> None:
        self._locks.remove(lock.name)

    def begin_copy(self, stack: str) -> None:
        """Note that a stack in another backend is about to change. Until `end_copy` it counts as locked."""
        self._locks.write(f"{PULUMI_PROJECT}/{stack}/update.json", b"{}")

    def end_copy(self, stack: str, exported: str, *, locked: bool) -> None:
        self._stacks.write(f"{stack}.json", exported.encode())
        if not locked:
            self._locks.remove(f"{PULUMI_PROJECT}/{stack}/update.json")

    def drop_torn_attributes(self, stack: str) -> None:
        """Pulumi rewrites a `.attrs` file in place beside each of its own, and cannot read past an empty one."""
        if not isinstance(self.storage, Folder):
            return
        root = self.folder / ".pulumi"
        for path in [
            *root.glob("*.attrs"),
            *(root / "stacks" / PULUMI_PROJECT).glob(f"{stack}.json*.attrs"),
            *(root / "locks" / "organization" / PULUMI_PROJECT / stack).glob("*.attrs"),
        ]:
            with suppress(FileNotFoundError):
                if path.stat().st_size == 0:
                    path.unlink()

    def remove_leftovers(self, stack: str) -> None:
        """Remove what `pulumi stack rm` leaves behind."""
        for folder in (self._root / "backups", self._root / "history", self._locks):
            (folder / PULUMI_PROJECT / stack).clear()
        for name in self._stacks.names():
            if f"{name}.".startswith(f"{stack}.json."):
                self._stacks.remove(name)

    def _pid(self, content: bytes) -> int:
        try:
            lock = json.loads(content)
        except ValueError:  # A power cut has left it empty.
            return 0
        # A folder is this machine's, whose host name may have changed.
        here = isinstance(self.storage, Folder) or lock.get("hostname") == socket.gethostname()
        return int(lock.get("pid", 0)) if here else 0
