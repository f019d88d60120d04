"""Turning what a container's terminal shows back into the bytes that the job wrote."""

from __future__ import annotations

import re
import socket
import time
from contextlib import suppress

MAX_PREAMBLE_BYTES = 64 * 1024
END_OF_INPUT = b"\x04"
# Together under the 4096 bytes that a terminal buffers, so that unread ones never block the engine.
ENDS_AT_ONCE, ENDS_LATER, SECONDS_BETWEEN_ENDS = 500, 3500, 2
# An interactive BusyBox shell prints this, and only its build can turn that off.
_GREETING = re.compile(
    rb"BusyBox v.* built-in shell \(\w+\)\n|Enter 'help' for a list of built-in commands\.\n"
)


class OutputFilter:
    def __init__(self, start_mark: str = "", skip_bytes: int = 0) -> None:
        self.preamble = b""
        """What came before the mark: the words of the shell and its rc files."""
        self.started = not start_mark
        self._mark = start_mark.encode()
        self._skip_bytes = skip_bytes
        self._held = b""

    def feed(self, shown: bytes) -> bytes:
        # The terminal puts a carriage return before every line feed, so removing one each time is exact.
        shown = self._held + shown
        self._held = b"\r" if shown.endswith(b"\r") else b""
        return self._select(shown[: len(shown) - len(self._held)].replace(b"\r\n", b"\n"))

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._select(held)

    def _select(self, data: bytes) -> bytes:
        if not self.started:
            before, mark, data = (self.preamble + data).partition(self._mark)
            self.preamble, self.started = _GREETING.sub(b"", before), bool(mark)
            if not mark and len(before) > MAX_PREAMBLE_BYTES:  # Too much for rc files: the mark was lost.
                self.preamble, self.started, data = b"", True, before
        skipped = min(self._skip_bytes, len(data))
        self._skip_bytes -= skipped
        return data[skipped:]


def type_end_of_input(connection: socket.socket) -> None:
    """Press Ctrl-D for a command that has no shell to point its input at /dev/null.

    Unread presses wait in the terminal. The later ones are for programs that read single keys.
    """
    with suppress(OSError):
        connection.sendall(END_OF_INPUT * ENDS_AT_ONCE)
        for _ in range(ENDS_LATER):
            time.sleep(SECONDS_BETWEEN_ENDS)
            connection.sendall(END_OF_INPUT)
