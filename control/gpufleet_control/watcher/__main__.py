"""`python -m gpufleet_control.watcher PROJECT` watches; with one more word, it runs the pending updates."""

import sys

from gpufleet.records.event import SYSTEM
from gpufleet.startup import collect_less
from gpufleet.store.background import log_line
from gpufleet.store.project import Home, Store
from gpufleet.upgrades import Upgrade
from gpufleet_control.upkeep.reconcile import converge
from gpufleet_control.watcher.loop import HEAD_START, watch
from gpufleet_providers.steps.context import Context

# httpx imports its own command line, and so Click, Rich and Pygments, unless that import fails.
sys.modules["httpx._main"] = None  # type: ignore[assignment]

context = Context(Store(Home(), sys.argv[1]), log_line)
context.store.user = SYSTEM
if sys.argv[2:]:
    collect_less()
    failures = converge(context, HEAD_START, freed=sys.argv[2] == "freed")
    for failure in failures:
        log_line(failure)
    sys.exit(bool(failures))
watch(context, Upgrade())
