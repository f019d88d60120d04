"""Running a shell script on a host, which need not have the agent or even Python yet."""

import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from uuid import uuid4

from gpufleet.agent.shell import exports
from gpufleet.hosts.transports import SshTransport, Transport

_SHELL = "if command -v bash >/dev/null; then exec bash -s; else exec sh -s; fi"
_LONGEST_LINE = 1000
_HEED_SECONDS = 0.5


def run_script(
    transport: Transport,
    script: str,
    env: Mapping[str, str],
    show: Callable[[str], None],
    heed: Callable[[], None],
) -> int:
    """Return its exit code, or raise Unreachable. `show` gets each line, and `heed` can end it by raising.

    The script and its variables go by standard input, so no list of processes shows them.
    """
    mark = f"gpufleet-exit-{uuid4().hex}"
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as complaints:
        given.write(_program(script, env, mark).encode())
        given.seek(0)
        with subprocess.Popen(
            _command(transport),
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=transport.environment(),
            cwd=os.path.expanduser("~") if transport.folder else None,
            start_new_session=True,
        ) as process:
            assert process.stdout
            try:
                # The mark ends it, and not the pipe, which a daemon that it has started may hold open.
                for line in _lines(process.stdout.fileno(), heed):
                    if line.startswith(mark):
                        process.kill()
                        return int(line.removeprefix(mark))
                    show(line)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        complaints.seek(0)
        raise transport.explain(complaints.read().decode(errors="replace"))


def _program(script: str, env: Mapping[str, str], mark: str) -> str:
    named = {name: value for name, value in env.items() if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
    # Through `eval`, so that a mistake in its syntax is a failure like any other.
    return f"{exports(named)}(eval {shlex.quote(script)}) </dev/null 2>&1; printf '\\n{mark}%s\\n' $?\n"


def _command(transport: Transport) -> list[str]:
    if isinstance(transport, SshTransport):
        return transport.fresh_login(f"exec sh -c '{_SHELL}'")
    transport.command(0)  # Raises for a machine that is out of this one's reach.
    return ["sh", "-c", _SHELL]


def _lines(descriptor: int, heed: Callable[[], None]) -> Iterator[str]:
    rest = b""
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while True:
            heed()
            if not selector.select(_HEED_SECONDS):
                continue
            chunk = os.read(descriptor, 65536)
            *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
            rest = rest[-_LONGEST_LINE:]
            # Of a progress bar, only its last state.
            shown = (line.rstrip().rpartition(b"\r")[2][-_LONGEST_LINE:] for line in lines)
            yield from (line.decode(errors="replace") for line in shown if line)
            if not chunk:
                return
