"""Runs: those that are queued, under way or not yet collected, and the history."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gpufleet.records.base import utc_now
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.store.locks import Locks
from gpufleet.store.shelf import Shelf, observing
from gpufleet.store.storage import Storage

if TYPE_CHECKING:
    from gpufleet.store.origins import Origin


class History(Shelf[RunRecord]):
    """Runs that are over. A key holds the time, name and id, so that a look-up skips the other files unread."""

    def add(self, run: RunRecord) -> RunRecord:
        # Names have no underscore.
        return self.put(run, f"{run.submitted_at:%Y%m%dT%H%M%S%f}_{run.name}_{run.id}")

    def with_id(self, run_id: str) -> RunRecord | None:
        return next(self._matching(lambda key: key.endswith(f"_{run_id}")), None)

    def latest_first(self, name: str | None = None) -> Iterator[RunRecord]:
        """Yield all, or those of one name, reading each only when it is asked for."""
        return self._matching(lambda key: name in (None, key.split("_")[1]))

    def _matching(self, wanted: Callable[[str], bool]) -> Iterator[RunRecord]:
        return self.each([key for key in reversed(self.keys()) if wanted(key)])


class Runs:
    def __init__(
        self,
        folder: Storage,
        locks: Locks,
        changed: Callable[[RunRecord | None, RunRecord], None],
        origin: "Origin | None" = None,
    ) -> None:
        """`changed` is given each run before and after an edit."""
        self._changed = changed
        self.live = Shelf(folder / "runs", RunRecord, locks, origin)
        self.past = History(folder / "history", RunRecord, locks, origin)

    def get(self, run_id: str) -> RunRecord | None:
        return self.live.get(run_id) or self.past.with_id(run_id)

    def latest(self, run: RunRecord) -> RunRecord:
        """Return a run as it is on record now, or as given if it is on none."""
        return self.get(run.id) or run

    def named(self, name: str) -> RunRecord | None:
        """Return the run of this name that is under way, or else the latest."""
        live = [run for run in self.live.all() if run.name == name]
        past = next(self.history(name), None)
        return max(
            [*live, *filter(None, [past])], key=lambda run: (not run.finished, run.submitted_at), default=None
        )

    def history(self, name: str | None = None) -> Iterator[RunRecord]:
        """Yield collected runs, the latest first."""
        return self.past.latest_first(name)

    def jobs_on(self, instance_id: str) -> list[tuple[RunRecord, JobRecord]]:
        return [(run, job) for run in self.live.all() for job in run.jobs if job.instance_id == instance_id]

    def add(self, run: RunRecord) -> RunRecord:
        """Store a run unless its id is known, and return what is stored."""
        with self.live.editing():
            if known := self.get(run.id):
                return known
            self.live.put(run)
        self._changed(None, run)
        return run

    def change(self, run: RunRecord, edit: Callable[[RunRecord], RunRecord]) -> RunRecord:
        """Edit the stored form of a run. One that is history is returned as it is."""
        with observing(edit, self._changed) as observed:
            return self.live.change(run.id, observed) or self.latest(run)

    def note(self, run_id: str, text: str) -> None:
        self.live.change(run_id, lambda run: run.noting(text, utc_now()))

    def archive(self, run: RunRecord, edit: Callable[[RunRecord], RunRecord] = lambda run: run) -> RunRecord:
        """Edit a run and, if that leaves it finished and collected, move it to the history without its secrets."""
        with observing(edit, self._changed) as observed, self.live.editing():
            current = self.live.get(run.id)
            if current is None:
                return self.latest(run)
            edited = observed(current)
            if not (edited.finished and edited.collected):
                return edited if edited == current else self.live.put(edited)
            archived = self.past.add(edited.but(sealed_spec=None))
            self.live.remove(run.id)
        return archived
