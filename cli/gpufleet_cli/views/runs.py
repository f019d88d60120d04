from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.records.run import NO_CAPACITY, Note, RunRecord
from gpufleet_cli.terminal import plain, table
from gpufleet_cli.views.services import (
    replica_json,
    replica_rows,
    service_json,
    service_status,
    service_trouble,
)
from gpufleet_control.reports.listings import RunListing
from gpufleet_control.reports.units import ago, hourly

_STYLES = {"running": "green", "done": "dim", "failed": "red", "terminated": "dim"}


def runs_view(listings: Sequence[RunListing], *, verbose: bool) -> RenderableType:
    if not listings:
        return "No runs yet. Start one with `gpufleet apply -f FILE`."
    headings = ["NAME", "INSTANCE", "RESOURCES", "PRICE", "STATUS", "SUBMITTED"]
    rows = [row for entry in listings for row in (_row(entry), *(replica_rows(entry) if verbose else ()))]
    urls = [
        plain(f"{e.run.name}: {e.run.service.url}") for e in listings if e.run.service and e.run.service.url
    ]
    reasons = urls + [
        plain(f"{entry.run.name}: {why}")
        for entry in listings
        if (verbose or entry.run.waiting or (entry.run.service and not entry.run.finished))
        and (why := _why(entry))
    ]
    return Group(table(headings, rows), *([""] if reasons else []), *reasons)


def _row(entry: RunListing) -> tuple[str | Text, ...]:
    prices = {job.instance: job.price for job in entry.run.jobs if job.instance}
    return (
        entry.run.name,
        ", ".join(prices) or "-",
        entry.run.resources,
        hourly(sum(prices.values())),
        _status(entry),
        ago(entry.run.submitted_at),
    )


def run_json(listing: RunListing) -> dict[str, Any]:
    run = listing.run
    return {
        "name": run.name,
        "id": run.id,
        "type": run.type,
        "status": run.status,
        "reason": _reason(listing),
        "message": listing.silence or (run.waiting.reason if run.waiting else run.outcome.message),
        "position": listing.position,
        "priority": run.priority,
        "retries": run.retries,
        "unreachable": listing.silence is not None,
        "exit_code": run.outcome.exit_code if run.finished else None,
        "url": None,
        **service_json(run),
        "user": run.user,
        "stack": run.stack,
        "submitted_at": run.submitted_at,
        "jobs": [
            {
                "name": job.name,
                "status": job.state,
                "instance": job.instance,
                "exit_code": job.exit_code,
                "reason": job.reason,
                "backend": job.backend,
                "price": job.price,
                "gpus": job.claim.gpus if job.claim else [],
                "started_at": job.started_at,
                "finished_at": job.finished_at,
                **replica_json(run, job),
            }
            for job in run.jobs
        ],
    }


def ending(run: RunRecord) -> str:
    verb = {"failed": "failed", "terminated": "was stopped"}.get(run.status, f"is {run.status}")
    why = "" if run.status == "done" or run.stop_requested else _attributed(run, run.outcome.message)
    return "\n".join([f"{run.name} {verb}. {why}".strip(), *_output_notes(run)])


def story_lines(listing: RunListing, notes: Sequence[Note], since: datetime | None) -> Iterator[str]:
    run = listing.run
    for note in [Note(at=run.submitted_at, text=f"Submitted by {run.user}"), *notes]:
        if since is None or note.at >= since:
            yield f"{note.at.astimezone():%Y-%m-%d %H:%M:%S} {note.text}"
    yield from _output_notes(run)
    yield f"Status: {run.status}" + (f". {why}" if (why := _why(listing)) else "")
    yield from (f"The log of {job.name} was not saved: {job.log_gap}." for job in run.jobs if job.log_gap)


def _status(listing: RunListing) -> Text:
    run, job = listing.run, listing.run.outcome
    if listing.silence:
        return Text(f"unreachable (was {run.status})", "yellow")
    if run.service and not run.finished:
        text = service_status(run)
    elif not run.finished:
        pulling = run.status == "provisioning" and any(job.state == "pulling" for job in run.jobs)
        text = "pulling" if pulling else run.status + (f" (#{listing.position})" if listing.position else "")
    elif job.reason == NO_CAPACITY:
        text = "no capacity"
    elif run.status == "terminated":
        text = "stopped"
    else:
        text = "error" if job.exit_code is None else f"exited ({job.exit_code})"
    return Text(text, _STYLES.get(run.status, "yellow"))


def _reason(listing: RunListing) -> str | None:
    run = listing.run
    if listing.silence:
        return "unreachable"
    return run.waiting.reason if run.waiting else run.outcome.reason


def _why(listing: RunListing) -> str | None:
    run, job = listing.run, listing.run.outcome
    if run.service and not (run.finished or listing.silence):
        return service_trouble(run.service)
    if listing.silence or run.waiting or run.status == "done":
        return listing.silence or (run.waiting.reason if run.waiting else None)
    return f"{_attributed(run, job.message)} {f'({job.reason})' if job.reason else ''}".strip() or None


def _attributed(run: RunRecord, message: str | None) -> str:
    return (
        f"{run.outcome.name}: {message}"
        if message and len(run.jobs) > 1 and run.outcome.sent
        else message or ""
    )


def _output_notes(run: RunRecord) -> list[str]:
    return [note for job in run.jobs for note in job.output_notes]
