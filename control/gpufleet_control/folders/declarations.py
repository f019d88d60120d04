"""Which folders declare what, and whether a run is still as its folder last applied it."""

from collections.abc import Sequence

from gpufleet.records.declaration import DeclarationRecord, FolderId, Kind
from gpufleet.records.run import HOST_LOST, RunRecord
from gpufleet.store.project import Store
from gpufleet_control.folders.checkouts import Declared, FolderContents
from gpufleet_control.reports.listings import runs_now
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.services import summarise


def declare(store: Store, folder: FolderId, declared: Declared, run: RunRecord | None) -> None:
    uid = run.id if run else uid_of(store, declared.kind, declared.name)
    if uid is None:
        return
    with store.declarations.editing():
        before = store.declarations.get(declared.key)
        # Within a repository it has moved, as a prune can see from the checkout. Another's files it cannot see.
        others = [
            other
            for other in (before.folders if before else ())
            if other != folder and (other.repository != folder.repository or other.overlaps(folder))
        ]
        after = DeclarationRecord(
            id=declared.key,
            kind=declared.kind,
            name=declared.name,
            uid=uid,
            folders=sorted([*others, folder], key=str),
            fingerprint=_fingerprint(store, declared) if run else "",
            version=run.service.version if run and run.service else None,
        )
        if after != before:
            store.declarations.put(after)


def disown(store: Store, key: str, folder: FolderId) -> None:
    with store.declarations.editing():
        record = store.declarations.get(key)
        if record and strangers(record, folder):
            store.declarations.put(record.but(folders=strangers(record, folder)))
        elif record:
            store.declarations.remove(key)


def strangers(record: DeclarationRecord, folder: FolderId) -> list[FolderId]:
    return [other for other in record.folders if not other.overlaps(folder)]


def undeclared(store: Store, folder: FolderContents) -> list[DeclarationRecord]:
    """Return what a folder no longer declares."""
    keys = {declared.key for declared in folder.declared}
    return [
        record for record in store.declarations.all() if folder.id in record.folders and record.id not in keys
    ]


def exists(store: Store, record: DeclarationRecord) -> bool:
    """Whether the very thing that was declared is still on record, and not merely something of its name."""
    if record.kind == "run":
        return bool(store.services.get(record.uid) or store.runs.live.get(record.uid))
    return uid_of(store, record.kind, record.name) == record.uid


def uid_of(store: Store, kind: Kind, name: str) -> str | None:
    if kind == "fleet" and (fleet := store.fleets.get(name)):
        return fleet.created_at.isoformat()
    if kind == "volume" and (volume := store.volumes.live.get(name)) and not volume.stack:
        return volume.id
    if kind == "gateway" and (gateway := store.gateways.get(name)) and not gateway.stack:
        return gateway.uid
    return None


def unchanged_runs(context: Context, folders: Sequence[FolderContents]) -> dict[str, RunRecord]:
    """Return, by name, the runs that are under way or have had their turn, just as they are declared now."""
    store, found = context.store, []
    for declared in (each for folder in folders for each in folder.declared if each.kind == "run"):
        record = store.declarations.get(declared.key)
        if record and record.fingerprint == _fingerprint(store, declared):
            found.append(record)
    tasks = runs_now(context, [run for r in found if r.version is None and (run := store.runs.get(r.uid))])
    unchanged = {run.name: run for run in tasks if not run.finished or _has_had_its_turn(run)}
    for record in found:
        service = store.services.get(record.uid)
        if service and not service.ending and service.version.number == record.version:
            unchanged[service.name] = summarise(store, service)
    return unchanged


def _has_had_its_turn(run: RunRecord) -> bool:
    """One that never started is tried again, and so is a schedule, which is not meant to end."""
    # A job that was sent to a host which was then lost may have started unseen.
    began = any(
        job.started_at or (job.sent and job.reason in HOST_LOST) for job in (*run.earlier_jobs, *run.jobs)
    )
    return (began or run.status == "done") and not run.repetition.cron


def _fingerprint(store: Store, declared: Declared) -> str:
    return store.keys.derive(f"declaration {declared.digest}")
