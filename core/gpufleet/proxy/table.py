"""The routing table: all that a proxy is told. It holds no secret."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")


class ProxyError(Exception):
    """Why the proxy cannot do as it was told."""


@dataclass(frozen=True)
class Replica:
    job_id: str
    endpoint: str | None = None
    """ADDRESS:PORT, as its own host sees it."""
    beacon: str | None = None
    """A Unix socket on its host that says whether it is ready. Without one, it is ready while it is reached."""
    ssh: list[str] | None = None
    """The command that logs in to its host, up to and including the host's name. None if it is this machine."""
    command: list[str] | None = None
    """Instead of all that: a command that forwards a local port to it and prints 127.0.0.1:PORT.

    It may also print the lines of a beacon.
    """
    draining: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    prefix: str = "/v1"
    format: str = "openai"


@dataclass(frozen=True)
class RateLimit:
    prefix: str
    rps: float
    burst: int = 0
    header: str | None = None
    """Whose value tells callers apart. None for their address."""


@dataclass(frozen=True)
class Service:
    key: str
    project: str
    name: str
    host: str | None = None
    prefix: str = ""
    """Without a final slash."""
    https: bool = False
    cors: bool = False
    sandboxed: bool = False
    """It has the dashboard's origin, which browsers must not grant to its pages."""
    auth: bool = True
    strip_prefix: bool = True
    model: Model | None = None
    rate_limits: list[RateLimit] = field(default_factory=list)
    read_timeout_seconds: int = 3600
    routed: bool = False
    wakes: bool = False
    counted: bool = True
    """Whether its requests a second are wanted. Counting them costs Caddy a line of output for each."""
    created: int = 0
    replicas: list[Replica] = field(default_factory=list)


@dataclass(frozen=True)
class ModelRoute:
    """Where a project's models are listed, and called by name."""

    project: str
    host: str | None = None
    prefix: str = ""
    https: bool = False


@dataclass(frozen=True)
class Table:
    listen: list[str]
    listen_tls: list[str] = field(default_factory=list)
    caddy_apps: dict[str, Any] = field(default_factory=dict)
    """Caddy's `tls` and `pki` settings."""
    fallback: str | None = None
    """A Unix socket for every path outside /proxy/."""
    digests: dict[str, list[str]] = field(default_factory=dict)
    """By project: the SHA-256 of each token that may call its services."""
    services: list[Service] = field(default_factory=list)
    model_routes: list[ModelRoute] = field(default_factory=list)
    companions: list[list[str]] = field(default_factory=list)
    """Commands to keep running."""
    hold_seconds: float = 600
    hold_limit: int = 256
    """For how long, and how many for each service, requests wait for a service to wake."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Table:
        try:
            given = json.loads(text)
            services = [_service(each) for each in given.get("services", ())]
            routes = [_build(ModelRoute, each) for each in given.get("model_routes", ())]
            return _build(cls, given, services=services, model_routes=routes)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ProxyError(f"The routing table is damaged: {error}") from None


def _service(given: dict[str, Any]) -> Service:
    return _build(
        Service,
        given,
        model=_build(Model, given["model"]) if given.get("model") else None,
        rate_limits=[_build(RateLimit, each) for each in given.get("rate_limits", ())],
        replicas=[_build(Replica, each) for each in given.get("replicas", ())],
    )


def _build(kind: type[T], given: dict[str, Any], **built: Any) -> T:
    """Keys that a newer gpufleet has added are left out."""
    names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{**{name: value for name, value in given.items() if name in names}, **built})
