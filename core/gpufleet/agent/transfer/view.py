"""How a job sees files. It is kept in the job's folder, so that any later call can find a path of the job's."""

from __future__ import annotations

import json
import os
import posixpath
from typing import NamedTuple

from ..private_files import replace_file

FILE_NAME = "view"


class View(NamedTuple):
    working_dir: str
    home: str
    uid: int
    gid: int
    mounts: dict[str, str]
    """Paths in the job, and where each is on the host."""
    container: str | None = None
    has_outputs: bool = False
    """Then the container stays until the job is forgotten: a copy could fill the disk, or be cut by a reboot."""

    def resolve(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        return "/" + posixpath.normpath(posixpath.join(self.working_dir, path)).lstrip("/")

    def mount_of(self, path: str) -> str | None:
        """Return the innermost mount that a path is in."""
        while path not in self.mounts:
            if path == "/":
                return None
            path = posixpath.dirname(path)
        return path

    def on_host(self, path: str) -> str:
        mount = self.mount_of(path)
        if mount is None or mount == path:
            return self.mounts.get(path, path)
        return posixpath.join(self.mounts[mount], posixpath.relpath(path, mount))

    def save(self, job_folder: str) -> None:
        replace_file(
            os.path.join(job_folder, FILE_NAME), json.dumps(self._asdict()), durable=self.has_outputs
        )


def load_view(job_folder: str) -> View | None:
    try:
        with open(os.path.join(job_folder, FILE_NAME)) as file:
            return View(**{name: value for name, value in json.load(file).items() if name in View._fields})
    except (FileNotFoundError, ValueError):
        return None
