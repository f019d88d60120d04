"""Everything that one project keeps, under one home.

Every command opens a store, and few use much of it, so most of its parts are imported on use.
"""

from __future__ import annotations

import os
import re
import secrets
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpufleet.errors import GpufleetError
from gpufleet.records.run import RunRecord, login_name
from gpufleet.store.checkpoints import Checkpoints
from gpufleet.store.events import Events
from gpufleet.store.files import names_in, read_word, write_file
from gpufleet.store.instances import Instances
from gpufleet.store.keys import Keys
from gpufleet.store.links import BucketLink, Link, MoveGate, ServerLink, is_shared, read_link, write_link
from gpufleet.store.locks import Locks
from gpufleet.store.logs import Logs
from gpufleet.store.notices import Notices
from gpufleet.store.runs import History, Runs
from gpufleet.store.shelf import Shelf
from gpufleet.store.storage import Folder, Storage
from gpufleet.store.volumes import Volumes

if TYPE_CHECKING:
    from gpufleet.records.declaration import DeclarationRecord
    from gpufleet.records.fleet import FleetRecord
    from gpufleet.records.gateway import GatewayRecord
    from gpufleet.records.guard import GuardRecord
    from gpufleet.records.image import ImageRecord
    from gpufleet.records.member import Role
    from gpufleet.records.preset import PresetRecord
    from gpufleet.records.service import ServiceRecord
    from gpufleet.spec.settings import ProjectSettings
    from gpufleet.store.bucket import Bucket
    from gpufleet.store.chronicle import Chronicle
    from gpufleet.store.members import Members
    from gpufleet.store.metrics import Metrics
    from gpufleet.store.origins import Origin
    from gpufleet.store.secrets import Secrets
    from gpufleet.store.tokens import Tokens

DEFAULT_PROJECT = "main"
STORAGE_VARIABLE = "GPUFLEET_STORAGE"
RECORDS, STATE = "store", "state"

_DSTACK_CONFIG = "~/.dstack/server/config.yml"
_PROJECT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,49}")


class Home:
    def __init__(self, path: Path | str | None = None) -> None:
        chosen = path or os.environ.get("GPUFLEET_HOME")
        self.is_default = not chosen
        try:
            self.path = Path(chosen or "~/.gpufleet").expanduser().absolute()
        except RuntimeError:
            raise GpufleetError(
                "The folder that ~ stands for is unknown. Set GPUFLEET_HOME to a full path."
            ) from None
        self.config_file = self.path / "config.yml"
        self.default_file = self.path / "default-project"

    @cached_property
    def id(self) -> str:
        """Tells this home from those of teammates. It is made on first use."""
        if not (self.path / "id").exists():
            write_file(self.path / "id", secrets.token_hex(6).encode(), replace=False)
        return (self.path / "id").read_text().strip()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead another process to this home."""
        return {} if self.is_default else {"GPUFLEET_HOME": str(self.path)}

    def projects(self) -> list[ProjectSettings]:
        """Read the settings afresh, so that a long-lived process sees a corrected key."""
        from gpufleet.spec.settings import ProjectSettings

        own = _projects_in(self.config_file)
        if not self.is_default or any(project.backends for project in own):
            return own
        try:
            borrowed = {p.name: p.backends for p in _projects_in(Path(_DSTACK_CONFIG).expanduser())}
        except GpufleetError as error:
            raise GpufleetError(
                f"{error}\ndstack's file is read because {self.config_file} names no backend. "
                "Mend it, add a backend there, or set GPUFLEET_HOME."
            ) from error
        merged = [p.model_copy(update={"backends": borrowed.pop(p.name, [])}) for p in own]
        return merged + [ProjectSettings(name=name, backends=backends) for name, backends in borrowed.items()]

    def project_names(self) -> list[str]:
        """Return the projects that are configured or have records, the default first."""
        names = dict.fromkeys([*(p.name for p in self.projects()), *names_in(self.path / "projects", "")])
        chosen = self._chosen_default()
        if chosen == DEFAULT_PROJECT:
            names.setdefault(DEFAULT_PROJECT)
        return sorted(names, key=lambda name: (name != chosen, name != DEFAULT_PROJECT)) or [DEFAULT_PROJECT]

    def _chosen_default(self) -> str | None:
        return read_word(self.default_file) if self.default_file.exists() else None

    def _default_project(self) -> str:
        # One that has records is found without reading the settings.
        likely = self._chosen_default() or DEFAULT_PROJECT
        return likely if likely in names_in(self.path / "projects", "") else self.project_names()[0]

    def folder_of(self, project: str) -> Path:
        if not _PROJECT_NAME.fullmatch(project):
            raise GpufleetError(f"{project!r} is not a project name: use up to 50 letters, digits, - and _.")
        return self.path / "projects" / project

    def link(self, project: str) -> Link | None:
        """Return where a project lives, unless that is here."""
        folder = self.folder_of(project)
        return read_link(folder, ServerLink) or read_link(folder, BucketLink)

    def save_link(self, project: str, link: Link) -> None:
        write_link(self.folder_of(project), link)

    def choose(self, project: str | None = None) -> str:
        """Return the project that is asked for, by name or by variables, or else the default."""
        name = project or os.environ.get("GPUFLEET_PROJECT") or os.environ.get("DSTACK_PROJECT")
        if (
            not (project and self.folder_of(project).is_dir())
            and os.environ.get(STORAGE_VARIABLE, "").strip()
        ):
            from gpufleet.store.joining import join_by_variables

            return join_by_variables(self, name)
        if not name:
            return self._default_project()
        if name != DEFAULT_PROJECT and not self.folder_of(name).is_dir() and name not in self.project_names():
            raise GpufleetError(
                f"There is no project {name!r}. Choose from {', '.join(self.project_names())}, "
                f"or add it with `gpufleet project add`."
            )
        return name

    def open(self, project: str | None = None) -> Store:
        return Store(self, self.choose(project))


class Store:
    """Opening one writes nothing, and asks no bucket.

    What is under `folder` is this machine's own. What is in `records_folder` is shared with the team, if any.
    """

    def __init__(self, home: Home, project: str) -> None:
        self.home = home
        self.project = project
        self.folder = home.folder_of(project)
        self.link = read_link(self.folder, BucketLink)
        self.bucket: Bucket | None = None
        self.origin: Origin | None = None
        self.own_locks = Locks(self.folder / "locks")
        self.records_folder, state, self.locks = (
            self._connect(self.link) if self.link else self._own_storage()
        )
        self.user = login_name()
        """Who acts through this store. A server sets it for each request."""
        self.role: Role = "admin"
        records, locks, origin = self.records_folder, self.locks, self.origin
        self.keys = Keys(self.folder / "keys", given=bool(self.link))
        self.checkpoints = Checkpoints(state)
        self.events = Events(records, locks, lambda: self.user, self._is_announced)
        self.instances = Instances(
            records, locks, lambda *edit: self._chronicle.instance_changed(*edit), origin
        )
        self.runs = Runs(records, locks, lambda *edit: self._chronicle.run_changed(*edit), origin)
        self.volumes = Volumes(records, locks)
        self.logs = Logs(records / "logs")
        self.notices = Notices(
            records / "notices", locks, self.folder / "notices.told" if self.link else None
        )
        self.past_services = History(records / "past-services", RunRecord, locks, origin)
        self.services: Shelf[ServiceRecord] = self._shelf("services", "service:ServiceRecord", origin)
        self.fleets: Shelf[FleetRecord] = self._shelf("fleets", "fleet:FleetRecord")
        self.gateways: Shelf[GatewayRecord] = self._shelf("gateways", "gateway:GatewayRecord")
        self.images: Shelf[ImageRecord] = self._shelf("images", "image:ImageRecord")
        self.presets: Shelf[PresetRecord] = self._shelf("presets", "preset:PresetRecord")
        self.declarations: Shelf[DeclarationRecord] = self._shelf(
            "declarations", "declaration:DeclarationRecord"
        )
        self.guards: Shelf[GuardRecord] = self._own_shelf("guards", "guard:GuardRecord")

    def _connect(self, link: BucketLink) -> tuple[Storage, Storage, Locks]:
        from gpufleet.store.leases import SharedLocks
        from gpufleet.store.origins import Origin
        from gpufleet.store.sharing import bucket_of

        self.bucket, self.origin = bucket_of(self.folder, link), Origin(self.home.id)
        root = self.bucket.root
        return root / RECORDS, root / STATE, SharedLocks(self.folder / "locks", self.bucket.leases)

    def _own_storage(self) -> tuple[Storage, Storage, Locks]:
        gate = MoveGate(self.folder)
        records = Folder(self.folder / RECORDS, gate, self.folder / RECORDS / "ballast")
        return records, Folder(self.folder / STATE, gate), Locks(self.folder / "locks", gate)

    def _shelf(self, name: str, kind: str, origin: Origin | None = None) -> Shelf[Any]:
        return Shelf(self.records_folder / name, f"gpufleet.records.{kind}", self.locks, origin)

    def _own_shelf(self, name: str, kind: str) -> Shelf[Any]:
        return Shelf(self.folder / name, f"gpufleet.records.{kind}", self.own_locks)

    @cached_property
    def _chronicle(self) -> Chronicle:
        from gpufleet.store.chronicle import Chronicle

        return Chronicle(self.events, self.project, self.runs.get)

    @cached_property
    def members(self) -> Members:
        from gpufleet.store.members import Members

        return Members(self._own_shelf("members", "member:MemberRecord"))

    @cached_property
    def tokens(self) -> Tokens:
        from gpufleet.store.tokens import AdminToken, Tokens

        return Tokens(self.folder / "keys", self.members, AdminToken(self.home.path))

    @cached_property
    def secrets(self) -> Secrets:
        from gpufleet.store.secrets import Secrets

        return Secrets(self.records_folder / "secrets", self.keys, self.locks, self.events)

    @cached_property
    def metrics(self) -> Metrics:
        from gpufleet.store.metrics import Metrics

        return Metrics(self._shelf("metrics", "metrics:SampleLog"))

    def remember_history(self, memory: dict[str, Any]) -> None:
        """Read past runs, machines and volumes only once. A long-lived process keeps `memory` between stores."""
        for shelf in (self.runs.past, self.past_services, self.instances.ended, self.volumes.past):
            shelf.memory = memory

    @property
    def poll_seconds(self) -> float:
        """How long to pause between two readings of a record, each of which may be a request."""
        return self.bucket.poll_seconds if self.bucket else 0.2

    @property
    def is_current(self) -> bool:
        """False once the project has been removed from this home, or has moved."""
        return self.folder.is_dir() and is_shared(self.folder) == bool(self.link)

    def settings(self) -> ProjectSettings:
        from gpufleet.spec.settings import ProjectSettings

        found = next((p for p in self.home.projects() if p.name == self.project), None)
        return found or ProjectSettings(name=self.project)

    def known_hosts_file(self, instance_id: str) -> Path:
        return self.folder / "known_hosts" / instance_id

    def _is_announced(self, kind: str) -> bool:
        webhook = self.settings().webhook
        return webhook is not None and webhook.wants(kind)


def _projects_in(path: Path) -> list[ProjectSettings]:
    from gpufleet.spec.settings import load_settings

    return list(load_settings(path).projects) if path.exists() else []
