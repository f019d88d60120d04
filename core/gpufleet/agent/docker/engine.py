"""Talking to the Docker engine: over its socket, or through the `docker` command where it must be."""

from __future__ import annotations

import http.client
import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from typing import Any, Iterator, Mapping
from urllib.parse import quote, urlencode

from ..wire import AgentError

DEFAULT_SOCKET = "/var/run/docker.sock"
DIAL = ["docker", "system", "dial-stdio"]
SUDO = ["sudo", "-n"]
OLDEST_API = (1, 41)
"""Docker 20.10."""
NEWEST_API = (1, 44)
"""The oldest that Docker 29 accepts."""


class EngineError(AgentError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class NotFound(EngineError):
    """The engine has no such container, image, network or path."""


class EngineSilent(EngineError):
    """No answer came, so nothing is known."""


class EngineTimeout(EngineSilent):
    pass


class DockerMissing(EngineSilent):
    pass


def client_config() -> dict[str, Any]:
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    try:
        with open(os.path.join(folder, "config.json"), "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError):
        return {}


def routes(host: str | None, context: str | None, has_client: bool) -> list[str | list[str]]:
    """Return the sockets and commands to try, best first. An engine that the user chose has no fallback."""
    if host and host.startswith("unix://"):
        return [host[len("unix://") :]]
    if host or context not in (None, "", "default"):
        return [DIAL] if has_client else []
    return [DEFAULT_SOCKET, [*SUDO, *DIAL]] if has_client else [DEFAULT_SOCKET]


def _dial(route: str | list[str]) -> socket.socket:
    if isinstance(route, str):
        ours = socket.socket(socket.AF_UNIX)
        try:
            ours.connect(route)
        except OSError:
            ours.close()
            raise
        return ours
    ours, theirs = socket.socketpair()
    with theirs:
        # It exits when our end closes.
        subprocess.Popen(route, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.DEVNULL)
    return ours


@contextmanager
def _as_silence() -> Iterator[None]:
    try:
        yield
    except socket.timeout:
        raise EngineTimeout("Docker did not answer in time.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or "the connection closed"
        raise EngineSilent(f"Docker does not answer ({cause}).") from None


class Stream:
    """A reply whose body is read as it comes."""

    def __init__(self, connection: socket.socket, response: http.client.HTTPResponse) -> None:
        self.socket = connection
        self.response = response

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.response.close()
        self.socket.close()

    def read_some(self) -> bytes:
        with _as_silence():
            if self.response.status == http.client.SWITCHING_PROTOCOLS:
                # `read1` shrinks a new buffer to what came, which over a long log leaves megabytes of holes.
                return self.response.fp.read(len(self.response.fp.peek()))
            return self.response.read1(65536)

    def read_line(self) -> bytes:
        with _as_silence():
            return self.response.readline()

    def read_all(self) -> bytes:
        with _as_silence():
            return self.response.read()


class Engine:
    def __init__(self, route: str | list[str]) -> None:
        self._route = route
        self._prefix = ""
        with self.open("GET", "/_ping", timeout=10) as ping:
            offered = tuple(map(int, ping.response.getheader("API-Version", "0.0").split(".")))
        if offered < OLDEST_API:
            raise EngineError("Docker is older than 20.10. Upgrade it.")
        self._prefix = "/v" + ".".join(map(str, min(offered, NEWEST_API)))

    @classmethod
    def find(cls) -> Engine:
        has_client = shutil.which("docker") is not None
        context = os.environ.get("DOCKER_CONTEXT") or client_config().get("currentContext")
        candidates = routes(os.environ.get("DOCKER_HOST"), context, has_client)
        problems = []
        for route in candidates:
            try:
                return cls(route)
            except EngineSilent as error:
                problems.append(str(error))
                if isinstance(route, str) and not _is_forbidden(route):
                    break  # sudo would find it just as dead.
        if not has_client and not any(isinstance(each, str) and os.path.exists(each) for each in candidates):
            raise DockerMissing("Docker is not installed on the host. Install it, or remove `image`.")
        forbidden = isinstance(candidates[0], str) and _is_forbidden(candidates[0])
        advice = "Add the login to the `docker` group." if forbidden else "Start it."
        raise EngineSilent(f"{problems[0]} {advice}")

    @property
    def through_sudo(self) -> bool:
        return self._route == [*SUDO, *DIAL]

    def call(
        self, method: str, url: str, body: object = None, timeout: float | None = 300, **query: object
    ) -> Any:
        with self.open(method, url, body, timeout=timeout, query=query) as stream:
            return json.loads(stream.read_all() or b"null")

    def attach(self, path: str, body: object = None, **query: object) -> Stream:
        """Open a connection that carries a container's standard streams both ways."""
        upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
        return self.open("POST", path, body, timeout=None, query=query, headers=upgrade)

    def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        timeout: float | None,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Stream:
        """Send a body as JSON, or as a tar file if it is bytes or yields them. Raises EngineError on a refusal."""
        kind = "application/x-tar" if isinstance(body, (bytes, Iterator)) else "application/json"
        content = body if body is None or isinstance(body, (bytes, Iterator)) else json.dumps(body).encode()
        url = self._prefix + quote(path, safe="/:@") + ("?" + urlencode(query) if query else "")
        connection = http.client.HTTPConnection("docker")
        with _as_silence():
            connection.sock = sock = _dial(self._route)
            try:
                sock.settimeout(timeout)
                with suppress(BrokenPipeError):  # The engine has refused early, and its reply says why.
                    connection.request(method, url, content, {"Content-Type": kind, **(headers or {})})
                response = http.client.HTTPResponse(sock, method=method)
                response.begin()
            except BaseException:
                sock.close()
                raise
        stream = Stream(sock, response)
        if response.status >= 400:
            with stream:
                refusal = NotFound if response.status == http.client.NOT_FOUND else EngineError
                raise refusal(_error_text(stream.read_all()), response.status)
        return stream


def _is_forbidden(path: str) -> bool:
    return os.path.exists(path) and not os.access(path, os.W_OK)


def _error_text(body: bytes) -> str:
    try:
        text = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())
