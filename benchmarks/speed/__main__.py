"""Print the table of docs/performance.md. Needs root, like the lab.

python -m benchmarks.speed [ROW...]
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.speed import applying, crowds, output, planning, resting
from benchmarks.speed.measuring import HEADING, Figure
from benchmarks.speed.site import Site
from gpufleet.tools import find_pulumi
from tests.lab.lab import Lab

ROWS = {
    "startup": applying.startup,
    "apply": applying.apply,
    "queue": applying.queue,
    "fleet": crowds.fleet,
    "planning": planning.planning,
    "reconcile": resting.reconcile,
    "memory": resting.memory,
    "output": output.output,
    # Last, as its 200 jobs would weigh on the others.
    "crowd": crowds.crowd,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=1024, help="what the jobs of `output` print")
    parser.add_argument("--peers", type=Path, default=Path(".venv/peers"), help="holds their environments")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}.")
    find_pulumi()  # A lab has no way out.
    broken = False
    print(HEADING, flush=True)
    for name in given.rows or ROWS:
        began = time.monotonic()
        try:
            measure(name, given)
        except Exception:
            traceback.print_exc()
            print(Figure(f"`{name}`", "", "The measurement failed", False), flush=True)
            broken = True
        print(
            f"{name} took {time.monotonic() - began:.0f} s at load {os.getloadavg()[0]:.1f}", file=sys.stderr
        )
    sys.exit(broken)


def measure(name: str, given: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, Lab() as lab, lab.entered():
        site = Site(Path(folder), lab, given.rounds, given.megabytes, given.peers.absolute())
        try:
            for figure in ROWS[name](site):
                print(figure, flush=True)
        finally:
            site.close()


main()
