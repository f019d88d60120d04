"""The client of a host's agent."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from gpufleet.agent.machine import network_id
from gpufleet.agent.metrics.samples import Sample
from gpufleet.agent.protocol import (
    Claim,
    HostStatus,
    Inventory,
    JobAccess,
    JobNotes,
    JobStatus,
    Launch,
    SelfTeardown,
)
from gpufleet.hosts.archive import Archive, current_archive
from gpufleet.hosts.errors import HostError, HostKeyChanged, HostRefused, LoginRejected, Unreachable, garbled
from gpufleet.hosts.exchange import Frame, Supply, exchange
from gpufleet.hosts.target import SshTarget
from gpufleet.hosts.transports import LocalTransport, SshTransport, Transport

__all__ = [
    "Agent",
    "HostError",
    "HostKeyChanged",
    "HostRefused",
    "LoginRejected",
    "Unreachable",
    "local_agent",
    "ssh_agent",
]

SILENCE_SECONDS = 30.0
"""Calls that wait send a heartbeat, so this much silence means a dead connection or a hung host."""
SLOW_SECONDS = 300.0
"""For calls that probe drivers or delete many files, and cannot send a heartbeat meanwhile."""

T = TypeVar("T")


class Agent:
    """A host's agent, which every call installs or upgrades if need be. Threads may share it.

    Any call raises Unreachable when no answer comes, and is safe to repeat.
    """

    def __init__(self, transport: Transport, archive: Archive | None = None) -> None:
        self.transport = transport
        self._archive = archive or current_archive()

    def inventory(self) -> Inventory:
        """Raises HostError if a GPU probe fails."""
        found = self._call("inventory", {}, silence_seconds=SLOW_SECONDS)
        inventory = self._parsed(Inventory, found)
        return replace(inventory, shares_loopback=found.get("network") == network_id())

    def status(self, timeout: float = 10) -> HostStatus:
        return self._parsed(HostStatus, self._call("status", {}, total_seconds=timeout))

    def wait(self, revision: int, timeout: float) -> HostStatus:
        """Return as soon as the host's revision differs, or after `timeout` seconds."""
        return self._parsed(HostStatus, self._call("wait", {"revision": revision, "timeout": timeout}))

    def reserve(self, job_id: str, claim: Claim, ttl_seconds: float, replaces: str | None = None) -> None:
        """Hold a claim until the job is submitted or the time runs out. Repeat to renew. Raises HostRefused.

        The claim may overlap that of the job `replaces`, which must have ended before the submit.
        """
        arguments = {
            "job_id": job_id,
            "claim": asdict(claim),
            "ttl_seconds": ttl_seconds,
            "replaces": replaces,
        }
        self._call("reserve", arguments)

    def release(self, job_id: str) -> None:
        self._call("release", {"job_id": job_id})

    def submit(self, launch: Launch) -> JobStatus:
        """Start a job, or return the status of the one that has or had its id. Raises HostRefused."""
        uv = _own_uv() if self.transport.folder else None
        return self._parsed(
            JobStatus, self._call("submit", {"job_id": launch.job_id, "launch": asdict(launch), "uv": uv})
        )

    def proceed(self, job_id: str) -> None:
        """Let a gated job start, now or as soon as it is ready."""
        self._call("proceed", {"job_id": job_id})

    def set_workers(self, job_id: str, workers: dict[str, str]) -> None:
        """Tell a router's host which workers, as ADDRESS:PORT by job id, to keep on its list."""
        self._call("set_workers", {"job_id": job_id, "workers": workers})

    def advance(self, status: JobStatus) -> JobStatus:
        """Do for a job what its host cannot do alone, and return its status. With an agent, that is nothing."""
        return status

    def job(self, job_id: str) -> JobStatus | None:
        found = self._call("job", {"job_id": job_id})
        return self._parsed(JobStatus, found) if found else None

    def stop(self, job_id: str, abort: bool = False) -> JobStatus:
        """Return once the job has ended. A job that has not been submitted will then never run."""
        return self._parsed(JobStatus, self._call("stop", {"job_id": job_id, "abort": abort}))

    def read_log(self, job_id: str, offset: int = 0, follow: bool = False) -> Iterator[tuple[int, bytes]]:
        """Yield chunks, each with the offset after it. A job that is unknown or forgotten has none.

        Where output was dropped, a notice stands in for it, so resume from an offset and not from a count.
        """
        arguments = {"job_id": job_id, "offset": max(offset, 0), "follow": follow}
        frames = self.converse("read_log", arguments)
        with closing(frames):
            yield from ((frame["offset"], payload) for frame, payload in frames if payload)

    def open_access(self, job_id: str, public_key: str) -> JobAccess:
        """Let a key in to a running job, for as long as it runs. Every call returns the same.

        Raises HostError if the job is not running, or its host cannot serve SSH.
        """
        arguments = {"job_id": job_id, "public_key": public_key}
        return self._parsed(JobAccess, self._call("open_access", arguments, silence_seconds=SLOW_SECONDS))

    def access_command(self, job_id: str) -> list[str]:
        """Return a command whose standard streams are an SSH server in the job, once access is open."""
        return self.transport.entrance(job_id)

    def login_command(self) -> list[str] | None:
        """Return the ssh command that a tunnel to the host begins with, or None if it is not reached by SSH."""
        return self.transport.login() if isinstance(self.transport, SshTransport) else None

    def notes(self, job_id: str) -> JobNotes:
        return self._parsed(JobNotes, self._call("notes", {"job_id": job_id}))

    def samples(
        self, job_ids: list[str], last: int | None = None, timeout: float = 10
    ) -> dict[str, list[Sample]]:
        """Return each job's samples, or only the `last` ones, oldest first."""
        found = self._call("samples", {"job_ids": job_ids, "last": last}, total_seconds=timeout)
        return self._parsed(dict[str, list[Sample]], found)

    def forget(self, job_id: str) -> None:
        """Remove a job's log and private folder. Raises HostRefused if it has not finished."""
        self._call("forget", {"job_id": job_id}, silence_seconds=SLOW_SECONDS)

    def fence(self, min_idle_seconds: float = 0, force: bool = False, final: bool = False) -> None:
        """Make the host refuse new work, or raise HostRefused.

        `force` overrides everything but a job. A `final` fence can never be lifted.
        """
        self._call("fence", {"min_idle_seconds": min_idle_seconds, "force": force, "final": final})

    def unfence(self) -> None:
        """Raises HostRefused if the host's deletion has begun."""
        self._call("unfence", {})

    def leave_note(self, text: str) -> None:
        """Replace the one text, of up to 64 kB, that the host keeps for its clients."""
        self._call("leave_note", {"text": text})

    def note(self) -> str | None:
        text: str | None = self._call("note", {})
        return text

    def keep(self, self_teardown: SelfTeardown | None) -> str:
        """Start or reconfigure the keeper. Return what restarts it at boot: `systemd`, `cron`, `contact`."""
        if not self.transport.rented:
            raise HostError(f"{self.transport.name} is not rented, and only rented hosts get a keeper.")
        arguments = {"self_teardown": asdict(self_teardown) if self_teardown else None}
        return str(self._call("keep", arguments, silence_seconds=SLOW_SECONDS))

    def converse(
        self,
        call: str,
        arguments: dict[str, Any],
        silence_seconds: float = SILENCE_SECONDS,
        supply: Supply | None = None,
    ) -> Generator[tuple[Frame, bytes], None, None]:
        """Make a call that streams. The last frame holds the result."""
        return exchange(
            self.transport, self._archive, call, arguments, silence_seconds=silence_seconds, supply=supply
        )

    def _parsed(self, kind: type[T], result: object) -> T:
        """A host with damaged records must not crash a pass over all hosts. A newer agent's keys are left out."""
        try:
            return cast(T, _reader(cast(Any, kind)).validate_python(result))
        except ValidationError:
            raise garbled(self.transport.name) from None

    def _call(
        self,
        call: str,
        arguments: dict[str, Any],
        silence_seconds: float = SILENCE_SECONDS,
        total_seconds: float | None = None,
    ) -> Any:
        *_, (last, _) = exchange(
            self.transport,
            self._archive,
            call,
            arguments,
            silence_seconds=silence_seconds,
            total_seconds=total_seconds,
        )
        return last["result"]


def local_agent(folder: Path) -> Agent:
    return Agent(LocalTransport(str(folder.absolute()), sys.executable))


def ssh_agent(target: SshTarget, known_hosts: Path) -> Agent:
    """`known_hosts` is this machine's own file. Its keys are pinned there at first contact."""
    return Agent(SshTransport(target, known_hosts))


def _own_uv() -> str | None:
    from uv import find_uv_bin

    try:
        return find_uv_bin()
    except FileNotFoundError:
        return None


@cache
def _reader(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
