"""One call to an agent: a process, a request on its input, and frames on its output."""

import json
import os
import selectors
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import IO, Any, cast

from gpufleet.agent.bootstrap import MARK
from gpufleet.agent.wire import PROTOCOL
from gpufleet.hosts.archive import Archive
from gpufleet.hosts.errors import HostError, HostRefused, Unreachable, garbled
from gpufleet.hosts.transports import Transport

MAX_STDERR_BYTES = 16 * 1024
MAX_FRAME_BYTES = 64 * 2**20
"""Of a frame, and of its payload."""
PIPE_BYTES = 64 * 1024
"""All that a pipe holds. Asking it for more only maps fresh memory at every read."""
Frame = dict[str, Any]
Supply = Callable[[bytes], Iterator[bytes]]
"""Takes what the agent wants, and yields the answer no faster than it can be sent."""


def exchange(
    transport: Transport,
    archive: Archive,
    call: str,
    arguments: dict[str, Any],
    *,
    silence_seconds: float,
    total_seconds: float | None = None,
    supply: Supply | None = None,
) -> Generator[tuple[Frame, bytes], None, None]:
    """Yield each frame and its payload, ending with the frame that holds the result."""
    request = {
        "protocol": PROTOCOL,
        "archive_hash": archive.hash(),
        "folder": transport.folder,
        "call": call,
        "arguments": arguments,
    }
    with _Pipes(transport, silence_seconds, total_seconds) as pipes:
        pipes.send(_sized(archive.bootstrap) + json.dumps(request).encode() + b"\n")
        while True:
            frame, payload = pipes.receive()
            if "need_archive" in frame:
                pipes.send(_sized(archive.zipped()))
            elif "want" in frame and supply:
                pipes.send_all(supply(payload))
            elif "refused" in frame and "error" in frame:
                raise HostRefused(f"{transport.name} refused. {frame['error']}", frame["refused"])
            elif "error" in frame:
                raise HostError(f"{transport.name}: {frame['error']}")
            elif "result" in frame:
                yield frame, payload
                return
            elif payload:
                yield frame, payload


def _sized(content: bytes) -> bytes:
    return b"%d\n" % len(content) + content


class _Pipes:
    """A child's three streams, served together so that none can block the others or outlast a deadline."""

    def __init__(self, transport: Transport, silence_seconds: float, total_seconds: float | None) -> None:
        self._transport = transport
        self._silence_seconds = silence_seconds
        self._total_seconds = total_seconds
        self._began = time.monotonic()
        self._unsent, self._output, self._errors = bytearray(), bytearray(), b""
        self._later: Iterator[bytes] = iter(())
        self._process = self._start()
        streams = (self._process.stdin, self._process.stdout, self._process.stderr)
        self._streams = cast(tuple[IO[bytes], ...], streams)
        self._stdin, self._stdout, self._stderr = (stream.fileno() for stream in self._streams)
        self._selector = selectors.DefaultSelector()
        for descriptor in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(descriptor, False)
        self._selector.register(self._stdout, selectors.EVENT_READ)
        self._selector.register(self._stderr, selectors.EVENT_READ)

    def __enter__(self) -> "_Pipes":
        return self

    def __exit__(self, *_: object) -> None:
        self._selector.close()
        for stream in self._streams:
            stream.close()
        # The agent has nothing left to do, or has lost its reader. A shared connection is another process.
        self._process.kill()
        self._process.wait()

    def send(self, content: bytes) -> None:
        if not self._unsent:
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        self._unsent += content

    def send_all(self, parts: Iterator[bytes]) -> None:
        self._later = parts
        self.send(next(parts))

    def receive(self) -> tuple[Frame, bytes]:
        searched = 0
        while (start := self._output.find(MARK)) < 0 or (
            end := self._output.find(b"\n", max(start, searched))
        ) < 0:
            if start < 0:
                del self._output[: -len(MARK)]
            if len(self._output) > MAX_FRAME_BYTES:
                raise garbled(self._transport.name)
            searched = len(self._output) if start >= 0 else 0
            self._fill()
        try:
            frame: Frame = json.loads(self._output[start + len(MARK) : end])
            size = frame.get("payload_bytes", 0)
        except (ValueError, RecursionError, AttributeError):
            raise garbled(self._transport.name) from None
        if not (isinstance(size, int) and 0 <= size <= MAX_FRAME_BYTES):
            raise garbled(self._transport.name)
        del self._output[: end + 1]
        while len(self._output) < size:
            self._fill()
        payload = bytes(self._output[:size])
        del self._output[:size]
        return frame, payload

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                self._transport.command(self._total_seconds or self._silence_seconds),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._transport.environment(),
                start_new_session=True,  # With no terminal, nothing can prompt.
            )
        except subprocess.TimeoutExpired:
            raise self._timed_out() from None
        except OSError as error:
            advice = " Install OpenSSH." if error.filename == "ssh" else ""
            raise Unreachable(f"{self._transport.name} cannot be called: {error}.{advice}") from None

    def _fill(self) -> None:
        """Wait for more output."""
        deadline = time.monotonic() + self._silence_seconds
        if self._total_seconds is not None:
            deadline = self._began + self._total_seconds
        while (remaining := deadline - time.monotonic()) > 0:
            ready = {key.fd for key, _ in self._selector.select(remaining)}
            if self._stdin in ready:
                self._write()
            if self._stderr in ready:
                self._read_errors()
            if self._stdout in ready:
                chunk = os.read(self._stdout, PIPE_BYTES)
                if not chunk:
                    raise self._ended()
                self._output += chunk
                return
        raise self._timed_out()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BrokenPipeError:
            self._unsent.clear()
            self._later = iter(())
        if not self._unsent:
            self._unsent += next(self._later, b"")
        if not self._unsent:
            self._selector.unregister(self._stdin)

    def _read_errors(self) -> None:
        with suppress(BlockingIOError):
            chunk = os.read(self._stderr, 65536)
            self._errors = (self._errors + chunk)[-MAX_STDERR_BYTES:]
            if not chunk and self._stderr in self._selector.get_map():
                self._selector.unregister(self._stderr)

    def _ended(self) -> HostError:
        # A proxy can hold the error stream open for long, so wait for the process and not for its end.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._read_errors()
        return self._transport.explain(self._errors.decode(errors="replace"))

    def _timed_out(self) -> Unreachable:
        seconds = self._total_seconds or self._silence_seconds
        return Unreachable(f"No answer from {self._transport.name} in {seconds:g} s. Check that it is up.")
