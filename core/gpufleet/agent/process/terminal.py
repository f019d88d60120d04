"""The terminal that a job's processes print to."""

from __future__ import annotations

import fcntl
import os
import struct
import termios
import time

from ..environment import COLUMNS, ROWS

PIECE_BYTES = 4096
"""What Linux passes on at a time."""
MAX_PIECES = 64
REFILL_SECONDS = 0.0002
NOTHING_UNREAD = struct.pack("i", 0)


def open_terminal() -> tuple[int, int]:
    """On a terminal, programs flush every line. This one passes their bytes on unchanged."""
    terminal, job_side = os.openpty()
    settings = termios.tcgetattr(job_side)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(job_side, termios.TCSANOW, settings)
    fcntl.ioctl(job_side, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    return terminal, job_side


def read_burst(terminal: int) -> bytes:
    """Return what a readable terminal has. Only a flood, known by its large pieces, is gathered."""
    pieces = [os.read(terminal, PIECE_BYTES)]
    while len(pieces[-1]) >= PIECE_BYTES // 2 and len(pieces) < MAX_PIECES and _refills_soon(terminal):
        pieces.append(os.read(terminal, PIECE_BYTES))
    return b"".join(pieces)


def _refills_soon(terminal: int) -> bool:
    """A kernel thread brings each piece. `read` and `select` sleep until it has, and waking takes longer."""
    deadline = time.monotonic() + REFILL_SECONDS
    while fcntl.ioctl(terminal, termios.FIONREAD, NOTHING_UNREAD) == NOTHING_UNREAD:
        if time.monotonic() > deadline:
            return False
        os.sched_yield()
    return True
