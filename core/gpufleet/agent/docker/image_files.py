"""Reading an image's files, through a container that is never started."""

from __future__ import annotations

import io
import posixpath
import tarfile
from contextlib import suppress

from .engine import Engine, NotFound

MAX_LINKS = 8


class ImageFiles:
    def __init__(self, engine: Engine, image_id: str, container: str) -> None:
        self.opened = False
        """Whether the container exists, and has to be removed."""
        self._engine = engine
        self._image_id = image_id
        self._container = container

    def read(self, path: str) -> str:
        for _ in range(MAX_LINKS):
            content = self._request("GET", path)
            if content is None:
                break
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                member = archive.getmembers()[0]
                if not member.issym():
                    file = archive.extractfile(member)
                    return file.read().decode(errors="replace") if file else ""
            path = posixpath.join(posixpath.dirname(path), member.linkname)
        return ""

    def exists(self, path: str) -> bool:
        return self._request("HEAD", path) is not None

    def _request(self, method: str, path: str) -> bytes | None:
        if not self.opened:
            self.opened = True
            body = {"Image": self._image_id, "Entrypoint": ["none"], "HostConfig": {"NetworkMode": "none"}}
            self._engine.call("POST", "/containers/create", body, name=self._container)
        url = f"/containers/{self._container}/archive"
        with suppress(NotFound), self._engine.open(method, url, timeout=120, query={"path": path}) as stream:
            return stream.read_all()
        return None
