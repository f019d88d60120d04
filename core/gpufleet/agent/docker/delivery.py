"""Small files for a container, as the tar file that the engine takes."""

from __future__ import annotations

import io
import posixpath
import tarfile
import time

from .engine import Engine


class Delivery:
    def __init__(self) -> None:
        self._content = io.BytesIO()
        self._archive = tarfile.TarFile(fileobj=self._content, mode="w")

    def add(
        self, path: str, content: str | bytes | None, mode: int = 0o644, uid: int = 0, gid: int = 0
    ) -> None:
        """No content makes a folder."""
        member = tarfile.TarInfo(posixpath.normpath(path).lstrip("/"))
        data = content.encode() if isinstance(content, str) else content or b""
        member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
        member.mode, member.uid, member.gid = mode, uid, gid
        member.size, member.mtime = len(data), int(time.time())
        self._archive.addfile(member, io.BytesIO(data))

    def link(self, path: str, target: str) -> None:
        member = tarfile.TarInfo(path.lstrip("/"))
        member.type, member.linkname = tarfile.SYMTYPE, target
        self._archive.addfile(member)

    def send(self, engine: Engine, container: str) -> None:
        self._archive.close()
        engine.call("PUT", f"/containers/{container}/archive", self._content.getvalue(), path="/")
