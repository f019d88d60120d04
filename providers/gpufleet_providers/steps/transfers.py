"""Sending a run's files to its host, and saving its outputs from there."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpufleet.bundles.extraction import extract
from gpufleet.bundles.keeping import kept
from gpufleet.bundles.outputs import Output, SavedOutputs, saved_names
from gpufleet.bundles.progress import Meter, size_text
from gpufleet.errors import GpufleetError, is_full
from gpufleet.hosts.client import Agent
from gpufleet.hosts.transfer import Download, release_outputs, send
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.files import private_folder
from gpufleet.store.project import Store
from gpufleet_providers.steps.context import Cancelled, Context
from gpufleet_providers.steps.forwarded_outputs import Forwarded, ForwardedOutputs


def send_inputs(
    context: Context, instance: InstanceRecord, bundle_id: str, job_id: str, *, with_build: bool = False
) -> str:
    """Send what a host lacks of a bundle, and return the value for `Launch.bundle`. Repeating it resumes.

    The job's reservation lasts for as long as bytes arrive. Raises HostRefused if it is lost all the same.
    """
    parcel, meter = (
        kept(context.store, bundle_id, with_build=with_build),
        Meter(context.say, f"{instance.name}: sending files"),
    )

    def progress(done: int, total: int) -> None:
        _heed(context)
        meter(done, total)

    sent = send(context.agent(instance), job_id, parcel, progress)
    context.say(
        f"{instance.name}: " + (f"sent {size_text(sent)} of files" if sent else "has the files already")
    )
    return parcel.manifest


def outputs_folder(store: Store, run: RunRecord) -> Path:
    """It has a folder for each job that left outputs."""
    return store.folder / "outputs" / f"{run.name}-{run.id[:8]}"


def saved_outputs(store: Store, run: RunRecord, rank: int) -> SavedOutputs:
    return SavedOutputs(outputs_folder(store, run) / f"job-{rank}")


def save_outputs(context: Context, agent: Agent, run: RunRecord, job: JobRecord) -> list[str]:
    """Save a finished job's outputs and let its host go idle. Returns notes. If it raises, the host keeps them."""
    status = agent.job(job.id)
    if status is None or not status.outputs:
        return []
    saved, notes = saved_outputs(context.store, run, [each.id for each in run.jobs].index(job.id)), []
    lock = f"the outputs of {job.name} {job.id[:8]}"
    with context.store.locks.hold(lock, say=context.say):
        if status.ready and not run.discards_outputs and saved.job_id() != job.id:
            downloads = {path: Download(agent, job.id, path) for path in saved_names(status.outputs)}
            try:
                if run.home:
                    ForwardedOutputs(context.store, job.id).upload(downloads)
                    notes = [
                        f"Its outputs are in the project's bucket. `gpufleet cp {run.name}: .` gets them."
                    ]
                else:
                    notes = _save(context, job, downloads, saved)
            except OSError as error:
                cause = "there is no room" if is_full(error) else error.strerror
                raise GpufleetError(
                    f"The outputs of {job.name} cannot be saved in {saved.folder.parent}: {cause}. They stay on "
                    f"{job.instance}, which is not given back meanwhile. Put that right and run `gpufleet reconcile`, "
                    f"or give them up with `gpufleet stop {run.name} --discard-outputs`."
                ) from None
        release_outputs(agent, job.id)
    context.store.locks.discard(lock)
    return notes


def fetch_forwarded(context: Context, run: RunRecord, rank: int) -> None:
    """Save here the outputs that a teammate has collected. The bucket keeps them until their owner has."""
    store, job, saved = context.store, run.jobs[rank], saved_outputs(context.store, run, rank)
    if store.bucket is None:
        return
    forwarded = ForwardedOutputs(store, job.id)
    with store.own_locks.hold(f"the download of job {job.id}", say=context.say):
        if saved.job_id() != job.id and (downloads := forwarded.downloads()):
            for note in _save(context, job, downloads, saved):
                context.say(note)
            if run.home is None:
                forwarded.storage.clear()


def metered(context: Context, pieces: Iterable[bytes], action: str) -> Iterator[bytes]:
    meter, done = Meter(context.say, action), 0
    for piece in pieces:
        _heed(context)
        meter(done := done + len(piece))
        yield piece


def _save(
    context: Context, job: JobRecord, downloads: Mapping[str, Download | Forwarded], saved: SavedOutputs
) -> list[str]:
    # One name for every try, so that what a killed process left behind does not stay.
    draft = private_folder(saved.folder.parent) / f".{saved.folder.name}.draft"
    shutil.rmtree(draft, ignore_errors=True)
    notes, outputs = [], []
    try:
        for path, name in saved_names(list(downloads)).items():
            download = downloads[path]
            left_out = extract(metered(context, download, f"{job.name}: saving {path}"), draft / name)
            notes += [f"In the output {path}, {note}" for note in [*download.notes, *left_out]]
            if (draft / name).exists():
                outputs.append(Output(path, download.path, name))
            else:
                notes.append(f"The output {path} was not saved: the job left nothing at {download.path}.")
        if outputs:
            saved.adopt(draft, job.id, outputs)
            notes.append(f"Saved {', '.join(output.path for output in outputs)} in {saved.folder}")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.parent.rmdir()
    return notes


def _heed(context: Context) -> None:
    if context.cancelled():
        raise Cancelled("Interrupted.")
