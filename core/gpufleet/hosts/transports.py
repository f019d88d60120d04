"""The two ways to start an agent: here, and over SSH."""

import hashlib
import os
import re
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpufleet.agent.environment import for_agent
from gpufleet.agent.wire import OWN_SESSION
from gpufleet.hosts.entrance import local_entrance, remote_entrance
from gpufleet.hosts.errors import HostError, Unreachable
from gpufleet.hosts.ssh_command import (
    check_names,
    configured_known_hosts,
    destination,
    explain_failure,
    hops,
    ssh_command,
)
from gpufleet.hosts.target import SshTarget

LOADER = "import sys;read=sys.stdin.buffer;exec(read.read(int(read.readline())))"
NO_PYTHON = "gpufleet: no python3"
# The login shell may be fish or csh. One level of single quotes, without `!` or `\`, reads the same in all.
REMOTE_COMMAND = (
    f"exec sh -c 'command -v python3 >/dev/null || {{ echo {NO_PYTHON} >&2; exit 127; }}; "
    f'exec python3 -I -S -c "{LOADER}" {OWN_SESSION}\''
)
ROOT_SHELL = f"exec sh -c '[ $(id -u) = 0 ] && exec sh -s; exec sudo -n sh -s' {OWN_SESSION}"
# ssh runs proxy commands with $SHELL. A jump host from ~/.ssh/config does not get BatchMode.
SSH_VARIABLES = {"SHELL": "/bin/sh", "SSH_ASKPASS_REQUIRE": "never"}
PROXY_ENDED = re.compile("kex_exchange_identification|closed by UNKNOWN")


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> str | None:
        """The agent's folder, or None for the host's default."""

    @property
    def rented(self) -> bool: ...

    def command(self, timeout: float) -> list[str]: ...

    def entrance(self, job_id: str) -> list[str]:
        """Return the command that reaches the SSH server inside a job. It needs no variables set."""

    def environment(self) -> dict[str, str]: ...

    def explain(self, stderr: str) -> HostError:
        """Say why the command ended without an answer."""


@dataclass(frozen=True)
class LocalTransport:
    folder: str
    python: str = sys.executable
    name = "This machine"
    rented = False

    def command(self, timeout: float) -> list[str]:
        return [self.python, "-I", "-S", "-c", LOADER, OWN_SESSION]

    def entrance(self, job_id: str) -> list[str]:
        return local_entrance(self.folder, job_id)

    def environment(self) -> dict[str, str]:
        return for_agent(os.environ)

    def explain(self, stderr: str) -> HostError:
        cause = stderr.strip().rpartition("\n")[2] or "it was killed"
        return Unreachable(f"The agent in {self.folder} gave no answer: {cause}. Try again.")


class SshTransport:
    folder = None

    def __init__(self, target: SshTarget, known_hosts: Path) -> None:
        self.name = str(target)
        self.rented = target.rented
        self._target = target
        self._known_hosts = known_hosts.absolute()
        self._user_known_hosts: dict[SshTarget, list[str]] = {}

    def command(self, timeout: float) -> list[str]:
        return [*self._ssh(timeout, control_path(self._target, self._known_hosts)), REMOTE_COMMAND]

    def entrance(self, job_id: str) -> list[str]:
        # These last for hours, and a shared connection takes only ten sessions.
        variables = [f"{name}={value}" for name, value in SSH_VARIABLES.items()]
        return ["env", *variables, *self.login(), remote_entrance(job_id)]

    def login(self) -> list[str]:
        """Return the command for a connection of its own, up to and including the host's name."""
        return self._ssh(timeout=30, control=None)

    def root_shell(self) -> list[str]:
        """Return a command that runs its input as root. A shared connection would keep the login's old groups."""
        return [*self.login(), ROOT_SHELL]

    def fresh_login(self, remote_command: str) -> list[str]:
        """Return a command with a connection of its own. Later calls log in anew too, so get any new groups."""
        if shared := control_path(self._target, self._known_hosts):
            shared.unlink(missing_ok=True)
        return [*self.login(), remote_command]

    def _ssh(self, timeout: float, control: Path | None) -> list[str]:
        check_names(self._target)
        # ssh only warns when it cannot record a key, and then trusts anyone the next time too.
        self._known_hosts.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self._known_hosts, os.O_WRONLY | os.O_CREAT, 0o600))
        for hop in hops(self._target):
            if not hop.rented and hop not in self._user_known_hosts:
                self._user_known_hosts[hop] = self._ask_known_hosts(hop, timeout)
        return ssh_command(self._target, self._known_hosts, self._user_known_hosts, control)

    def environment(self) -> dict[str, str]:
        return {**os.environ, **SSH_VARIABLES}

    def explain(self, stderr: str) -> HostError:
        if NO_PYTHON in stderr:
            return HostError(f"{self.name} has no python3. Install Python 3.8 or later on it.")
        if PROXY_ENDED.search(stderr) and (self._target.proxy_jump or not self.rented):
            stderr = self._ask_unshared() or stderr
        return explain_failure(self._target, self._known_hosts, stderr)

    def _ask_unshared(self) -> str:
        """Return what a plain connection says. One that is to be shared discards its jump host's words."""
        try:
            done = subprocess.run(
                [*self._ssh(timeout=5, control=None), f"true {OWN_SESSION}"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=self.environment(),
                start_new_session=True,
                timeout=15,
            )
        except subprocess.TimeoutExpired:
            return ""
        return done.stderr.decode(errors="replace") if done.returncode else ""

    def _ask_known_hosts(self, hop: SshTarget, timeout: float) -> list[str]:
        command = ["ssh", "-G", *destination(hop)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        return configured_known_hosts(os.fsdecode(done.stdout))


def control_path(target: SshTarget, known_hosts: Path, parent: Path = Path("/tmp")) -> Path | None:
    """Return the socket of the shared connection, or None if there is no private place for one.

    It is not under TMPDIR, which on macOS leaves too little of the 104 bytes that a socket's path may have.
    """
    folder = parent / f"gpufleet-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        return None
    key = os.fsencode(known_hosts) + target.model_dump_json().encode()
    return folder / hashlib.sha256(key).hexdigest()[:24]
