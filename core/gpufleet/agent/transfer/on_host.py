"""The files of a job that runs as plain processes."""

from __future__ import annotations

import os
from typing import Collection, Iterable, Iterator

from ..paths import is_within
from ..private_files import drafting
from ..runtime import JobFailed
from . import tar_stream
from .laying import Item, Say
from .manifest import FILE, FOLDER, LINK, Entry, Tree
from .view import View


def origin_of(path: str) -> str | None:
    try:
        found = os.stat(os.path.dirname(os.path.realpath(path)))
    except OSError:
        return None
    # An editor replaces the file that it saves, so it is the folder above that has a lasting identity.
    return f"{os.uname()[1]} {found.st_dev} {found.st_ino} {os.path.realpath(path)}"


class HostGround:
    def __init__(self, view: View, covered: Collection[str] = ()) -> None:
        """Through the `covered` mounts, the host's own files will show too."""
        self.view = view
        self._covered = covered

    def kind(self, path: str) -> str | None:
        for layer in self._layers(path):
            if os.path.exists(layer):
                return FOLDER if os.path.isdir(layer) else FILE
        return None

    def holds_files(self, path: str, tree: Tree) -> bool:
        for layer in self._layers(path):
            for parent, folders, files in os.walk(layer):
                links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
                if any(
                    path + os.path.join(parent, name)[len(layer) :] not in self.view.mounts
                    for name in files + links
                ):
                    return True
        return False

    def is_origin(self, path: str, tree: Tree) -> bool:
        return tree.origin is not None and origin_of(self.view.on_host(path)) == tree.origin

    def adoptable(self, path: str) -> bool:
        return False

    def write(self, items: Iterable[Item]) -> None:
        checked = None
        for path, entry, content in items:
            destination = self.view.on_host(path)
            try:
                if entry.kind == LINK or os.path.dirname(destination) != checked:
                    self._check_way(path)
                    self._make_folder(os.path.dirname(destination), 0o755)
                checked = None if entry.kind == LINK else os.path.dirname(destination)
                if entry.kind == FOLDER:
                    self._make_folder(destination, entry.mode)
                else:
                    self._replace(destination, entry, content)
            except OSError as error:
                raise JobFailed("executor_error", f"{path} could not be written: {error.strerror}.") from None

    def read(self, path: str, note: Say) -> Iterator[bytes] | None:
        source = self.view.on_host(path)
        return tar_stream.of_path(source, note) if os.path.isdir(source) or os.path.isfile(source) else None

    def _layers(self, path: str) -> list[str]:
        return [self.view.on_host(path), *([path] if self.view.mount_of(path) in self._covered else [])]

    def _check_way(self, path: str) -> None:
        mount = self.view.mount_of(path)
        if mount and mount != path:
            parent = os.path.realpath(os.path.dirname(self.view.on_host(path)))
            if not is_within(parent, os.path.realpath(self.view.mounts[mount])):
                raise OSError(0, "a link on the way leads out of the job's folders")

    def _make_folder(self, path: str, mode: int) -> None:
        if not os.path.isdir(path):
            self._make_folder(os.path.dirname(path), 0o755)
            os.mkdir(path)
            os.chmod(path, mode)
            self._hand_over(path)

    def _replace(self, path: str, entry: Entry, content: Iterable[bytes]) -> None:
        """Renaming never writes through a link, and a running job never sees half a file."""
        with drafting(path) as draft:
            if entry.kind == LINK:
                os.symlink(entry.link, draft)
            else:
                with open(draft, "xb") as file:
                    os.fchmod(file.fileno(), entry.mode)
                    file.writelines(content)
            self._hand_over(draft)

    def _hand_over(self, path: str) -> None:
        if self.view.uid != os.getuid():
            os.lchown(path, self.view.uid, self.view.gid)
