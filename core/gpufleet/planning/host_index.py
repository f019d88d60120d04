"""Which of the hosts that exist, or are on their way, a job goes to, without looking at them all for each job."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import islice
from typing import Any

from gpufleet.agent.protocol import Claim
from gpufleet.planning.capacity import Capacity, Misfit, wants_gpu
from gpufleet.planning.demand import REASONS_SHOWN, Demand, Reuse, Unplaceable
from gpufleet.planning.fleet import FleetView
from gpufleet.planning.placement import Fitter, Preference, preference, shape_of
from gpufleet.planning.sighting import Sighting

_SEARCHES_KEPT = 256

_Rank = tuple[Preference, int]
"""With the host's position, which breaks ties."""


@dataclass
class _Search:
    """How far the jobs of one shape have got."""

    fitter: Fitter
    for_gpus: bool
    candidates: list[_Rank] = field(default_factory=list)
    """A heap, in which a host's former ranks linger until they come to the top."""
    refused: set[int] = field(default_factory=set)
    changes_seen: int = 0
    reasons: dict[int, str | None] = field(default_factory=dict)
    """Why a host refuses, for as long as it is unchanged."""


class HostIndex(Sequence[Sighting]):
    """A fleet's sightings, as a plan revises them.

    A plan only adds claims, so a host that refuses a job is not tried again for others of the same shape.
    """

    def __init__(self, sightings: Iterable[Sighting] = ()) -> None:
        self._sightings: list[Sighting] = []
        self._capacities: list[Capacity | None] = []
        self._positions: dict[str, int] = {}
        self._holders: set[str] = set()
        self._changes: list[int] = []
        self._ranks: dict[bool, dict[int, _Rank]] = {False: {}, True: {}}
        self._searches: dict[Hashable, _Search] = {}
        for sighting in sightings:
            self.add(sighting)

    @classmethod
    def of(cls, fleet: FleetView) -> "HostIndex":
        """Return the index that a view is kept in, or else one for a single use."""
        return fleet.sightings if isinstance(fleet.sightings, HostIndex) else cls(fleet.sightings)

    def __len__(self) -> int:
        return len(self._sightings)

    def __getitem__(self, position: Any) -> Any:
        return self._sightings[position]

    def __iter__(self) -> Iterator[Sighting]:
        return iter(self._sightings)

    def sighting_of(self, instance_id: str) -> Sighting | None:
        return self._sightings[self._positions[instance_id]] if instance_id in self._positions else None

    def add(self, sighting: Sighting) -> None:
        position = self._positions[sighting.instance.id] = len(self._sightings)
        self._sightings.append(sighting)
        self._capacities.append(Capacity.of_instance(sighting.instance))
        self._note_change(position, sighting.claims)

    def revise(self, sighting: Sighting) -> None:
        """Take a new look at a host, which may now fit what it refused."""
        position = self._positions[sighting.instance.id]
        self._sightings[position] = sighting
        self._capacities[position] = Capacity.of_instance(sighting.instance)
        self._note_change(position, sighting.claims)
        for search in self._searches.values():
            search.refused.discard(position)

    def count_on(self, reuse: Reuse, job_id: str) -> None:
        """Keep later jobs off a job's place."""
        position = self._positions[reuse.sighting.instance.id]
        before = self._sightings[position]
        after = replace(before, planned={**before.planned, job_id: reuse.claim})
        if job_id in before.planned:
            self.revise(after)
        else:
            self._sightings[position] = after
            self._note_change(position, [job_id])

    def find(self, demand: Demand, without: Collection[str] = ()) -> Reuse | Unplaceable:
        """Choose the best host that fits, other than the instances with these ids."""
        search, barred = self._search(demand), {self._positions[each] for each in without}
        heap, ranks, passed_over = search.candidates, self._ranks[search.for_gpus], []
        found = None
        while heap and found is None:
            rank = heap[0]
            position = rank[1]
            if position in search.refused or rank is not ranks.get(position):
                heappop(heap)
            elif position in barred:
                passed_over.append(heappop(heap))
            elif isinstance(claim := self._try(search, position), Claim):
                found = Reuse(self._sightings[position], claim)
            else:
                search.refused.add(position)
        for rank in passed_over:
            heappush(heap, rank)
        return found or self._explain(search, barred)

    def count_fitting(self, demand: Demand, without: Collection[str]) -> int:
        search = self._search(demand)
        positions = (position for each, position in self._positions.items() if each not in without)
        return sum(isinstance(self._try(search, position), Claim) for position in positions)

    def _note_change(self, position: int, holders: Iterable[str]) -> None:
        self._holders.update(holders)
        self._changes.append(position)
        for ranks in self._ranks.values():
            ranks.pop(position, None)

    def _search(self, demand: Demand) -> _Search:
        """Return the search for a demand's shape, with the hosts that have changed since it was last used."""
        # Each queued run displaces its own jobs, which sets it apart only if they hold something.
        displaces = demand.displaces & self._holders
        key = (shape_of(demand), displaces)
        search = self._searches.pop(key, None)
        if search is None:
            search = _Search(Fitter(replace(demand, displaces=displaces)), wants_gpu(demand.resources))
            changed = set(range(len(self)))
        else:
            changed = set(self._changes[search.changes_seen :])
        self._searches[key], search.changes_seen = search, len(self._changes)
        if len(self._searches) > _SEARCHES_KEPT:
            del self._searches[next(iter(self._searches))]
        for position in changed.intersection(search.reasons):
            del search.reasons[position]
        ranks = self._ranks[search.for_gpus]
        for position in changed - search.refused:
            if position not in ranks:
                host = self._sightings[position], self._capacities[position]
                ranks[position] = (preference(*host, for_gpus=search.for_gpus), position)
            heappush(search.candidates, ranks[position])
        return search

    def _try(self, search: _Search, position: int) -> Claim | Misfit:
        return search.fitter.claim_on(self._sightings[position], self._capacities[position])

    def _explain(self, search: _Search, barred: set[int]) -> Unplaceable:
        """Only the last hosts' reasons are shown, so the others are just counted."""
        last = islice((n for n in reversed(range(len(self))) if n not in barred), REASONS_SHOWN)
        reasons = [reason for position in sorted(last) if (reason := self._reason(search, position))]
        return Unplaceable(reasons, untold=len(self) - len(barred) - len(reasons))

    def _reason(self, search: _Search, position: int) -> str | None:
        if position not in search.reasons:
            found, name = self._try(search, position), self[position].instance.name
            search.reasons[position] = f"{name} {found.reason}" if isinstance(found, Misfit) else None
        return search.reasons[position]


def find_host(demand: Demand, fleets: Sequence[FleetView]) -> Reuse | Unplaceable:
    """Choose among the instances of several fleets. Of equals, the earlier fleet's wins."""
    outcomes = [HostIndex.of(fleet).find(demand) for fleet in fleets]
    if len(outcomes) == 1:
        return outcomes[0]
    if found := [outcome for outcome in outcomes if isinstance(outcome, Reuse)]:
        for_gpus = wants_gpu(demand.resources)
        return min(
            found,
            key=lambda r: preference(
                r.sighting, Capacity.of_instance(r.sighting.instance), for_gpus=for_gpus
            ),
        )
    return sum((outcome for outcome in outcomes if isinstance(outcome, Unplaceable)), Unplaceable([]))
