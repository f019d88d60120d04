"""Keys with which a gateway reaches one replica, and nothing else of its host."""

from __future__ import annotations

import glob
import os
import pwd
import re
import subprocess
from contextlib import suppress
from typing import Any

from ..access.settings import bare_key
from ..bootstrap import read_text
from ..locks import locked
from ..private_files import replace_file
from ..state import State
from ..wire import OWN_SESSION, AgentError

MARK = "gpufleet-tunnel"
HOST_KEY = re.compile(r"(\S+ AAAA\S+)")


def key_line(public_key: str, endpoint: str, beacon: str, comment: str) -> str:
    options = [
        "restrict",
        "port-forwarding",
        f'permitopen="{endpoint}"',
        f'permitopen="[{beacon}]:*"',
        # There is no way to write "none", so remote forwards get a name that nobody asks for.
        'permitlisten="gpufleet.invalid:1"',
        # A session with a terminal turns off sshd's Nagle delay. Its command keeps it from counting as a login.
        "pty",
        f'command="true {OWN_SESSION}"',
    ]
    return f"{','.join(options)} {bare_key(public_key)} {comment}"


def admit(state: State, job_id: str, gateway: str, public_key: str) -> dict[str, Any] | None:
    """Return how to log in with the key, or None if the job serves nothing. The key goes with the job."""
    with locked(_lock(state)):
        job = state.read()["jobs"].get(job_id)
        serving = job["status"].get("serving", {}) if job and not job["ending"] else {}
        if not (job and serving.get("endpoint")):
            return None
        comment = _comment(job["token"], gateway)
        _rewrite(comment, key_line(public_key, serving["endpoint"], serving["beacon"], comment))
    return {"user": pwd.getpwuid(os.getuid()).pw_name, "host_keys": _host_keys()}


def dismiss(state: State, token: str, gateway: str = "") -> None:
    """Remove a job's key for one gateway, or for all."""
    if MARK in read_text(_authorized_keys()):
        with locked(_lock(state)):
            _rewrite(_comment(token, gateway), None)


def _comment(token: str, gateway: str) -> str:
    return f"{MARK}:{token}:{gateway}"


def _lock(state: State) -> str:
    """Hosts that share a home share the file too."""
    return os.path.join(os.path.dirname(state.folder), "keys.lock")


def _authorized_keys() -> str:
    return os.path.realpath(os.path.expanduser("~/.ssh/authorized_keys"))


def _rewrite(comment: str, line: str | None) -> None:
    """A mistake here would lock the user out, so every other byte stays, and the file is replaced whole."""
    path, before = _authorized_keys(), b""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with suppress(FileNotFoundError), open(path, "rb") as file:
        before = file.read()
    after = b"".join(each for each in before.splitlines(keepends=True) if f" {comment}".encode() not in each)
    if line:
        after = line.encode() + b"\n" + after
    if after != before:
        replace_file(path, after)


def _host_keys() -> list[str]:
    """Ask the server that this call came through, as its keys may lie anywhere."""
    listing = ""
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        _, _, address, port = os.environ.get("SSH_CONNECTION", "").split()
        command = ["ssh-keyscan", "-p", port, address]
        listing = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20
        ).stdout
    listing = listing or "\n".join(map(read_text, glob.glob("/etc/ssh/ssh_host_*_key.pub")))
    keys = [found[1] for found in map(HOST_KEY.search, listing.splitlines()) if found]
    if not keys:
        raise AgentError("Its SSH host keys could not be read. Install `ssh-keyscan` on it.")
    return keys
