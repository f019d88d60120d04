"""Programs that the proxy runs. None outlives it, even if it is killed."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import asynccontextmanager, suppress
from typing import Any, AsyncIterator, Awaitable, Callable, Mapping, Sequence

from .table import ProxyError

# The whole group ends when the program does, or when this process's end of the lifeline closes.
_LIFELINE = (
    'exec 3<&0 </dev/null; { read -r _ <&3; kill -KILL 0; } >/dev/null & exec 3<&-; "$@"; kill -KILL 0'
)
# ssh runs proxy commands with $SHELL, and nobody is there to type a passphrase.
_UNATTENDED = {"SHELL": "/bin/sh", "SSH_ASKPASS_REQUIRE": "never"}
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0


def log(text: str) -> None:
    try:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)
    except OSError:
        return  # A full disk must not stop the traffic.


@asynccontextmanager
async def running(
    argv: Sequence[str], env: Mapping[str, str] | None = None, **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Either of the two shells may be killed. One is the child, and the other holds the lifeline."""
    loop, (lifeline, its_end) = asyncio.get_event_loop(), socket.socketpair()

    def kill_group() -> None:
        if loop.remove_reader(lifeline):  # Only once, as the group's number is then free for others.
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)

    with lifeline:
        with its_end:
            child = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _LIFELINE, "gpufleet-proxy", *argv),
                stdin=its_end.fileno(),
                env={**os.environ, **_UNATTENDED} if env is None else env,
                start_new_session=True,
                **options,
            )
        loop.add_reader(lifeline, kill_group)
        try:
            yield child
        finally:
            kill_group()
            await child.wait()


async def run(argv: Sequence[str]) -> None:
    async with running(argv, stdout=asyncio.subprocess.DEVNULL) as child:
        await child.wait()


async def persevere(what: str, attempt: Callable[[], Awaitable[None]]) -> None:
    """Make the attempt again whenever it ends, and less often while it keeps ending soon."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        began, cause = time.monotonic(), "it ended"
        try:
            await attempt()
        except (OSError, ValueError, ProxyError) as error:
            cause = str(error)
        if time.monotonic() - began > 2 * _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        if pause < _LONGEST_PAUSE_SECONDS:
            log(f"Starting {what} again: {cause}")
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def until_exists(path: str, child: asyncio.subprocess.Process) -> None:
    while not os.path.exists(path):
        if child.returncode is not None:
            raise ProxyError("it did not start")
        await asyncio.sleep(0.02)


async def end(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
