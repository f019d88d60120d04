"""Means of a service's traffic. Time is an argument."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

WINDOWS_SECONDS = (30, 60, 300)


class _Sample(NamedTuple):
    at: float
    begun: int
    """Requests so far."""
    active: int
    busy_seconds: float
    """The number in flight, summed over time."""


class Meter:
    def __init__(self, now: float) -> None:
        self.ended = 0
        self.since = now
        self._samples = deque([_Sample(now, 0, 0, 0.0)])

    def sample(self, now: float, active: int) -> None:
        last = self._samples[-1]
        # Caddy tells of a request when it ends, but a long stream must count from its beginning.
        begun = max(last.begun, self.ended + active)
        busy_seconds = last.busy_seconds + (now - last.at) * (last.active + active) / 2
        self._samples.append(_Sample(now, begun, active, busy_seconds))
        while self._samples[1].at <= now - max(WINDOWS_SECONDS):
            self._samples.popleft()

    def busy(self, seconds: float) -> bool:
        """Whether a request is in flight, or has begun lately."""
        last = self._samples[-1]
        return last.active > 0 or max(last.begun, self.ended) > self._before(seconds).begun

    def read(self) -> dict[str, Any]:
        """A window that has not been watched in full has the mean of the part that has."""
        last, rps, concurrency = self._samples[-1], {}, {}
        for window in WINDOWS_SECONDS:
            first = self._before(window)
            seconds = max(last.at - first.at, 1.0)
            rps[window] = (last.begun - first.begun) / seconds
            concurrency[window] = (last.busy_seconds - first.busy_seconds) / seconds
        return {"rps": rps, "concurrency": concurrency, "watched_seconds": last.at - self.since}

    def _before(self, seconds: float) -> _Sample:
        moment = self._samples[-1].at - seconds
        return next((each for each in reversed(self._samples) if each.at <= moment), self._samples[0])
