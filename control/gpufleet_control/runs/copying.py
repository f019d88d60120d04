"""Copying files between this machine and a run."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.transfer.manifest import Tree
from gpufleet.bundles.extraction import draft_in, extract, move_over
from gpufleet.bundles.keeping import straight_from
from gpufleet.bundles.progress import Meter
from gpufleet.bundles.scanning import scan
from gpufleet.bundles.selection import Selection
from gpufleet.errors import GpufleetError, is_full
from gpufleet.records.run import RunRecord
from gpufleet_control.project import Project
from gpufleet_control.runs.job_files import Remark

_IN_A_RUN = re.compile(r"([A-Za-z0-9][\w-]*):(.*)", re.DOTALL)


@dataclass(frozen=True)
class Copied:
    place: str
    notes: list[str]


def copy(project: Project, source: str, target: str, rank: int = 0) -> Copied:
    """Copy as `cp -r` does. One side is `RUN:PATH`, and `RUN:` as the source is all the run's outputs."""
    from_run, to_run = _IN_A_RUN.fullmatch(source), _IN_A_RUN.fullmatch(target)
    remote = from_run or to_run
    if remote is None or (from_run and to_run):
        raise GpufleetError("Exactly one side must be RUN:PATH. Start a local name that has a colon with ./")
    run, path = project.replica(remote[1]), remote[2]
    run.check_job(rank)
    if to_run:
        return _upload(project, run, rank, source, path or ".")
    try:
        return _download(project, run, rank, path, target)
    except OSError as error:
        cause = "there is no room" if is_full(error) else error.strerror
        raise GpufleetError(f"{source} cannot be copied to {target}: {cause}.") from None


def _upload(project: Project, run: RunRecord, rank: int, source: str, path: str) -> Copied:
    root = Path(source).expanduser().resolve()
    if not root.exists():
        raise GpufleetError(f"{source} does not exist.")
    parcel = straight_from(root, Tree(path, scan(root, Selection(everything=True)), _own_name(source)))
    place = f"the working folder of {run.name}" if path == "." else f"{run.name}:{path}"
    return Copied(place, project.files.send(run, rank, parcel))


def _download(project: Project, run: RunRecord, rank: int, path: str, target: str) -> Copied:
    wanted = {path: ""} if path else project.files.outputs(run, rank)
    place = _destination(path, target)
    notes: list[str] = []

    def pieces(source: str) -> Iterator[bytes]:
        meter, done = Meter(project.say, "Copying"), 0
        for piece in project.files.read(run, rank, source):
            if isinstance(piece, Remark):
                notes.append(piece.text)
            else:
                meter(done := done + len(piece))
                yield piece

    with draft_in(place if place.is_dir() else place.parent) as draft:
        for source, name in wanted.items():
            notes.extend(extract(pieces(source), draft / name))
        if not draft.exists():
            raise GpufleetError(" ".join(notes))
        move_over(draft, place.resolve())
    return Copied(str(place), notes)


def _own_name(path: str) -> str | None:
    """Return the name under which a path goes into a folder. With `dir/.` its entries go there instead."""
    name = posixpath.basename(path.rstrip("/"))
    return None if name in ("", ".", "..", "~") else name


def _destination(path: str, target: str) -> Path:
    place = Path(os.path.expanduser(target))
    if target.endswith("/"):
        place.mkdir(exist_ok=True)
    if not place.absolute().parent.is_dir():
        raise GpufleetError(f"There is no folder {place.parent}. Create it first.")
    return place / name if (name := _own_name(path)) and place.is_dir() else place
