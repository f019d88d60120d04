"""Names for shell completion. They come from records alone, so a key press calls no host, cloud or server."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from gpufleet.store.project import Home, Store

PAST_RUNS = 50


def _live_runs(store: Store) -> list[str]:
    return [run.name for run in store.runs.live.all()] + [service.name for service in store.services.all()]


_READERS: Mapping[str, Callable[[Store], Iterable[str]]] = {
    "live run": _live_runs,
    "run": lambda store: [*_live_runs(store), *(run.name for run in islice(store.runs.history(), PAST_RUNS))],
    "fleet": lambda store: store.fleets.keys(),
    "volume": lambda store: store.volumes.live.keys(),
    "gateway": lambda store: store.gateways.keys(),
    "secret": lambda store: store.secrets.names(),
}


def known_names(kind: str, project: str | None) -> list[str]:
    return Home().project_names() if kind == "project" else list(_READERS[kind](Home().open(project)))
