"""The agent's side of a call. A reply is a series of frames that ends with `result`, `refused` or `error`."""

from __future__ import annotations

import json
import re
import select
import sys
import time

from .bootstrap import MARK

PROTOCOL = 1
JOB_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@+-]{0,199}")
HEARTBEAT_SECONDS = 2.0
OWN_SESSION = "gpufleet-agent-call"
"""An argument of every call, by which the agent tells gpufleet's SSH sessions from people's."""


class AgentError(Exception):
    """A failure whose text is fit to show, and holds no secret."""


class Refused(AgentError):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Caller:
    """The client at the other end of the standard streams."""

    def __init__(self) -> None:
        self._sent_at = time.monotonic()

    def send(self, payload: bytes = b"", **frame: object) -> None:
        if payload:
            frame["payload_bytes"] = len(payload)
        sys.stdout.buffer.write(MARK + json.dumps(frame, separators=(",", ":")).encode() + b"\n")
        sys.stdout.buffer.write(payload)
        sys.stdout.buffer.flush()
        self._sent_at = time.monotonic()

    def pause(self, seconds: float) -> None:
        """Sleep while showing that the call is alive. Raises BrokenPipeError once the client has gone."""
        if time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
            self.send()
        # The client sends nothing after its request, so input can only mean the end of it.
        if select.select([sys.stdin], [], [], max(seconds, 0))[0]:
            raise BrokenPipeError


def describe_crash(error: BaseException) -> str:
    """Name an unexpected error without its text, which could quote a secret."""
    if isinstance(error, AgentError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    place, trace = "", error.__traceback__
    while trace:
        place = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
        trace = trace.tb_next
    return f"The agent failed with {type(error).__name__} at {place}. Please report this."
