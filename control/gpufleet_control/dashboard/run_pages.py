"""The page of one run, its log, and its stop button."""

import re
from itertools import chain
from typing import Annotated

from fastapi import HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from gpufleet.errors import GpufleetError
from gpufleet.records.event import EventFilter, Target
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet_control.dashboard import views
from gpufleet_control.dashboard.log_tail import next_piece
from gpufleet_control.dashboard.rendering import page_router, render
from gpufleet_control.dashboard.sessions import Visiting
from gpufleet_control.project import Project
from gpufleet_control.reports.metrics import job_metrics
from gpufleet_control.runs.services import replica_of
from gpufleet_control.watcher.needs import resume_watching
from gpufleet_providers.steps.services import find_run, run_named

Count = Annotated[int, Query(ge=0)]

router = page_router("/p/{project}/runs/{key}")


@router.get("")
def run_page(visit: Visiting, key: str, job: Count = 0, replica: int | None = None) -> Response:
    project = visit.project()
    listing = project.refresh(_find(project, key))
    run = listing.run
    shown, metrics, absence = None, None, "Its host does not answer."
    try:
        shown = replica_of(project.store, run, replica) if run.service else run
    except GpufleetError as error:
        absence = str(error)
    if shown and not listing.silence:
        metrics = job_metrics(project.context, shown, job)
    wanted = EventFilter(within=[Target(type="run", name=run.name)], since=run.submitted_at)
    return render(
        visit.request,
        "run",
        row=views.run_row(listing),
        shown=shown or run,
        rank=job,
        charts=views.metric_charts(metrics) if metrics else [],
        absence=metrics.absence if metrics else absence,
        # Events know a run by name, so those of a successor would pass for its own.
        events=project.events(wanted, limit=12)[::-1] if project.run(run.name).id == run.id else [],
    )


@router.get("/log")
def log_piece(visit: Visiting, key: str, job: Count = 0, offset: Count = 0, attempt: str = "") -> Response:
    project = visit.project()
    run = _find(project, key)
    latest = _latest_attempt(run, job)
    if latest is None:
        return Response(headers={"X-Attempt": "", "X-Offset": "0", "X-Final": _flag(run.finished)})
    piece = next_piece(project.context, latest, offset if attempt == latest.id else 0)
    headers = {
        "X-Attempt": latest.id,
        "X-Offset": str(piece.offset),
        "X-Skipped": _flag(piece.skipped),
        "X-Attempt-Over": _flag(piece.final),
        # A service's page moves on to the next replica.
        "X-Final": _flag(
            piece.final
            and run.finished
            and not (run.replica and project.store.services.get(run.replica.service_id))
        ),
    }
    return Response(piece.content, headers=headers, media_type="application/octet-stream")


@router.get("/download")
def download(visit: Visiting, key: str, job: Count = 0) -> Response:
    project = visit.project()
    run = _find(project, key)
    chunks = project.logs(run, job)
    first = next(chunks, b"")  # While an error can still be a page.
    name = re.sub(r"[^\w-]", "_", run.name if run.service else run.jobs[job].name, flags=re.ASCII)
    headers = {"Content-Disposition": f'attachment; filename="{name}.log"'}
    return StreamingResponse(chain([first], chunks), headers=headers, media_type="text/plain")


@router.post("/stop")
def stop(visit: Visiting, key: str, abort: bool = False) -> Response:
    project = visit.project("member")
    try:
        project.stop(_find(project, key), abort=abort)
    finally:
        resume_watching(project.store)
    return Response(status_code=204)


def _find(project: Project, key: str) -> RunRecord:
    """Find a run by its id, or else the latest of a name."""
    store = project.store
    if re.fullmatch(r"[\w-]{1,200}", key, re.ASCII) and (
        run := find_run(store, key) or run_named(store, key)
    ):
        return run
    raise HTTPException(404, f"Project {project.name} has no such run.")


def _latest_attempt(run: RunRecord, rank: int) -> JobRecord | None:
    if run.service:
        return None  # Each replica has a log of its own.
    if rank >= len(run.jobs):
        raise HTTPException(404, f"{run.name} has no job {rank}.")
    return run.last_sent(rank)


def _flag(value: bool) -> str:
    return "1" if value else ""
