"""Text for shells. A job's script is a file and not an argument, as it may hold secrets."""

from __future__ import annotations

import posixpath
import shlex
from typing import Mapping

POSIX_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh"}
# Without a trap, dash dies of SIGINT at once and takes with it a child that is still saving its work.
WAIT_ON_INTERRUPT = "trap exit INT"


def is_posix(shell: str) -> bool:
    return posixpath.basename(shell) in POSIX_SHELLS


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def plain_command(shell: str, script_path: str) -> list[str]:
    if not is_posix(shell):
        return [shell, script_path]
    return [shell, "-c", f"{WAIT_ON_INTERRUPT}; . {shlex.quote(script_path)}"]


def command_with_rc_files(shell: str, script_path: str, start_mark: str) -> list[str]:
    """Start an interactive shell, as rc files do nothing in any other, then make it behave like a script.

    What is printed before `start_mark` comes from the shell and its rc files, not from the job.
    """
    if not is_posix(shell):
        return [shell, script_path]
    steps = [
        "exec </dev/null",
        "set +m",
        # bash and zsh are quiet while they read a file. The others prompt after an error, and busybox
        # cannot leave interactive mode.
        '[ -n "${BASH_VERSION-}${ZSH_VERSION-}" ] || { PS1=; command set +i 2>/dev/null; }',
        "unset HISTFILE",
        WAIT_ON_INTERRUPT,
        "trap 'exit 143' TERM",
        f"printf %s {shlex.quote(start_mark)}",
        f". {shlex.quote(script_path)}",
    ]
    return [shell, "-i", "-c", "; ".join(steps)]
