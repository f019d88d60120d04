"""The proxy's process: one for each folder, following a source of tables until that says to stop."""

from __future__ import annotations

import asyncio
import fcntl
import json
import os
import resource
import shutil
import signal
import stat
import sys
import time
from contextlib import closing, contextmanager, suppress
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .children import log
from .control import SYNC, ask
from .runtime import Runtime
from .sockets import Listeners, Places, unix_listener
from .table import ProxyError, Table

TICK_SECONDS = 1.0

_LOG_BYTES = 4 * 1024 * 1024
_HANDOVER_SECONDS = 5.0


class Orders(NamedTuple):
    table: Table
    tokens: Sequence[str] = ()


Source = Callable[[bool], "Orders | None"]
"""Is told whether someone waits for a change, in which case it must not answer from memory."""


class Occupied(ProxyError):
    pass


@contextmanager
def in_office(places: Places, held_lock: int | None = None) -> Iterator[int]:
    """Be the folder's only proxy, after one that is on its way out has gone. Yields its lock's descriptor."""
    places.make()
    with open(held_lock or f"{places.state}/lock", "w") as lock:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not _try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise Occupied(f"A proxy already serves {places.state}.")
            time.sleep(0.05)
        places.make()  # The one before has removed it.
        try:
            yield lock.fileno()
        finally:
            shutil.rmtree(places.folder, ignore_errors=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def serve(
    places: Places,
    caddy: str,
    source: Source,
    listeners: Listeners | None = None,
    makes_way: Callable[[bool], bool] = lambda busy: False,
) -> bool:
    """Call this while in office. The source is read every second, in a thread, and may raise ProxyError.

    So is `makes_way` asked, and told whether a request is in flight. Returns whether that is why it has ended.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # Each stream takes a descriptor, in ssh too. macOS allows the lesser.
        with suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            break

    async def start() -> bool:
        return await _Daemon(places, Runtime(places, caddy, listeners or Listeners()), source).run(makes_way)

    return asyncio.run(start())


class _Daemon:
    def __init__(self, places: Places, runtime: Runtime, source: Source) -> None:
        self._places = places
        self._runtime = runtime
        self._source = source
        self._following = asyncio.Lock()
        self._done = asyncio.Event()
        self._trouble = ""

    async def run(self, makes_way: Callable[[bool], bool]) -> bool:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_event_loop().add_signal_handler(number, self._done.set)
        await self._runtime.open()
        control = await asyncio.start_unix_server(self._answer, sock=unix_listener(self._places.control))
        try:
            # Without its socket nobody can reach it, and it would keep a successor from starting.
            while not self._done.is_set() and os.path.exists(self._places.control):
                await self._tick()
                if await asyncio.get_event_loop().run_in_executor(None, makes_way, self._runtime.busy):
                    log("Making way for new code.")
                    async with self._following:
                        await self._runtime.drain()
                    return not self._done.is_set()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._done.wait(), TICK_SECONDS)
            return False
        finally:
            self._done.set()
            control.close()
            async with self._following:
                await self._runtime.close()

    async def _tick(self) -> None:
        try:
            if await self._follow(urgent=False):
                await self._runtime.traffic()
            self._trouble = ""
        except (ProxyError, OSError) as error:
            if str(error) != self._trouble:
                log(str(error))
            self._trouble = str(error)
        with suppress(OSError):
            errors = os.fstat(2)
            if stat.S_ISREG(errors.st_mode) and errors.st_size > _LOG_BYTES:
                os.ftruncate(2, 0)

    async def _follow(self, urgent: bool) -> bool:
        """Return False if the proxy is ending."""
        async with self._following:
            if not self._done.is_set():
                orders = await asyncio.get_event_loop().run_in_executor(None, self._source, urgent)
                if orders:
                    await self._runtime.follow(*orders)
                else:
                    self._done.set()
        return not self._done.is_set()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            answer: dict[str, Any]
            try:
                if await reader.readline() == SYNC:
                    if not await self._follow(urgent=True):
                        return
                    await self._runtime.settle()
                answer = {"traffic": await self._runtime.traffic()}
            except ProxyError as error:
                answer = {"error": str(error)}
            writer.write(json.dumps(answer).encode() + b"\n")
            await writer.drain()


def main(arguments: Sequence[str] | None = None) -> None:
    """FOLDER CADDY serves FOLDER/table.json until that is removed. FOLDER alone prints that proxy's traffic."""
    folder, *caddy = sys.argv[1:] if arguments is None else arguments
    places = Places(folder)

    def read_table(_urgent: bool) -> Orders | None:
        try:
            with open(f"{places.state}/table.json", "rb") as file:
                return Orders(Table.from_json(file.read()))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ProxyError(f"The routing table cannot be read: {error}") from None

    try:
        if caddy:
            with in_office(places):
                serve(places, caddy[0], read_table)
        else:
            print(json.dumps(ask(folder)))
    except ProxyError as error:
        sys.exit(str(error))
