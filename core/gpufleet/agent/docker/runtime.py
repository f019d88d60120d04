"""The supervisor's side of a job that runs in a container."""

from __future__ import annotations

import calendar
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from signal import SIGKILL
from typing import Any, Callable

from ..accelerators import docker_access, process_env
from ..access.door import Door
from ..diagnostics import note
from ..environment import COLUMNS, ROWS
from ..job_log import LogWriter, last_written_at
from ..ledger import Job
from ..machine import cpu_count, memory_bytes, schedulable_cpu_count
from ..metrics.samples import Usage
from ..metrics.usage import container_usage
from ..paths import host_path, may_exist
from ..protocol import Launch
from ..runtime import Exit, JobFailed, Work
from ..state import State
from ..transfer.cache import Cache
from ..transfer.in_container import ContainerGround
from ..transfer.laying import lay, repo_variables
from ..transfer.manifest import job_trees
from ..transfer.view import View, load_view
from .build import Build
from .container import Blueprint, Capacity, container_config, container_files, resource_name, start_mark
from .engine import Engine, EngineError, EngineSilent, EngineTimeout, NotFound, Stream
from .image_files import ImageFiles
from .layout import plan_layout
from .network import create_network
from .peers import Peers, with_peers
from .pull import Pull
from .terminal import OutputFilter, type_end_of_input

EXACT_REPLAY_BYTES = 2**20
"""Docker's copy of a log this short is still whole, so a new supervisor can resume at the very byte."""


class DockerRuntime:
    def __init__(self, state: State, job: Job) -> None:
        self._token = job["token"]
        self._name = resource_name(self._token)
        self._url = f"/containers/{self._name}"
        self._folder = state.job_folder(job["status"]["job_id"])
        self._image: dict[str, Any] = {}
        self._attached: tuple[Stream, OutputFilter] | None = None
        self._log = LogWriter(self._folder)
        self._begin_run(0, 0.0)
        self._may_have_resources = job["launched"] or load_view(self._folder) is not None
        self._state = state
        self._blobs = Cache(state).blobs
        self._blueprint: Blueprint | None = None
        self._peers: Peers | None = None

    @cached_property
    def _engine(self) -> Engine:
        return Engine.find()

    def fetch(self, work: Work, report: Callable[[str], None]) -> None:
        launch = work.launch
        assert launch.image
        try:
            if launch.build and launch.bundle:
                build = Build(self._engine, self._state, launch.bundle, launch.build, launch.registry)
                self._image = build.run(report, self._note, self._folder)
            else:
                self._image = Pull(self._engine, launch.image, launch.registry).run(report, self._note)
        except EngineError as error:
            raise JobFailed("creating_container_error", str(error)) from None

    def prepare(self, work: Work, report: Callable[[str], None]) -> str:
        self._may_have_resources = True
        try:
            self._blueprint = plan = self._plan(work)
            self._view(plan).save(self._folder)
            self._connect(work.launch)
            self._create(plan, bool(work.gpus or self._peers), report)
        except EngineError as error:
            raise JobFailed("creating_container_error", _start_problem(work.launch, error)) from None
        return plan.layout.working_dir

    def start(self, work: Work) -> None:
        assert self._blueprint
        try:
            if work.gpus or self._peers:
                self._start_with_memlock(self._blueprint)
            else:
                self._start(work.launch)
        except EngineSilent:
            raise  # The container may have started.
        except EngineError as error:
            raise JobFailed("creating_container_error", _start_problem(work.launch, error)) from None

    def alive(self) -> bool:
        try:
            container = self._inspect()
        except EngineError:
            return True
        return container is not None and bool(container["State"]["Running"])

    def wait(self) -> Exit:
        while True:
            try:
                return self._follow()
            except NotFound:
                return Exit(None, self._log.size)
            except EngineError:
                # While Docker is silent the container may run on, so it keeps its claim.
                time.sleep(1)

    def signal(self, number: int) -> bool:
        try:
            self._engine.call("POST", f"{self._url}/kill", timeout=15, signal=int(number))
        except EngineError:
            return False
        return True

    def usage(self) -> Usage:
        once = {"stream": 0, "one-shot": 1}
        return container_usage(self._engine.call("GET", f"{self._url}/stats", None, 15, **once))

    def clean_up(self) -> None:
        Door(self._folder).remove()
        if self._may_have_resources:
            view = load_view(self._folder)
            if view and view.has_outputs:
                self._halt()
            else:
                self._remove(self._url, force=1, v=1)
            self._remove(f"/networks/{self._name}")

    def _begin_run(self, offset: int, since: float) -> None:
        """Say where in the log, and when, the container's latest start began."""
        self._run_offset = self._replay_offset = offset
        self._replay_since = since

    def _connect(self, launch: Launch) -> None:
        if launch.cluster:
            self._peers = Peers(self._folder, self._engine, self._name, launch.cluster)
        else:
            create_network(self._engine, self._name)

    def _describe(self, plan: Blueprint, unlimited_memlock: bool) -> dict[str, Any]:
        return container_config(plan, unlimited_memlock)

    def _plan(self, work: Work) -> Blueprint:
        launch, config = _with_host_paths(work.launch), self._image.get("Config") or {}
        if launch.script is None and not (launch.argv or config.get("Entrypoint") or config.get("Cmd")):
            raise JobFailed(
                "creating_container_error", "The image has no command of its own. Set `commands`."
            )
        files = ImageFiles(self._engine, self._image["Id"], self._name)
        layout = plan_layout(launch, config, files, may_exist)
        if files.opened:
            self._remove(self._url, v=1)
        for mount in launch.mounts:
            with suppress(OSError):  # Then Docker creates it, but for root.
                os.makedirs(mount.host_path)
        capacity = Capacity(cpu_count(), schedulable_cpu_count(), memory_bytes())
        launch, access = with_peers(launch, docker_access(work.gpus), config)
        visibility = process_env(work.gpus, work.host_gpus) if launch.privileged or access.privileged else {}
        return Blueprint(launch, self._token, self._image["Id"], layout, access, capacity, visibility)

    def _view(self, plan: Blueprint) -> View:
        layout, has_outputs = plan.layout, bool(plan.launch.outputs)
        mounts = {mount.path: mount.host_path for mount in layout.mounts}
        return View(
            layout.working_dir,
            layout.home or "/root",
            layout.uid,
            layout.gid,
            mounts,
            self._name,
            has_outputs,
        )

    def _create(self, plan: Blueprint, unlimited_memlock: bool, report: Callable[[str], None]) -> None:
        engine, launch, view = self._engine, plan.launch, self._view(plan)
        trees = job_trees(self._blobs.trees(launch.bundle)) if launch.bundle else []
        plan = replace(plan, launch=replace(launch, env={**launch.env, **repo_variables(trees, view)}))
        engine.call("POST", "/containers/create", self._describe(plan, unlimited_memlock), name=self._name)
        container_files(plan).send(engine, self._name)
        lay(trees, self._blobs, ContainerGround(engine, view), report, self._note)
        if self._peers:
            self._peers.install()

    def _halt(self) -> None:
        """End the container, but keep its files."""
        container = self._inspect()
        if container and container["State"]["Running"]:
            self.signal(SIGKILL)
            self._engine.call("POST", f"{self._url}/wait")

    def _start_with_memlock(self, plan: Blueprint) -> None:
        """Only trying tells whether the engine may lift the limit."""
        try:
            self._start(plan.launch)
        except EngineError as error:
            if "rlimit" not in str(error).lower():
                raise
            self._note("The host does not permit unlimited locked memory, so the job runs without it.")
            self._remove(self._url, force=1, v=1)
            self._create(plan, unlimited_memlock=False, report=lambda _: None)
            self._start(plan.launch)

    def _start(self, launch: Launch) -> None:
        engine, mark = self._engine, start_mark(launch, self._token)
        stream = engine.attach(f"{self._url}/attach", stream=1, stdin=1, stdout=1, stderr=1)
        self._attached = (stream, OutputFilter(mark))
        engine.call("POST", f"{self._url}/start")
        if self._peers:
            self._peers.listen()
        with suppress(EngineError):  # Engines before 23 ignore ConsoleSize.
            engine.call("POST", f"{self._url}/resize", h=ROWS, w=COLUMNS)
        if not mark:
            threading.Thread(target=type_end_of_input, args=(stream.socket,), daemon=True).start()

    def _follow(self) -> Exit:
        attached, self._attached = self._attached, None
        output = self._copy(*(attached or self._replay(follow=True)))
        with suppress(EngineTimeout):
            self._engine.call("POST", f"{self._url}/wait", timeout=5)
        state = self._engine.call("GET", f"{self._url}/json")["State"]
        if state["Running"]:
            raise EngineSilent("The container's output was cut off.")
        if state["Status"] == "created":
            return Exit(None, self._log.size)
        if not attached:
            output = self._copy(*self._replay(follow=False))  # Following misses a last, unfinished line.
        self._log.write(output.finish())
        result = Exit(state["ExitCode"], self._log.size, _epoch(state["FinishedAt"]), state["OOMKilled"])
        if output.started:
            return result
        self._note(output.preamble.decode(errors="replace"))
        return replace(result, failed_start=_shell_problem(output.preamble))

    def _copy(self, stream: Stream, output: OutputFilter) -> OutputFilter:
        with stream:
            for shown in iter(stream.read_some, b""):
                started, data = output.started, output.feed(shown)
                if output.started and not started and not self._log.size:
                    self._note(output.preamble.decode(errors="replace"))
                self._log.write(data)
        return output

    def _replay(self, follow: bool) -> tuple[Stream, OutputFilter]:
        """Carry on from Docker's own copy of the output."""
        if follow and self._log.size - self._replay_offset > EXACT_REPLAY_BYTES:
            self._note("The log was resumed by time, so a few lines may be repeated or missing.")
            self._replay_offset, self._replay_since = self._log.size, last_written_at(self._folder)
        labels = self._engine.call("GET", f"{self._url}/json")["Config"]["Labels"]
        mark = "" if self._replay_offset > self._run_offset else labels["gpufleet.start-mark"]
        query = {"follow": int(follow), "stdout": 1, "stderr": 1, "since": f"{self._replay_since:.9f}"}
        stream = self._engine.open("GET", f"{self._url}/logs", timeout=None, query=query)
        return stream, OutputFilter(mark, skip_bytes=self._log.size - self._replay_offset)

    def _inspect(self) -> dict[str, Any] | None:
        with suppress(NotFound):
            return dict(self._engine.call("GET", f"{self._url}/json", timeout=15))
        return None

    def _remove(self, url: str, **query: int) -> None:
        with suppress(NotFound):
            self._engine.call("DELETE", url, None, 300, **query)

    def _note(self, text: str) -> None:
        note(self._folder, text)


def _with_host_paths(launch: Launch) -> Launch:
    return replace(
        launch, mounts=[replace(each, host_path=host_path(each.host_path)) for each in launch.mounts]
    )


def _start_problem(launch: Launch, error: EngineError) -> str:
    problem = f"The container could not start: {str(error).rstrip('.')}."
    if launch.privileged and any(word in str(error).lower() for word in ("privileged", "not permitted")):
        asked = "docker: true" if launch.docker_daemon else "privileged"
        return f"{problem} `{asked}` needs a host that permits privileged containers."
    return problem


def _shell_problem(preamble: bytes) -> str:
    said = preamble.decode(errors="replace").strip().rpartition("\n")[2].rpartition(")] ")[2]
    return f"The shell did not start ({said or 'it said nothing'}). Check `shell`, or use `entrypoint`."


def _epoch(timestamp: str) -> float:
    return calendar.timegm(time.strptime(timestamp[:19], "%Y-%m-%dT%H:%M:%S"))
