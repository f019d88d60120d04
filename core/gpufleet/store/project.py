"""Everything that one project keeps, under one home."""

import os
import re
import secrets
from functools import cached_property
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.records.declaration import DeclarationRecord
from gpufleet.records.fleet import FleetRecord
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.guard import GuardRecord
from gpufleet.records.image import ImageRecord
from gpufleet.records.member import MemberRecord, Role
from gpufleet.records.metrics import SampleLog
from gpufleet.records.preset import PresetRecord
from gpufleet.records.run import RunRecord, login_name
from gpufleet.records.service import ServiceRecord
from gpufleet.spec.settings import ProjectSettings, load_settings
from gpufleet.store.bucket import POLL_SECONDS, Bucket
from gpufleet.store.checkpoints import Checkpoints
from gpufleet.store.chronicle import Chronicle
from gpufleet.store.events import Events
from gpufleet.store.files import names_in, read_word, write_file
from gpufleet.store.instances import Instances
from gpufleet.store.keys import Keys
from gpufleet.store.leases import SharedLocks
from gpufleet.store.links import BucketLink, Link, MoveGate, ServerLink, is_shared, read_link, write_link
from gpufleet.store.locks import Locks
from gpufleet.store.logs import Logs
from gpufleet.store.members import Members
from gpufleet.store.metrics import Metrics
from gpufleet.store.notices import Notices
from gpufleet.store.origins import Origin
from gpufleet.store.runs import History, Runs
from gpufleet.store.secrets import Secrets
from gpufleet.store.sharing import bucket_of
from gpufleet.store.shelf import Shelf
from gpufleet.store.storage import Folder, Storage
from gpufleet.store.tokens import AdminToken, Tokens
from gpufleet.store.volumes import Volumes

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
        chosen = read_word(self.default_file) if self.default_file.exists() else None
        if chosen == DEFAULT_PROJECT:
            names.setdefault(DEFAULT_PROJECT)
        return sorted(names, key=lambda name: (name != chosen, name != DEFAULT_PROJECT)) or [DEFAULT_PROJECT]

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
            return self.project_names()[0]
        if name != DEFAULT_PROJECT and not self.folder_of(name).is_dir() and name not in self.project_names():
            raise GpufleetError(
                f"There is no project {name!r}. Choose from {', '.join(self.project_names())}, "
                f"or add it with `gpufleet project add`."
            )
        return name

    def open(self, project: str | None = None) -> "Store":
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
        self.bucket: Bucket | None = bucket_of(self.folder, self.link) if self.link else None
        self.origin = Origin(home.id) if self.link else None
        self.own_locks = Locks(self.folder / "locks")
        self.records_folder, state, self.locks = self._storage()
        self.keys = Keys(self.folder / "keys", given=bool(self.link))
        self.checkpoints = Checkpoints(state)
        self.fleets = Shelf(self.records_folder / "fleets", FleetRecord, self.locks)
        self.guards = Shelf(self.folder / "guards", GuardRecord, self.own_locks)
        self.user = login_name()
        """Who acts through this store. A server sets it for each request."""
        self.role: Role = "admin"
        self.events = Events(self.records_folder, self.locks, lambda: self.user, self._is_announced)
        chronicle = Chronicle(self.events, project, lambda run_id: self.runs.get(run_id))
        self.instances = Instances(self.records_folder, self.locks, chronicle.instance_changed, self.origin)
        self.runs: Runs = Runs(self.records_folder, self.locks, chronicle.run_changed, self.origin)
        self.gateways = Shelf(self.records_folder / "gateways", GatewayRecord, self.locks)
        self.services = Shelf(self.records_folder / "services", ServiceRecord, self.locks, self.origin)
        self.past_services = History(
            self.records_folder / "past-services", RunRecord, self.locks, self.origin
        )
        self.members = Members(Shelf(self.folder / "members", MemberRecord, self.own_locks))
        self.tokens = Tokens(self.folder / "keys", self.members, AdminToken(home.path))
        self.volumes = Volumes(self.records_folder, self.locks)
        self.images = Shelf(self.records_folder / "images", ImageRecord, self.locks)
        self.presets = Shelf(self.records_folder / "presets", PresetRecord, self.locks)
        self.declarations = Shelf(self.records_folder / "declarations", DeclarationRecord, self.locks)
        self.logs = Logs(self.records_folder / "logs")
        self.secrets = Secrets(self.records_folder / "secrets", self.keys, self.locks, self.events)
        self.metrics = Metrics(Shelf(self.records_folder / "metrics", SampleLog, self.locks))
        self.notices = Notices(
            self.records_folder / "notices", self.locks, self.folder / "notices.told" if self.link else None
        )

    def _storage(self) -> tuple[Storage, Storage, Locks]:
        if self.bucket:
            root = self.bucket.root
            return root / RECORDS, root / STATE, SharedLocks(self.folder / "locks", self.bucket.leases)
        gate = MoveGate(self.folder)
        records = Folder(self.folder / RECORDS, gate, self.folder / RECORDS / "ballast")
        return records, Folder(self.folder / STATE, gate), Locks(self.folder / "locks", gate)

    def remember_history(self, memory: dict[str, RunRecord]) -> None:
        """Read only those past runs that are not in `memory`, which a long-lived process keeps between stores."""
        self.runs.past.memory = self.past_services.memory = memory

    @property
    def poll_seconds(self) -> float:
        """How long to pause between two readings of a record, each of which may be a request."""
        return POLL_SECONDS if self.bucket else 0.2

    @property
    def is_current(self) -> bool:
        """False once the project has been removed from this home, or has moved."""
        return self.folder.is_dir() and is_shared(self.folder) == bool(self.link)

    def settings(self) -> ProjectSettings:
        found = next((p for p in self.home.projects() if p.name == self.project), None)
        return found or ProjectSettings(name=self.project)

    def known_hosts_file(self, instance_id: str) -> Path:
        return self.folder / "known_hosts" / instance_id

    def _is_announced(self, kind: str) -> bool:
        webhook = self.settings().webhook
        return webhook is not None and webhook.wants(kind)


def _projects_in(path: Path) -> list[ProjectSettings]:
    return list(load_settings(path).projects) if path.exists() else []
