"""The proxy's private sockets, and the ports on which it listens."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import ipaddress
import os
import re
import socket
import stat
from contextlib import suppress

from .table import ProxyError

BACKLOG = 4096

# Nothing that Caddy or ssh would interpret, and room for a name within the 104 bytes that macOS allows.
_USABLE_FOLDER = re.compile(r"[\w/.-]{1,72}", re.ASCII)
_FIRST_DESCRIPTOR = 20
"""Above those that a shell uses, as Caddy is started through one."""


class Places:
    """Where the Unix sockets of the proxy that keeps its state in a folder are."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.state = os.path.realpath(folder)
        self.folder = os.path.join(self.state, "run")
        if not _USABLE_FOLDER.fullmatch(self.folder):
            name = hashlib.sha256(os.fsencode(self.state)).hexdigest()[:16]
            self.folder = f"/tmp/gpufleet-proxy-{os.getuid()}-{name}"
        self.admin, self.control, self.directory, self.gate, self.front = (
            f"{self.folder}/{name}" for name in ("admin", "control", "directory", "gate", "front")
        )

    def make(self) -> None:
        for folder in (self.state, self.folder):
            os.makedirs(folder, 0o700, exist_ok=True)
        self.check()

    def check(self) -> None:
        found = os.lstat(self.folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise ProxyError(f"{self.folder} must be a folder that only you can enter. Remove it.")


def remove(*paths: str) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def unix_listener(path: str) -> socket.socket:
    remove(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(BACKLOG)
    return listener


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(split_address(address)[0]).is_loopback
    except ValueError:
        return False


def is_free(address: str) -> bool:
    try:
        _bound(address, shared=False, listens=False).close()
    except ProxyError:
        return False
    return True


class Listeners:
    """Sockets that this process owns and Caddy inherits, so that callers queue while Caddy starts again."""

    def __init__(self) -> None:
        self._owned: dict[str, socket.socket] = {}
        self._left_to_caddy: set[str] = set()
        self._handed_over = False
        self.inherited = False
        """Callers may have been waiting since before this proxy started."""

    def own(self, address: str) -> str:
        """Listen at a path or at HOST:PORT, and return the address with its true port."""
        if address.startswith("/"):
            listener = unix_listener(address)
        else:
            listener = _bound(address, shared=False)
            address = join_address(split_address(address)[0], listener.getsockname()[1])
        with listener:
            descriptor = fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)
        self._owned[address] = socket.socket(fileno=descriptor)
        return address

    def inherit(self, descriptor: int) -> str:
        """Take on the port of the proxy before, and return its address."""
        listener = socket.socket(fileno=descriptor)
        address = join_address(*listener.getsockname()[:2])
        self._owned[address] = listener
        self.inherited = self._handed_over = True
        return address

    def descriptor(self, address: str) -> int:
        return self._owned[address].fileno()

    def hand_over(self) -> list[int]:
        """From now on Caddy opens further addresses itself, and so can close them too."""
        self._handed_over = True
        return [listener.fileno() for listener in self._owned.values()]

    def for_caddy(self, addresses: list[str]) -> dict[str, str]:
        """Return how Caddy is to name each address. Raises if one is taken."""
        for address in addresses:
            if address in self._owned or address in self._left_to_caddy:
                continue
            if self._handed_over:
                self._check_free(address)
            else:
                self.own(address)
        self._left_to_caddy = set(addresses) - set(self._owned)
        return {a: f"fd/{self._owned[a].fileno()}" if a in self._owned else a for a in addresses}

    def _shares_port(self, address: str) -> list[str]:
        port = f":{split_address(address)[1]}"
        return [own for own in (*self._owned, *self._left_to_caddy) if own.endswith(port)]

    def _check_free(self, address: str) -> None:
        """Caddy shares its ports, so it would not notice another Caddy. It must share one only with this proxy."""
        sharing = self._shares_port(address)
        for own in self._owned.keys() & sharing:
            self._owned[own].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        _bound(address, shared=bool(sharing), listens=False).close()


def _bound(address: str, *, shared: bool, listens: bool = True) -> socket.socket:
    host, port = split_address(address)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        listener.bind((host, port))
        if listens:
            listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        cause = "another program does" if error.errno == errno.EADDRINUSE else str(error.strerror).lower()
        raise ProxyError(f"The proxy cannot listen on {address}: {cause}.") from None
    return listener
