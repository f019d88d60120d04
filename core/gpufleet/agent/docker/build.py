"""Building a job's image on the host. The `docker` command does it, as only that can drive BuildKit."""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
import subprocess
import threading
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, Callable, Iterator

from ..locks import locked
from ..protocol import ImageBuild, RegistryLogin
from ..runtime import JobFailed
from ..state import State
from ..transfer import tar_stream
from ..transfer.cache import Cache
from ..transfer.manifest import CONTEXT, DOCKERFILE, build_key
from .credentials import HUB, HUB_LOGIN_KEY, registry_of
from .engine import SUDO, Engine, EngineError, NotFound, client_config
from .pull import local_image

REPOSITORY = "gpufleet-build"
KEPT_IMAGES = 10
TAIL_LINES = 20
OWN_DOCKERFILE = ".gpufleet.Dockerfile"
"""Its name in the context, if it is ignored there or lies outside."""
STEP = re.compile(r"Step \d+/\d+ : |#\d+ \[(?!internal)")
STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
ARG = re.compile(r"^\s*ARG\s+(\w+)=(\S+)", re.IGNORECASE | re.MULTILINE)
VARIABLE = re.compile(r"\$\{?(\w+)(?::?-([^}]*)(?=\}))?\}?")
BASE = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)


class Build:
    def __init__(
        self, engine: Engine, state: State, bundle: str, build: ImageBuild, login: RegistryLogin | None
    ) -> None:
        self._engine, self._state, self._build, self._login = engine, state, build, login
        self._blobs = Cache(state).blobs
        trees = self._blobs.trees(bundle)
        by_path = {tree.path: tree.entries for tree in trees}
        self._entries, (self._dockerfile,) = by_path[CONTEXT][1:], by_path[DOCKERFILE]
        self._key = build_key(trees, build.args, build.target)
        self._tag = f"{REPOSITORY}:{self._key}"
        self._docker = [*SUDO, "-H", "env"] if engine.through_sudo else ["env"]

    def run(
        self, report: Callable[[str], None], note: Callable[[str], None], job_folder: str
    ) -> dict[str, Any]:
        """Return the engine's description of the image."""
        os.makedirs(self._state.path("builds"), exist_ok=True)
        # Replicas that arrive together build once.
        with locked(self._state.path("builds", self._key)):
            if local_image(self._engine, self._tag):
                note(f"Using {self._tag}, which was built here from the same files.")
            else:
                report("Building the image")
                with self._client_folder(job_folder) as variables:
                    self._make(variables, report, note)
                note(f"Built {self._tag}.")
            os.utime(self._state.path("builds", self._key))
            image = local_image(self._engine, self._tag)
        if image is None:
            raise JobFailed(
                "creating_container_error", f"The build ended well, but Docker has no {self._tag}."
            )
        self._drop_unused()
        return image

    def _make(self, variables: list[str], report: Callable[[str], None], note: Callable[[str], None]) -> None:
        if shutil.which("docker") is None:
            raise JobFailed("creating_container_error", "`build` needs the `docker` command on the host.")
        same = (e.name for e in self._entries if e.size and e.chunks == self._dockerfile.chunks)
        name = next(same, OWN_DOCKERFILE)
        tail: deque[str] = deque(maxlen=TAIL_LINES)
        with subprocess.Popen(
            self._command(variables, name),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout
            try:
                threading.Thread(target=self._feed, args=(process.stdin, name), daemon=True).start()
                for raw in iter(partial(process.stdout.readline, 4096), b""):
                    line = STYLE.sub("", raw.decode(errors="replace")).strip().rpartition("\r")[2][:300]
                    if STEP.match(line):
                        note(line)
                    if line:
                        tail.append(line)
                        report(f"Building: {line}")
            except BaseException:
                # The engine cancels a build whose client has gone.
                with suppress(OSError):
                    process.terminate()
                raise
        if process.returncode:
            raise JobFailed("creating_container_error", "\n".join(["The image could not be built:", *tail]))

    def _command(self, variables: list[str], dockerfile: str) -> list[str]:
        docker = [*self._docker, *variables, "BUILDKIT_PROGRESS=plain"]
        # From Docker 23 on, BuildKit needs a plugin that may be missing.
        asked = subprocess.run(
            [*docker, "DOCKER_BUILDKIT=1", "docker", "build", "--help"], capture_output=True
        )
        options = [f"--tag={self._tag}", f"--file={dockerfile}", "--force-rm"]
        options += [f"--target={self._build.target}"] if self._build.target else []
        options += [f"--build-arg={name}={value}" for name, value in self._build.args.items()]
        return [*docker, f"DOCKER_BUILDKIT={int(not asked.returncode)}", "docker", "build", *options, "-"]

    def _feed(self, pipe: IO[bytes], dockerfile: str) -> None:
        own = [self._dockerfile._replace(name=dockerfile)] if dockerfile == OWN_DOCKERFILE else []
        # If the build has ended early, its own words say why.
        with suppress(OSError, ValueError), pipe:
            for entry in [*own, *self._entries]:
                header = tar_stream.header(entry.name, entry)
                pipe.writelines(tar_stream.member(header, self._blobs.content(entry)))
            pipe.write(tar_stream.END)

    @contextmanager
    def _client_folder(self, job_folder: str) -> Iterator[list[str]]:
        """Yield the variables that give the command the run's login, for the registry of its base images."""
        if self._login is None:
            yield []
            return
        registry = base_registry(
            b"".join(self._blobs.content(self._dockerfile)).decode(errors="replace"), self._build.args
        )
        login = base64.b64encode(f"{self._login.username}:{self._login.password}".encode()).decode()
        config = {"auths": {registry: {"auth": login}}, "proxies": client_config().get("proxies", {})}
        folder = os.path.join(job_folder, "docker-client")
        os.makedirs(folder, 0o700, exist_ok=True)
        try:
            with open(os.path.join(folder, "config.json"), "w") as file:
                json.dump(config, file)
            yield [f"DOCKER_CONFIG={folder}"]
        finally:
            with suppress(OSError):
                os.unlink(os.path.join(folder, "config.json"))
            subprocess.run([*self._docker, "rm", "-rf", folder], capture_output=True)

    def _drop_unused(self) -> None:
        """Keep the images that were used last. Docker refuses to remove one that a container has."""
        with suppress(OSError), os.scandir(self._state.path("builds")) as marks:
            for mark in sorted(marks, key=lambda each: -each.stat().st_mtime)[KEPT_IMAGES:]:
                with suppress(EngineError):
                    with suppress(NotFound):
                        self._engine.call("DELETE", f"/images/{REPOSITORY}:{mark.name}")
                    os.unlink(mark.path)


def base_registry(dockerfile: str, args: dict[str, str]) -> str:
    """Return the registry of the first base image that is not on Docker Hub, or else the Hub, as a login's key."""
    values = {**{name: value.strip("\"'") for name, value in ARG.findall(dockerfile)}, **args}
    bases = (
        VARIABLE.sub(lambda m: values.get(m[1]) or m[2] or "", base) for base in BASE.findall(dockerfile)
    )
    return next((found for found in map(registry_of, bases) if found != HUB), HUB_LOGIN_KEY)
