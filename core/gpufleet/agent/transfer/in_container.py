"""A container's files, through the engine's archive calls. They need nothing of the image, nor that it runs."""

from __future__ import annotations

import base64
import json
import posixpath
import time
from typing import Any, Iterable, Iterator

from ..docker.engine import Engine, EngineError, Stream
from . import tar_stream
from .laying import Item, Say
from .manifest import FILE, FOLDER, Tree
from .view import View

GO_FOLDER_BIT, GO_STICKY_BIT = 1 << 31, 1 << 20
MAX_SKIPPED_BYTES = 32 * 2**20


class ContainerGround:
    def __init__(self, engine: Engine, view: View) -> None:
        self.view = view
        self._engine = engine
        self._url = f"/containers/{view.container}/archive"

    def kind(self, path: str) -> str | None:
        found = self._follow(path)
        if found is None:
            return None
        return FOLDER if found[1]["mode"] & GO_FOLDER_BIT else FILE

    def holds_files(self, path: str, tree: Tree) -> bool:
        own_mount = self.view.mount_of(path)
        with self._open(path) as stream, tar_stream.open_stream(iter(stream.read_some, b"")) as archive:
            for member in archive:
                inner = posixpath.join(path, member.name.partition("/")[2])
                if not member.isdir() and self.view.mount_of(inner) == own_mount:
                    return True
                if member.offset_data + member.size > MAX_SKIPPED_BYTES:
                    break
            else:
                return False
        # The engine cannot skip a large mount inside, so settle for knowing that nothing is overwritten.
        tops = {posixpath.join(path, entry.name.partition("/")[0]) for entry in tree.entries[1:]}
        return any(self.kind(top) for top in tops if top not in self.view.mounts)

    def is_origin(self, path: str, tree: Tree) -> bool:
        from .on_host import origin_of

        return bool(
            tree.origin and self.view.mount_of(path) and origin_of(self.view.on_host(path)) == tree.origin
        )

    def adoptable(self, path: str) -> bool:
        found = self._stat(path)
        plain = found is not None and not found["linkTarget"] and not found["mode"] & GO_STICKY_BIT
        return plain and path != "/" and self.view.mount_of(path) is None

    def write(self, items: Iterable[Item]) -> None:
        body = tar_stream.in_pieces(self._members(items))
        self._engine.call("PUT", self._url, body, path="/", noOverwriteDirNonDir="true")

    def read(self, path: str, note: Say) -> Iterator[bytes] | None:
        return self._pieces(path) if self._follow(path) else None

    def _pieces(self, path: str) -> Iterator[bytes]:
        with self._open(path) as stream:
            yield from iter(stream.read_some, b"")

    def _members(self, items: Iterable[Item]) -> Iterator[bytes]:
        now = int(time.time())
        for path, entry, content in items:
            info = tar_stream.header(path.lstrip("/"), entry, now)
            info.uid, info.gid = self.view.uid, self.view.gid
            yield from tar_stream.member(info, content)
        yield tar_stream.END

    def _open(self, path: str) -> Stream:
        real_path, _ = self._follow(path) or (path, None)
        return self._engine.open("GET", self._url, timeout=300, query={"path": _raw(real_path)})

    def _follow(self, path: str) -> tuple[str, dict[str, Any]] | None:
        found = self._stat(path)
        if found and found["linkTarget"]:  # The engine has resolved it fully, within the container.
            path = found["linkTarget"]
            found = self._stat(path)
        return (path, found) if found else None

    def _stat(self, path: str) -> dict[str, Any] | None:
        try:
            with self._engine.open("HEAD", self._url, timeout=120, query={"path": _raw(path)}) as stream:
                header = stream.response.getheader("X-Docker-Container-Path-Stat", "")
        except EngineError as error:
            # A path that leads through a file is a server error, and a reply to HEAD does not say which.
            if error.status == 404 or (
                error.status and path != "/" and self.kind(posixpath.dirname(path)) != FOLDER
            ):
                return None
            raise EngineError(str(error) or f"Docker could not look at {path}.", error.status) from None
        return dict(json.loads(base64.b64decode(header)))


def _raw(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")
