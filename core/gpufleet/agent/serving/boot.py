"""Bringing replicas back after a reboot, on a host that has no keeper to do it."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import suppress

from ..autostart import REPLICAS, arrange_start_at_boot, cancel_start_at_boot
from ..detach import role_command
from ..environment import for_agent
from ..locks import locked
from ..private_files import replace_file
from ..shell import exports
from ..state import State

SCRIPT = "replicas.sh"


def arrange_return(state: State, leaving: str | None = None) -> bool:
    """Keep a boot entry for as long as the host has a replica. Return whether its replicas will return."""
    script = state.path(SCRIPT)
    with locked(state.path("boot.lock")):
        ledger = State(state.folder, state.archive).read()
        archives = [
            job["archive"]
            for job_id, job in ledger["jobs"].items()
            if job.get("replica") and job_id != leaving and not job["ending"]
        ]
        if ledger["keeper"] or not archives:
            if os.path.exists(script):
                cancel_start_at_boot(REPLICAS)
                os.unlink(script)
            return True
        with suppress(OSError):
            # An archive is kept for as long as its job lasts.
            command = role_command(sys.executable, archives[-1], "revive", state.folder)
            variables = exports(for_agent(os.environ))
            replace_file(
                script, f"{variables}cd / && exec {shlex.join(command)} </dev/null >/dev/null 2>&1\n"
            )
            return arrange_start_at_boot(script, REPLICAS) != "contact"
        return False
