"""Being attached to a job: its output, its ports, and the ways into a dev environment once that is ready."""

import http.client
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import Unreachable
from gpufleet.planning.dev_environment import EDITORS, READY_LINE, editor_link
from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from gpufleet_control.access.entry import NotRunning
from gpufleet_control.access.forwarding import Forwarding
from gpufleet_control.access.ports import check_ports, listen, with_overrides

if TYPE_CHECKING:
    from gpufleet_control.project import Project

_POLL_SECONDS = 0.5
_NOTEBOOK_TRIES = 60
_PORTS_SECONDS = 10.0


@dataclass(frozen=True)
class Forward:
    address: str
    """Host and port on this machine."""
    container_port: int


@dataclass(frozen=True)
class Welcome:
    """The ways into a job."""

    alias: str
    title: str | None = None
    link: str | None = None
    needs_alias: bool = True
    """Whether the main way in is through the user's own SSH configuration."""


class Attachment:
    def __init__(
        self,
        project: "Project",
        run: RunRecord,
        rank: int = 0,
        ports: Sequence[str] = (),
        host: str | None = None,
    ) -> None:
        run.check_job(rank)
        self._project, self._doors = project, project.doors
        self._run, self._rank, self._host = run, rank, host
        self.dev = self._doors.desk(run) if run.type == "dev-environment" else None
        self._notebook_port = self.dev.notebook_port if self.dev else None
        own = [*run.jobs[rank].ports]
        if self._notebook_port and all(container != self._notebook_port for _, container in own):
            own.append((None, self._notebook_port))
        self._mappings = with_overrides(own, ports)
        self._forwarding: Forwarding | None = None
        self._placing: threading.Thread | None = None
        self._left = threading.Event()
        self._forwards: list[Forward] = []

    def follow(
        self, forwarded: Callable[[list[Forward]], None], *, logs: bool, since: datetime | None = None
    ) -> Generator[bytes | Welcome, None, None]:
        """Yield the output, if asked, and a dev environment's welcome, until the run ends.

        `forwarded` is called once the ports lead somewhere, from another thread.
        """
        try:
            if not self._run.finished:
                self._tend_aliases()
            if not self._run.finished and (self._mappings or self.dev):
                if self._run.jobs[self._rank].sent:
                    self._forward(forwarded)
                else:
                    check_ports(self._mappings, self._host)
                    self._placing = threading.Thread(
                        target=self._forward_once_placed, args=(forwarded,), daemon=True
                    )
                    self._placing.start()
            yield from self._events(logs, since)
            # A run has ended as soon as its jobs have, while other nodes' outputs may still be on their way.
            if len(self._run.jobs) > 1:
                self._doors.collect(self._run)
        finally:
            self._left.set()
            if self._placing:
                self._placing.join()
            if self._forwarding:
                self._forwarding.close()

    def _events(self, logs: bool, since: datetime | None) -> Iterator[bytes | Welcome]:
        read, ready = self._project.logs, _ReadyLine()
        if not logs:
            # The log is read all the same, as it ends when the run does and tells when that is ready.
            since = None if self.dev else utc_now()
        elif self.dev and since and any(map(_ReadyLine().is_in, read(self._run, job=self._rank))):
            yield from self._welcome()
            ready.seen = True
        for chunk in read(self._run, job=self._rank, follow=True, since=since):
            if logs:
                yield chunk
            if self.dev and not ready.seen and ready.is_in(chunk):
                yield from self._welcome()

    def _forward_once_placed(self, forwarded: Callable[[list[Forward]], None]) -> None:
        """Only the job's host tells which ports need forwarding. Reading the log is what waits for one."""
        while not (self._left.wait(_POLL_SECONDS) or self._run.finished):
            try:
                self._run = self._project.latest(self._run)
                if self._run.jobs[self._rank].sent and not self._run.finished:
                    self._tend_aliases()
                    self._forward(forwarded)
                    return
            except Unreachable:
                continue  # Whoever reads the log says so.
            except GpufleetError as error:
                self._project.say(f"Nothing is forwarded. {error}")
                return

    def _tend_aliases(self) -> None:
        with suppress(GpufleetError, OSError):
            self._doors.aliases()

    def _forward(self, forwarded: Callable[[list[Forward]], None]) -> None:
        # A plain process on this machine has the port itself, so nobody else can listen there.
        here = self._doors.shares_ports(self._run, self._rank)
        direct = [m for m in self._mappings if here and (m[0] == m[1] or (m[0] is None and not self._host))]
        listeners = listen([m for m in self._mappings if m not in direct], self._host, self._notebook_port)
        self._forwards = [Forward(f"localhost:{port}", port) for _, port in direct]
        self._forwards += [
            Forward(f"{_url_host(self._host)}:{each.port}", each.container_port) for each in listeners
        ]

        def opened() -> None:
            forwarded([each for each in self._forwards if each.container_port != self._notebook_port])

        if listeners or (self.dev and self.dev.counts_sessions):
            self._forwarding = Forwarding(
                self._doors, self._project.say, self._run, self._rank, listeners, opened
            )
        else:
            opened()

    def _welcome(self) -> Iterator[Welcome]:
        assert self.dev is not None
        ide = self.dev.ide
        if self._placing:
            self._placing.join()
        if self._forwarding and self._forwards:
            self._forwarding.up.wait(_PORTS_SECONDS)  # So that the ports are listed before the last word.
        with suppress(NotRunning):
            alias = self._doors.aliases().get((self._run.id, self._rank))
            if alias and ide == "jupyter":
                yield Welcome(alias, "JupyterLab", self._notebook_url(), needs_alias=False)
            elif alias:
                folder = self._working_dir()
                yield Welcome(alias, EDITORS[ide], editor_link(ide, alias, folder)) if ide else Welcome(alias)

    def _working_dir(self) -> str:
        while not self._project.refresh(self._run).run.finished:
            with suppress(Unreachable):
                return self._doors.login(self._run, self._rank).working_dir
            time.sleep(_POLL_SECONDS)
        raise NotRunning(f"{self._run.name} has ended.")

    def _notebook_url(self) -> str:
        address = {each.container_port: each.address for each in self._forwards}.get(
            self._notebook_port or 0, ""
        )
        token = self.dev.notebook_token if self.dev else ""
        for _ in range(_NOTEBOOK_TRIES if address else 0):
            if _notebook_answers(address, token):
                return f"http://{address}/lab?token={token}"
            if self._project.refresh(self._run).run.finished:
                raise NotRunning(f"{self._run.name} has ended.")
            if self._forwarding and self._forwarding.problem:
                break
            time.sleep(_POLL_SECONDS)
        name = self._run.name
        raise GpufleetError(
            f"JupyterLab cannot be reached. {name} carries on; `gpufleet stop {name}` ends it."
        )


class _ReadyLine:
    """Finds the line in a log that comes in pieces."""

    def __init__(self) -> None:
        self.seen, self._tail = False, b""

    def is_in(self, chunk: bytes) -> bool:
        text = self._tail + chunk
        self.seen, self._tail = f"{READY_LINE}\n".encode() in text, text[-len(READY_LINE) :]
        return self.seen


def _notebook_answers(address: str, token: str) -> bool:
    with closing(http.client.HTTPConnection(address, timeout=5)) as connection:
        try:
            connection.request("GET", "/api/status", headers={"Authorization": f"token {token}"})
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _url_host(host: str | None) -> str:
    if host in (None, "0.0.0.0"):
        return "localhost"
    return "[::1]" if host == "::" else f"[{host}]" if ":" in str(host) else str(host)
