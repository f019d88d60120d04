"""A queue of mixed runs goes to a partly busy fleet, by the calls that plan a folder or a program."""

import gc
import random
import time
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.speed.measuring import Figure, alternating
from gpufleet.agent.protocol import Claim, Gpu
from gpufleet.planning.demand import Demand
from gpufleet.planning.nodes import new_run
from gpufleet.store.project import Home, Store
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.machines.roster import Roster
from gpufleet_providers.steps.placing import assign, reserve
from tests.planning.samples import NOON, fleet, own_host, seen, task

JOBS, JOBS_A_HOST = 10_000, 10
ROUNDS = 3

# How many in a hundred jobs ask for each. The last two fit no host.
ASKS = [
    (20, {"cpu": "2.."}),
    (15, {"cpu": "8..", "memory": "32GB.."}),
    (25, {"gpu": 1}),
    (15, {"gpu": "MI300X:1", "cpu": "8..", "memory": "64GB.."}),
    (8, {"gpu": "80GB..:1", "memory": "128GB.."}),
    (8, {"gpu": 2, "cpu": "16.."}),
    (4, {"gpu": "H100:4"}),
    (3, {"gpu": 8, "memory": "512GB.."}),
    (1, {"gpu": "B200:1"}),
    (1, {"memory": "8TB.."}),
]
# How many in ten hosts are of each kind: GPUs, their vendor, name and memory, CPUs, and memory.
KINDS = [
    (5, (8, "amd", "MI300X", 192, 104, 1792)),
    (3, (8, "nvidia", "H100", 80, 192, 2048)),
    (1, (4, "nvidia", "L40S", 48, 64, 512)),
    (1, (0, "", "", 0, 128, 512)),
]


def planning(_site):
    dice = random.Random(0)
    hosts = [_host(number, dice) for number in range(JOBS // JOBS_A_HOST)]
    queue = [_queued(number, dice) for number in range(JOBS)]
    placed = []
    with TemporaryDirectory() as folder:
        plan = partial(_plan, Context(Store(Home(folder), "main")), placed)
        tenth, whole = alternating(
            ROUNDS,
            partial(plan, queue[: JOBS // 10], hosts[: len(hosts) // 10]),
            partial(plan, queue, hosts),
        )
    yield Figure(
        f"Planning {JOBS:,} jobs on {len(hosts):,} hosts",
        "under 1 s, and near-linear from a tenth of that",
        f"{whole:.2f} s of CPU, {whole / tenth:.1f} times a tenth's {tenth:.3f} s; {placed[-1]:,} jobs fit",
        whole < min(1, 15 * tenth),
    )


def _plan(context, placed, queue, hosts) -> float:
    """Return the seconds that it took, and add to `placed` how many runs got a host."""
    view = fleet(*hosts, ssh_config={"hosts": [host.instance.target.hostname for host in hosts]})
    placed.append(0)
    gc.collect()
    began = time.process_time()
    roster = Roster(context, view, preview=True)
    for run, demand in queue:
        if isinstance(choices := reserve(demand, [roster], run), list):
            assign([roster], run, demand.task, choices)
            placed[-1] += 1
    return time.process_time() - began


def _host(number, dice):
    count, vendor, name, size, cpus, memory = _one_of(KINDS, dice)
    gpus = [Gpu(f"GPU-{number}-{n}", vendor, name, size) for n in range(count)]
    host = own_host(number, blocks="auto", cpus=cpus, memory_gb=memory)
    busy = gpus[: dice.choice([0, 0, 1, 3])]
    claims = {f"on-{gpu.id}": Claim([gpu.id], 1 / count) for gpu in busy}
    return seen(host.but(inventory=replace(host.inventory, gpus=gpus)), **claims)


def _queued(number, dice):
    commands = [f"python train.py --seed {number}"]
    spec = task(name=f"run-{number}", commands=commands, resources=_one_of(ASKS, dice))
    run = new_run(spec, NOON)
    return run, Demand(spec, displaces=frozenset({run.job.id}))


def _one_of(weighted, dice):
    weights, values = zip(*weighted, strict=True)
    return dice.choices(values, weights)[0]
