"""The projects that one home knows: its own, those in buckets, and those on servers."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpufleet.errors import GpufleetError
from gpufleet.store import joining
from gpufleet.store.files import private_folder, read_word, write_file
from gpufleet.store.links import MoveGate, ServerLink, is_shared, remove_server_link
from gpufleet.store.project import DEFAULT_PROJECT, Home, Store
from gpufleet.store.servers import server_link
from gpufleet.store.sharing import read_manifest
from gpufleet_control.access.aliases import tend_aliases
from gpufleet_control.access.mirrors import satchel
from gpufleet_control.reports.listings import list_runs
from gpufleet_control.teams import moving
from gpufleet_providers.steps.context import Context, ignore


@dataclass(frozen=True)
class ProjectListing:
    name: str
    kind: Literal["local", "bucket", "server"]
    url: str
    default: bool


class Projects:
    def __init__(self, home: Path | str | None = None, say: Callable[[str], None] = ignore) -> None:
        self.home = Home(home)
        self._say = say

    def all(self) -> list[ProjectListing]:
        """Asks no bucket and no server."""
        return [self.get(name) for name in sorted(self.home.project_names())]

    def get(self, name: str) -> ProjectListing:
        names = self.home.project_names()
        if name not in (*names, DEFAULT_PROJECT):
            raise GpufleetError(f"There is no project {name!r}. Choose from {', '.join(names)}.")
        link = self.home.link(name)
        url = link.url if link else str(self.home.folder_of(name))
        return ProjectListing(name, link.kind if link else "local", url, name == names[0])

    def add_local(self, name: str) -> None:
        if self.home.folder_of(name).exists():
            raise GpufleetError(f"There is a project named {name} already.")
        self._keep_default()
        private_folder(self.home.folder_of(name))

    def add_shared(
        self, name: str | None, url: str, ask_passphrase: Callable[[], str], state_url: str | None = None
    ) -> tuple[str, bool]:
        """Join the project at a URL, or start one if there is none. Returns its name, and whether it is new."""
        client = joining.client_for(url)
        manifest = read_manifest(client)
        self._keep_default()
        if manifest:
            if state_url and state_url != manifest.state_url:
                raise GpufleetError(f"Project {manifest.name} has its state already. Leave out --state.")
            return joining.join(self.home, name, client, manifest, ask_passphrase), False
        if name is None:
            raise GpufleetError(
                f"{client.address} holds no project. Check the URL, or start one with --name."
            )
        joining.found(self.home, name, client, state_url)
        return name, True

    def add_server(self, name: str, url: str, token: str) -> None:
        from gpufleet_control.remote.project import RemoteProject

        link = server_link(url, token)
        me = RemoteProject(name, home=self.home.path, link=link).users.me()
        self._say(f"The server knows you as {me.name}, with the role {me.role}.")
        self._keep_default()
        self.home.save_link(name, link)

    def set_default(self, name: str) -> None:
        write_file(self.home.default_file, self.get(name).name.encode())

    def move(self, name: str | None, url: str) -> None:
        moving.move(Store(self.home, self._not_served(name)), url, self._say)

    def passphrase(self, name: str | None) -> str:
        store = Store(self.home, self._not_served(name))
        if store.link is None:
            raise GpufleetError(f"Project {store.project} is not shared. `gpufleet project move` shares it.")
        return store.keys.passphrase

    def delete(self, name: str) -> None:
        """Forget a project. A bucket or a server keeps all of it; a local one must have nothing under way."""
        folder = self.home.folder_of(name)
        if not folder.is_dir():
            self.get(name)
            raise GpufleetError(f"This home keeps nothing of {name}. Remove it from {self.home.config_file}.")
        if remove_server_link(folder):
            shutil.rmtree(satchel(self.home, name).folder, ignore_errors=True)
            if not any(folder.iterdir()):
                folder.rmdir()
        else:
            self._delete_folder(name, folder)
        if self.home.default_file.exists() and read_word(self.home.default_file) == name:
            self.home.default_file.unlink()
        tend_aliases(self.home)

    def _delete_folder(self, name: str, folder: Path) -> None:
        if any((folder / "guards").glob("*.json")):
            raise GpufleetError(f"Project {name} has a timer. Run `gpufleet teardown uninstall` first.")
        if is_shared(folder):
            _discard(folder)
            return

        def busy(seconds: float) -> None:
            if seconds > 5:
                raise GpufleetError(f"Project {name} is being changed, so it was not deleted.")

        with MoveGate(folder).closed(busy):
            if left := _under_way(Store(self.home, name)):
                raise GpufleetError(f"Project {name} still has {', '.join(left)}. Stop or delete that first.")
            _discard(folder)

    def _not_served(self, name: str | None) -> str:
        name = self.home.choose(name)
        if isinstance(link := self.home.link(name), ServerLink):
            raise GpufleetError(f"Project {name} is on the server {link.url}, which keeps its storage.")
        return name

    def _keep_default(self) -> None:
        """Or a new project could become the default by the order of the names."""
        name = self.home.project_names()[0]
        if name != DEFAULT_PROJECT:
            self.set_default(name)


def _under_way(store: Store) -> list[str]:
    instances = [*store.instances.live.all(), *store.instances.given_up.all()]
    others = [
        name for name in store.checkpoints.stacks() if not name.startswith(("run.", "fleet.", "gateway."))
    ]
    left = [
        *(f"fleet {name}" for name in store.fleets.keys()),  # noqa: SIM118
        *(f"gateway {name}" for name in store.gateways.keys()),  # noqa: SIM118
        *(f"instance {instance.label}" for instance in instances),
        *(f"service {service.name}" for service in store.services.all()),
        *(f"stack {name}" for name in (*others, *store.checkpoints.users_stacks())),
    ]
    return left or [f"run {listing.run.name}" for listing in list_runs(Context(store), finished=0)]


def _discard(folder: Path) -> None:
    """It goes in one step, as half of it could pass for a project with no machines."""
    doomed = folder.with_name(f".deleted-{folder.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed), ignore_errors=True)
