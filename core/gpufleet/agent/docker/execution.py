"""A further command in a running container."""

from __future__ import annotations

import os
import signal
import socket
import struct
import threading
from contextlib import suppress
from typing import Iterator

from .engine import Engine, Stream

FRAME_HEADER = struct.Struct(">B3xI")
"""The number of the stream, and the size of what follows."""
STALL_SECONDS = 120


class Execution:
    def __init__(self, engine: Engine, container: str, command: list[str], variables: list[str]) -> None:
        self._engine = engine
        self._container = container
        self._request = {"Cmd": command, "Env": variables, "WorkingDir": "/"}

    def detach(self) -> None:
        self._engine.call("POST", f"{self._create(attached=False)}/start", {"Detach": True})

    def run(self) -> tuple[int, str]:
        """Return the exit code, and all that was printed."""
        url = self._create(attached=True)
        with self._attach(url) as stream:
            said = b"".join(data for _, data in _frames(stream))
        return self._engine.call("GET", f"{url}/json")["ExitCode"] or 0, said.decode(errors="replace")

    def relay(self) -> None:
        """Give the command this process's standard streams. A reader that stalls ends this process."""
        with self._attach(self._create(attached=True)) as stream:
            threading.Thread(target=_copy_input, args=(stream.socket,), daemon=True).start()
            for descriptor, data in _frames(stream):
                signal.alarm(STALL_SECONDS)
                while data:
                    data = data[os.write(min(descriptor, 2), data) :]
                signal.alarm(0)

    def _create(self, attached: bool) -> str:
        streams = dict.fromkeys(["AttachStdin", "AttachStdout", "AttachStderr"], attached)
        made = self._engine.call("POST", f"/containers/{self._container}/exec", {**self._request, **streams})
        return f"/exec/{made['Id']}"

    def _attach(self, url: str) -> Stream:
        return self._engine.attach(f"{url}/start", {"Detach": False})


def _frames(stream: Stream) -> Iterator[tuple[int, bytes]]:
    reader = stream.response.fp
    with suppress(ConnectionError):
        while len(header := reader.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
            descriptor, size = FRAME_HEADER.unpack(header)
            yield descriptor, reader.read(size)


def _copy_input(connection: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, 2**18):
            connection.sendall(data)
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
