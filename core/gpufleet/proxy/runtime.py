"""One proxy: Caddy, the links to replicas and the gate, all kept in step with a table."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Iterable

from .caddy import Caddy
from .children import end, persevere, run
from .config import bare_config, caddy_config
from .directory import serve_directory
from .gate import Gate
from .messages import HEAD_BYTES
from .pools import SETTLING_SECONDS, Pool
from .sockets import BACKLOG, Listeners, Places, unix_listener
from .table import ProxyError, Table
from .tokens import Keyring

_FIRST_WORD_SECONDS = 15.0
_DRAIN_SECONDS = 30.0
_LULL_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


class Runtime:
    def __init__(self, places: Places, caddy: str, listeners: Listeners) -> None:
        self.busy = False
        """Whether a request was in flight when the traffic was last counted."""
        self._places = places
        self._listeners = listeners
        self._pools: dict[str, Pool] = {}
        self._companions: dict[tuple[str, ...], asyncio.Future[None]] = {}
        self._keyring = Keyring()
        self._gate = Gate(self._pools, self._keyring, places)
        self._caddy = Caddy(caddy, places, listeners, self._count)
        self._servers: list[asyncio.AbstractServer] = []

    async def open(self) -> None:
        self._listeners.own(self._places.front)
        directory = partial(
            serve_directory,
            lambda: {key: [link.target for link in p.routed()] for key, p in self._pools.items()},
        )
        for path, serve in ((self._places.gate, self._gate.serve), (self._places.directory, directory)):
            options: dict[str, Any] = {
                "sock": unix_listener(path),
                "backlog": BACKLOG,
                "limit": 4 * HEAD_BYTES,
            }
            self._servers.append(await asyncio.start_unix_server(serve, **options))

    async def follow(self, table: Table, tokens: Iterable[str] = ()) -> None:
        """Put a table in force. `tokens` spares Caddy from learning them at their first use."""
        self._keyring.follow(table.digests)
        for token in tokens:
            self._keyring.projects_of(token)
        await self._follow_services(table)
        listeners = self._listeners.for_caddy([self._places.front, *table.listen, *table.listen_tls])
        uses_tcp = {key for key, pool in self._pools.items() if pool.uses_tcp}
        config = caddy_config(table, self._places, listeners, self._keyring.seen, uses_tcp)
        if self._listeners.inherited and not self._caddy.config:
            await self.settle()  # Or those who have waited would be told that there is no replica.
        # Until Caddy has a service's lane, the gate must not send requests there. Its first has them all.
        known = {service.key for service in (self._gate.table if self._caddy.config else table).services}
        self._gate.table = replace(table, services=[s for s in table.services if s.key in known])
        if config != self._caddy.config:
            await self._load(config)
        self._gate.table = table
        await self._follow_companions(table)

    async def settle(self) -> None:
        """Return when each new link has said whether its replica is ready, and Caddy knows."""
        deadline = time.monotonic() + _FIRST_WORD_SECONDS
        while time.monotonic() < deadline:
            if all(link.heard for pool in self._pools.values() for link in pool.links.values()):
                break
            await asyncio.sleep(0.02)
        changed_at = max((pool.changed_at for pool in self._pools.values()), default=0.0)
        await asyncio.sleep(max(0.0, changed_at + SETTLING_SECONDS - time.monotonic()))

    async def traffic(self) -> dict[str, dict[str, Any]]:
        counted_at = time.monotonic()
        by_address = await self._caddy.in_flight()
        for pool in self._pools.values():
            pool.sample(by_address)
        self.busy = any(by_address.values()) or any(pool.held for pool in self._pools.values())
        return {key: pool.traffic(counted_at) for key, pool in self._pools.items()}

    async def drain(self) -> None:
        """Leave new callers in the port's queue, give those under way a while to finish, and end Caddy."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(ProxyError):
            await self._load(bare_config(self._places))
            quiet_looks = 0  # A request is not counted between the gate and its replica.
            while quiet_looks < 3 and time.monotonic() < deadline:
                await asyncio.sleep(_LULL_SECONDS)
                await self.traffic()
                quiet_looks = 0 if self.busy else quiet_looks + 1
        await self._caddy.close()

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        await self._follow_services(Table(listen=[]))
        await end(*self._companions.values())
        await asyncio.sleep(2 * _LULL_SECONDS)  # For the answers to held requests.
        await self._caddy.close()

    def _count(self, key: str, ended: int) -> None:
        if key in self._pools:
            self._pools[key].meter.ended += ended

    async def _follow_services(self, table: Table) -> None:
        for key in set(self._pools) - {service.key for service in table.services}:
            pool = self._pools.pop(key)
            await pool.follow(replace(pool.service, replicas=[]))
            pool.announce()
        for service in table.services:
            if service.key not in self._pools:
                self._pools[service.key] = Pool(service, self._places)
            await self._pools[service.key].follow(service)

    async def _follow_companions(self, table: Table) -> None:
        wanted = {tuple(command) for command in table.companions}
        await end(*(self._companions.pop(command) for command in set(self._companions) - wanted))
        for command in wanted - set(self._companions):
            self._companions[command] = asyncio.ensure_future(persevere("a companion", partial(run, command)))

    async def _load(self, config: dict[str, Any]) -> None:
        """Loading closes idle connections under a caller that is about to send. So busy callers are held first."""
        busy = [pool for pool in self._pools.values() if pool.may_be_busy(seconds=2)]
        try:
            for pool in busy:
                pool.pause(True)
            if busy:
                deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
                await asyncio.sleep(SETTLING_SECONDS)
                while time.monotonic() < min(deadline, self._gate.asked_at + _LULL_SECONDS):
                    await asyncio.sleep(_LULL_SECONDS / 5)
            await self._caddy.load(config)
            await asyncio.sleep(_LULL_SECONDS if busy else 0)  # The old server stops in the background.
        finally:
            for pool in busy:
                pool.pause(False)
