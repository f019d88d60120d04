"""The server's reconcile loop: a watcher for deadlines, and a full pass now and then for everything else."""

import asyncio
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from functools import partial

from gpufleet.errors import GpufleetError
from gpufleet.records.event import SYSTEM
from gpufleet.store.project import Home, Store
from gpufleet.store.watcher import watcher_enabled, watcher_running
from gpufleet_control.server.callers import Caller, served_projects
from gpufleet_control.server.workers import Workers
from gpufleet_control.watcher.loop import watch
from gpufleet_control.watcher.needs import needs_watching, resume_watching
from gpufleet_providers.steps.context import Context

PASS_SECONDS = 30.0
_GLANCE_SECONDS = 2.0

log = logging.getLogger("gpufleet.server")


class Loop:
    def __init__(self, home: Home, workers: Workers) -> None:
        self._home, self._workers = home, workers
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}

    async def run(self) -> None:
        try:
            await _repeat("projects", self._find_projects, _GLANCE_SECONDS)
        finally:
            for task in (task for tasks in self._tasks.values() for task in tasks):
                task.cancel()

    async def _find_projects(self) -> list[str]:
        for project in await asyncio.to_thread(served_projects, self._home):
            if project not in self._tasks:
                watching = partial(asyncio.to_thread, self._keep_watched, project)
                self._tasks[project] = [
                    asyncio.create_task(_repeat(project, watching, _GLANCE_SECONDS)),
                    asyncio.create_task(_repeat(project, partial(self._reconcile, project), PASS_SECONDS)),
                ]
        return []

    def _keep_watched(self, project: str) -> list[str]:
        store = Store(self._home, project)
        store.user = SYSTEM
        if watcher_running(store):
            return []
        if watcher_enabled():
            # As a process of its own, it goes on deleting idle machines if the server is killed.
            resume_watching(store)
        elif needs_watching(store):
            context = Context(store, partial(log.info, "%s: %s", project))
            threading.Thread(target=watch, args=(context,), daemon=True).start()
        return []

    async def _reconcile(self, project: str) -> list[str]:
        async with self._workers.call(Caller(SYSTEM, {project: "admin"}), project, "reconcile", b"") as call:
            while "say" in (frame := json.loads(await call.frame() or b"{}")):
                log.info("%s: %s", project, frame["say"])
        if "result" not in frame:
            return [] if self._workers.closing else [frame.get("error", "A reconcile pass broke off.")]
        return [*frame["result"]["problems"], *frame["result"]["warnings"]]


async def _repeat(subject: str, step: Callable[[], Awaitable[list[str]]], seconds: float) -> None:
    """`step` returns its problems. Each is logged once for as long as it lasts."""
    told: list[str] = []
    while True:
        try:
            problems = await step()
        except Exception as error:
            problems = [str(error) if isinstance(error, GpufleetError) else repr(error)]
        for problem in set(problems) - set(told):
            log.warning("%s: %s", subject, problem)
        told = problems
        await asyncio.sleep(seconds)
