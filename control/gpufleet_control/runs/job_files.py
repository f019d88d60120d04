"""`project.files`: a run's side of `cp`. Nothing here touches the user's own files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.protocol import JobStatus
from gpufleet.agent.transfer import tar_stream
from gpufleet.bundles.outputs import saved_names
from gpufleet.bundles.progress import Meter
from gpufleet.errors import GpufleetError
from gpufleet.hosts import transfer
from gpufleet.hosts.client import Agent
from gpufleet.records.run import RunRecord
from gpufleet_control.api import Api, served
from gpufleet_control.teams.permissions import require_entry
from gpufleet_control.teams.uploads import uploaded
from gpufleet_providers.kubernetes.agent import KubernetesAgent
from gpufleet_providers.steps.collecting import collect_all
from gpufleet_providers.steps.transfers import fetch_forwarded, save_outputs, saved_outputs


@dataclass(frozen=True)
class Remark:
    text: str


class JobFiles(Api):
    @served("member")
    def outputs(self, run: RunRecord, rank: int) -> dict[str, str]:
        """Return the paths to read for all of a job's outputs, each with its name in the copy."""
        running = self._running(run, rank)
        if running is None:
            return {"": ""}
        if not running[1].outputs:
            raise GpufleetError(f"{_name(run, rank)} has no `outputs`. Name a path, as in {run.name}:results")
        return saved_names(running[1].outputs)

    @served("member")
    def read(self, run: RunRecord, rank: int, path: str) -> Iterator[bytes | Remark]:
        """Yield a path of a running job, or of a finished one's outputs, as a tar file in pieces."""
        running = self._running(run, rank)
        if running is None:
            yield from tar_stream.of_path(str(self._find_saved(run, rank, path)), self.context.say)
            return
        download, found = transfer.Download(running[0], run.jobs[rank].id, path), False
        for piece in download:
            found = found or bool(piece)
            yield piece
        yield from map(Remark, download.notes)
        if not found:
            yield Remark(f"{_name(run, rank)} has nothing at {download.path}.")

    @served("member")
    def place(self, run: RunRecord, rank: int, manifest: str) -> list[str]:
        """Lay files that were uploaded down in a running job. Returns notes."""
        return self.send(run, rank, uploaded(self.store, manifest))

    def send(self, run: RunRecord, rank: int, parcel: transfer.Parcel) -> list[str]:
        running = self._running(run, rank)
        if running is None:
            raise GpufleetError(f"{_name(run, rank)} has ended, so nothing can be copied into it.")
        if isinstance(running[0], KubernetesAgent):
            running[0].lay(run.jobs[rank].id, parcel)
            return []
        transfer.send(running[0], run.jobs[rank].id, parcel, Meter(self.context.say, "Sending"))
        return transfer.place(running[0], run.jobs[rank].id, parcel)

    def _running(self, run: RunRecord, rank: int) -> tuple[Agent, JobStatus] | None:
        """Return None for a job that has ended, whose outputs are then saved."""
        run.check_job(rank)
        context, job = self.context, run.jobs[rank]
        instance = self.store.instances.host_of(job) if job.sent else None
        if job.finished and (job.collected or instance is None):
            return None
        agent = context.agent(instance) if instance else None
        status = agent.job(job.id) if agent else None
        if instance and agent and status and status.finished:
            # Saved here first, so that a failure is this command's error.
            for note in save_outputs(context, agent, run, job):
                self.store.runs.note(run.id, note)
            collect_all(context, instance, agent.status())
            return None
        if agent is None or status is None or status.started_at is None:
            raise GpufleetError(
                f"{_name(run, rank)} has not started. Try again once `gpufleet ps` shows it running."
            )
        require_entry(context, run, rank)
        return agent, status

    def _find_saved(self, run: RunRecord, rank: int, path: str) -> Path:
        fetch_forwarded(self.context, run, rank)
        saved, name = saved_outputs(self.store, run, rank), _name(run, rank)
        paths = ", ".join(output.path for output in saved.outputs())
        if not paths and run.home:
            raise GpufleetError(f"{name} has ended. Any outputs are on the machine of {run.user}.")
        if not paths:
            raise GpufleetError(
                f"{name} has ended, and only `outputs` outlast a job. None were saved: "
                f"`gpufleet logs -d {run.name}` tells of any that were missing."
            )
        found = saved.find(path) if path else saved.folder
        # The job made these links, and on a server what lies beside its folder is not the caller's.
        if (
            found is None
            or not found.exists()
            or not found.resolve(strict=True).is_relative_to(saved.folder.resolve())
        ):
            raise GpufleetError(f"{name} has ended, and {path} is not in its saved outputs: {paths}.")
        return found


def _name(run: RunRecord, rank: int) -> str:
    return run.name if len(run.jobs) == 1 else f"Job {rank} of {run.name}"
