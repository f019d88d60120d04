"""One trial: start a candidate as a service, measure it, and stop it."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress

from gpufleet.errors import GpufleetError
from gpufleet.planning.presets.proposals import redacted
from gpufleet.planning.presets.services import for_trial, on_instance
from gpufleet.planning.presets.terms import START_SECONDS, Durations, too_slow
from gpufleet.records.preset import Trial
from gpufleet.records.run import HOST_LOST, NO_CAPACITY, RunRecord
from gpufleet.store.logs import tail_of
from gpufleet_control.changes import RunChange
from gpufleet_control.presets.benchmark import Benchmark, BenchmarkFailed
from gpufleet_control.presets.plans import SearchPlan, plan_service
from gpufleet_control.project import Project

_TAIL_LINES = 40
_TAIL_BYTES = 4000
_READ_BYTES = 64_000
_NOT_THE_CANDIDATE = (NO_CAPACITY, *HOST_LOST)


class Bench:
    """Runs trials on one machine, so that they can be compared and the model is downloaded once."""

    def __init__(self, project: Project, plan: SearchPlan, secrets: Collection[str]) -> None:
        self._project, self._plan, self._secrets = project, plan, secrets
        self.instance = None if plan.change.rentals else plan.instance.name
        """None until the first trial has rented it."""

    def run(self, trial: Trial) -> Trial:
        """Return the trial with its outcome. What is no fault of the candidate's is raised."""
        project, seconds = self._project, START_SECONDS + Durations.of(self._plan.spec).trial
        deadline, run = time.time() + seconds, project.submit(self._change(trial))
        # `max_duration` does not count a boot or a pull that hangs, but the plan's bound does.
        timer = threading.Timer(seconds, self._stop_quietly, [run])
        timer.daemon = True
        timer.start()
        try:
            project.start_all([run])
            trial = self._judged(trial, project.wait(run), deadline)
        finally:
            timer.cancel()
        tail = "" if trial.status == "passed" else self._log_tail(run)
        if not project.latest(run).finished:
            project.stop(run, abort=True)
        problem = trial.problem and redacted(trial.problem, self._secrets)
        return trial.but(problem=problem, log_tail=tail)

    def _change(self, trial: Trial) -> RunChange:
        assert trial.candidate is not None
        plan, approved = self._plan, self._plan.ceiling
        service = for_trial(plan.service(trial.candidate, trial.service), plan.spec)
        service = on_instance(service, self.instance) if self.instance else service
        change = plan_service(self._project, service, plan.folder)
        if change.problem:
            raise GpufleetError(f"The search has lost its machine. {change.problem}")
        if not all(approved and approved.admits(offer) for offer in change.offers):
            raise GpufleetError("The offers have become dearer than the plan showed.")
        return change

    def _judged(self, trial: Trial, run: RunRecord, deadline: float) -> Trial:
        assert run.service is not None
        job = next((job for job in run.jobs if job.instance), None)
        if job is None:
            raise GpufleetError(f"{run.name} got no machine. {run.outcome.message or ''}".strip())
        self.instance = self.instance or job.instance
        trial = trial.but(price=job.price * (job.share or 1))
        if run.finished or not (run.service.settled and run.service.model_url):
            return self._failed(trial, run, "It did not start.")
        spec = self._plan.spec
        benchmark = Benchmark(run.service.model_url, self._project.token(), spec, deadline)
        self._project.say(f"Measuring {run.name}")
        try:
            measured = benchmark.measure(self._plan.dataset)
        except BenchmarkFailed as error:
            return self._failed(trial, run, str(error))
        short = benchmark.context_problem(spec.min_context_length or 0)
        problem = " ".join(filter(None, [too_slow(spec, measured), short])) or None
        status = "missed" if problem else "passed"
        return trial.but(status=status, problem=problem, measurement=measured, holds_context=not short)

    def _failed(self, trial: Trial, run: RunRecord, otherwise: str) -> Trial:
        seen = self._project.refresh(run)
        # Its replica may have ended without the service having taken note yet.
        run, cause = seen.run, next((job for job in seen.run.jobs if job.finished), seen.run.outcome)
        if cause.reason in _NOT_THE_CANDIDATE or seen.silence or seen.silent_jobs:
            raise GpufleetError(f"The search has lost its machine. {cause.message or otherwise}")
        if run.stop_requested:
            return trial.but(status="failed", problem="It was stopped before it had been measured.")
        return trial.but(status="failed", problem=cause.message or otherwise)

    def _log_tail(self, run: RunRecord) -> str:
        tail = tail_of(lambda: self._project.logs(self._project.latest(run)), _READ_BYTES)
        # Cut only after hiding, which half a secret would escape.
        text = redacted(tail, self._secrets)
        return "\n".join(text.splitlines()[-_TAIL_LINES:])[-_TAIL_BYTES:]

    def _stop_quietly(self, run: RunRecord) -> None:
        with suppress(GpufleetError):
            self._project.stop(run, abort=True)
