"""Each service's replicas, and the requests that wait for one."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from .directory import REFRESH_SECONDS
from .links import Link
from .meter import Meter
from .sockets import Places
from .table import Service

SETTLING_SECONDS = 1.5 * REFRESH_SECONDS
"""After which Caddy has seen a change of replicas."""


class Pool:
    def __init__(self, service: Service, places: Places) -> None:
        self.service = service
        self.links: dict[str, Link] = {}
        self.meter = Meter(time.monotonic())
        self.in_flight: dict[str, int] = {}
        self.held = 0
        self.paused = False
        """While Caddy's configuration changes, requests wait."""
        self.uses_tcp = False
        """It stays set, as each change of it is a change of the configuration."""
        self.changed_at = 0.0
        self._places = places
        self._routed: list[Link] = []
        self._news = asyncio.Event()
        self._turn = 0

    async def follow(self, service: Service) -> None:
        if service.counted and not self.service.counted:
            self.meter = Meter(time.monotonic())  # Its past would pass for a time without requests.
        self.service = service
        wanted = {replica.job_id: replica for replica in service.replicas}
        for job_id, link in list(self.links.items()):
            if job_id not in wanted or not link.leads_to(wanted[job_id]):
                await self.links.pop(job_id).close()
        for job_id, replica in wanted.items():
            if job_id not in self.links:
                self.links[job_id] = Link(replica, self._places, self._look)
            self.links[job_id].follow(replica)
            self.uses_tcp = self.uses_tcp or not replica.ssh
        self._look()

    def routed(self) -> list[Link]:
        return [] if self.paused else self._routed

    def may_be_busy(self, seconds: float) -> bool:
        """Whether a request may have begun lately. Where they were not counted, nobody knows."""
        counted = self.service.counted and time.monotonic() - self.meter.since >= seconds
        return self.meter.busy(seconds) or (bool(self._routed) and not counted)

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self.announce()

    def announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def news(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)

    def next_link(self, failed_address: str) -> Link:
        others = [link for link in self.routed() if link.target.address(self._places) != failed_address]
        choices = others or self.routed()
        self._turn += 1
        return choices[self._turn % len(choices)]

    def sample(self, by_address: dict[str, int]) -> None:
        self.in_flight = {
            job_id: by_address.get(link.target.address(self._places), 0)
            for job_id, link in self.links.items()
        }
        self.meter.sample(time.monotonic(), sum(self.in_flight.values()) + self.held)

    def traffic(self, counted_at: float) -> dict[str, Any]:
        """A replica is named for as long as Caddy may have sent it a request that is not in the count."""
        routed = [
            job_id
            for job_id, link in self.links.items()
            if link.routed or link.routed_until > counted_at - SETTLING_SECONDS
        ]
        return {**self.meter.read(), "held": self.held, "in_flight": self.in_flight, "routed_to": routed}

    def _look(self) -> None:
        routed = [link for link in self.links.values() if link.routed]
        if routed != self._routed:
            self._routed, self.changed_at = routed, time.monotonic()
            self.announce()
