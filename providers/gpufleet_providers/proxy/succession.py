"""After an upgrade the proxy's process becomes the new code. It keeps its port open, so callers only wait."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from gpufleet.proxy.children import log
from gpufleet.proxy.sockets import Places
from gpufleet.upgrades import Upgrade

PATIENCE_SECONDS = 600.0
"""How long new code waits for a moment with no request in flight."""

_COMMAND = [sys.executable, "-P", "-m", "gpufleet_providers.proxy"]
_TRIAL_SECONDS = 120.0


class Succession:
    def __init__(self, upgrade: Upgrade) -> None:
        self._upgrade = upgrade
        self._caddy = ""
        """The one that the new code wants, once that code has shown that it starts."""

    def is_due(self, busy: bool) -> bool:
        waited = self._upgrade.waiting_seconds()
        if waited and self._caddy:
            return not busy or waited > PATIENCE_SECONDS
        self._caddy = _try_new_code() if self._upgrade.take_try() else ""
        return False

    def hand_over(self, places: Places, lock: int, listener: int) -> NoReturn:
        # Commands tell by this name that the port is the proxy's. From Python 3.13, asyncio has removed it.
        Path(places.control).touch()
        for descriptor in (lock, listener):
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [*_COMMAND, self._caddy, str(lock), str(listener)])


def _try_new_code() -> str:
    try:
        trial = subprocess.run(_COMMAND, stdout=subprocess.PIPE, timeout=_TRIAL_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        log("gpufleet's files have changed, but the new code does not start. The old code goes on serving.")
        return ""
    return os.fsdecode(trial.stdout).strip()
