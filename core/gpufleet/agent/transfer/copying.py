"""Copying to and from a job that runs, and from one that has ended and is not yet forgotten."""

from __future__ import annotations

import time
from contextlib import suppress

from ..state import State
from ..wire import HEARTBEAT_SECONDS, AgentError, Caller
from .cache import Cache
from .laying import Ground, lay
from .tar_stream import in_pieces
from .view import View, load_view


def send_path(state: State, caller: Caller, job_id: str, path: str) -> dict[str, object]:
    """Send a tar file of a path, if the job has it."""
    view = load_view(state.job_folder(job_id))
    if view is None:
        return {"path": path, "notes": []}
    notes: list[str] = []
    for piece in in_pieces(_ground(view).read(view.resolve(path), notes.append) or ()):
        caller.send(piece)
    return {"path": view.resolve(path), "notes": notes}


def place_bundle(state: State, caller: Caller, job_id: str, bundle: str) -> list[str]:
    view, job = load_view(state.job_folder(job_id)), state.read()["jobs"].get(job_id)
    if not (view and job and job["launched"]):
        raise AgentError("The job is not running, so nothing can be copied into it.")
    blobs, beat_at = Cache(state).blobs, time.monotonic()
    notes: list[str] = []

    def beat(_: str) -> None:
        nonlocal beat_at
        if time.monotonic() - beat_at > HEARTBEAT_SECONDS:
            beat_at = time.monotonic()
            caller.send()

    lay(blobs.trees(bundle), blobs, _ground(view), beat, notes.append)
    return notes


def remove_kept_container(job_folder: str) -> None:
    view = load_view(job_folder)
    if view and view.container and view.has_outputs:
        from ..docker.engine import Engine, NotFound

        with suppress(NotFound):
            Engine.find().call("DELETE", f"/containers/{view.container}", force=1, v=1)


def _ground(view: View) -> Ground:
    if view.container:
        from ..docker.engine import Engine
        from .in_container import ContainerGround

        return ContainerGround(Engine.find(), view)
    from .on_host import HostGround

    return HostGround(view)
