"""Getting a job's image onto the host."""

from __future__ import annotations

import json
import re
import time
from contextlib import suppress
from typing import Any, Callable

from ..protocol import RegistryLogin
from ..runtime import JobFailed
from .credentials import auth_header, host_login, registry_of
from .engine import Engine, EngineError, EngineTimeout, NotFound

STALL_SECONDS = 600.0
LOCAL_PATIENCE_SECONDS = 5.0
"""How long the registry gets to answer when the host has an image of that name already."""
BAD_LOGIN = re.compile(r"unauthorized|incorrect username", re.IGNORECASE)
BYTES_PER_MB = 10**6


def split_tag(image: str) -> tuple[str, str]:
    """Return the name, and the tag or digest. Given no tag, the engine would pull all of them."""
    name, at, digest = image.partition("@")
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
    else:
        tag = "latest"
    return name, digest if at else tag


class Progress:
    """Sums up the engine's events about each layer."""

    def __init__(self) -> None:
        self._steps: dict[str, tuple[str, int]] = {}
        self._downloaded: dict[str, int] = {}
        self._sizes: dict[str, int] = {}

    @property
    def began(self) -> bool:
        return bool(self._steps)

    def advance(self, event: dict[str, Any]) -> bool:
        """Return whether the event is news."""
        layer, status, detail = event.get("id"), event.get("status", ""), event.get("progressDetail") or {}
        if not layer or status.startswith(("Pulling from", "Retrying")):
            return False
        step = (status, detail.get("current", 0))
        if status == "Downloading" and detail.get("total"):
            self._downloaded[layer], self._sizes[layer] = step[1], detail["total"]
        elif status in ("Download complete", "Extracting", "Pull complete") and layer in self._sizes:
            self._downloaded[layer] = self._sizes[layer]
        news, self._steps[layer] = self._steps.get(layer) != step, step
        return news

    def __str__(self) -> str:
        done = sum(status in ("Pull complete", "Already exists") for status, _ in self._steps.values())
        have, total = (sum(sizes.values()) / BYTES_PER_MB for sizes in (self._downloaded, self._sizes))
        return f"{done} of {len(self._steps)} layers" + (f", {have:.0f} of {total:.0f} MB" if total else "")


class Pull:
    def __init__(
        self, engine: Engine, image: str, login: RegistryLogin | None, stall_seconds: float = STALL_SECONDS
    ) -> None:
        self._engine = engine
        self._image = image
        self._login = login
        self._stall_seconds = stall_seconds
        self._progress = Progress()

    def run(self, report: Callable[[str], None], note: Callable[[str], None]) -> dict[str, Any]:
        """Return the engine's description of the image."""
        local = local_image(self._engine, self._image)
        if local and "@" in self._image:
            return local
        report(f"Pulling {self._image}")
        problem = self._attempt(LOCAL_PATIENCE_SECONDS if local else self._stall_seconds, report)
        if problem is None:
            note(f"Pulled {self._image}.")
            return dict(self._engine.call("GET", f"/images/{self._image}/json"))
        if local and not self._progress.began and not (self._login and BAD_LOGIN.search(problem)):
            note(f"Using the {self._image} that is on the host, as it could not be pulled: {problem}")
            return local
        raise JobFailed("creating_container_error", f"{self._image} could not be pulled: {problem}")

    def _attempt(self, answer_seconds: float, report: Callable[[str], None]) -> str | None:
        """Return what went wrong, if anything did."""
        if self._login:
            login = {"username": self._login.username, "password": self._login.password}
        else:
            login = host_login(registry_of(self._image), self._engine.through_sudo)
        try:
            self._follow(login, answer_seconds, report)
        except EngineTimeout:
            if self._progress.began:
                return f"it made no progress for {self._stall_seconds:.0f} s, at {self._progress}."
            return f"the registry did not answer in {answer_seconds:.0f} s."
        except EngineError as error:
            secret = login.get("password") or login.get("identitytoken")
            return str(error).replace(secret, "***") if secret else str(error)
        return None

    def _follow(self, login: dict[str, str], answer_seconds: float, report: Callable[[str], None]) -> None:
        name, tag = split_tag(self._image)
        query, headers = {"fromImage": name, "tag": tag}, auth_header(login)
        # Closing the connection cancels the pull.
        with self._engine.open(
            "POST", "/images/create", timeout=answer_seconds, query=query, headers=headers
        ) as events:
            advanced_at = time.monotonic()
            for line in iter(events.read_line, b""):
                event = json.loads(line.strip() or b"{}")
                if "errorDetail" in event or "error" in event:
                    text = event.get("error") or event["errorDetail"].get("message", "")
                    raise EngineError(" ".join(text.split()))
                if self._progress.advance(event):
                    advanced_at = time.monotonic()
                    report(f"Pulling {self._image}: {self._progress}")
                events.socket.settimeout(max(advanced_at + self._stall_seconds - time.monotonic(), 0.001))


def local_image(engine: Engine, name: str) -> dict[str, Any] | None:
    """Return Docker's description of an image, if the host has it."""
    with suppress(NotFound):
        return dict(engine.call("GET", f"/images/{name}/json"))
    return None
