"""Random fleets and queues, with most of what decides where a job goes."""

from dataclasses import replace
from functools import cache
from json import dumps, loads

from gpufleet.agent.protocol import Claim, Gpu
from gpufleet.planning.demand import Demand
from gpufleet.planning.sighting import Sighting
from gpufleet.spec.loading import parse_configuration
from tests.planning.samples import NOON, fleet, own_host, rented_host, seen

RESOURCES = [
    {},
    {"memory": "8GB.."},
    {"cpu": "6.."},
    {"gpu": 1},
    {"gpu": 1, "cpu": "8.."},
    {"gpu": "MI300X:2"},
    {"gpu": "nvidia:1.."},
    {"gpu": {"total_memory": "300GB.."}},
    {"gpu": 8},
]
TRAITS = [
    *[{}] * 6,
    {"nodes": 2},
    {"image": None},
    {"confined": True},
    {"working_dir": "/caf\udce9"},
    {"backends": ["hotaisle"]},
    {"instances": ["a-1", "b-2"]},
    {"max_price": 4},
    {"type": "service", "port": 80},
    {"type": "service", "port": 80, "commands": ["serve $PORT"]},
    {"groups": [{"name": "head"}, {"name": "worker", "resources": {"gpu": 4}}], "resources": None},
    {"groups": [{"name": "only", "resources": {"gpu": 2}}], "resources": None},
]


def some_fleet(name, dice):
    hosts = [some_host(name, number, dice) for number in dice.sample(range(14), dice.randint(0, 12))]
    return replace(fleet(*hosts, placement="cluster"), name=name)


def some_host(fleet_name, number, dice):
    count, blocks = dice.choice([0, 2, 4, 8]), dice.choice([1, 2, "auto", "auto"])
    if count and dice.random() < 0.3:
        host = rented_host(number, count, blocks)
    else:
        hardware = {"memory_gb": dice.choice([4, 125]), "docker": dice.random() < 0.8}
        host = own_host(number, count, blocks, internal_ips=["10.0.0.5"] * (number != 3), **hardware)
    model = dice.choice([("amd", "MI300X", 192), ("nvidia", "H100", 80)])
    gpus = [Gpu(f"{fleet_name}{number}-{n}", *model) for n in range(count)]
    host = host.but(
        id=f"{fleet_name}{number}", fleet=fleet_name, inventory=replace(host.inventory, gpus=gpus)
    )
    if dice.random() < 0.15:
        unready = [host, host.but(phase="provisioning"), host.but(phase="pending", inventory=None)]
        return Sighting(dice.choice(unready), NOON)
    held = gpus[: dice.choice([0, 0, 1, 2])]
    sighting = seen(host, **{f"old{n}": Claim([gpu.id], 1 / count) for n, gpu in enumerate(held)})
    faults = {gpu.id: "has vanished" for gpu in gpus if dice.random() < 0.05}
    return replace(sighting, status=replace(sighting.status, gpu_faults=faults))


def some_queue(dice, length):
    """A few shapes come again and again, under different names."""
    shapes = [{"resources": dice.choice(RESOURCES), **dice.choice(TRAITS)} for _ in range(7)]
    for number in range(length):
        spec = _spec(dumps(dice.choice(shapes))).model_copy(update={"name": f"run-{number}"})
        displaced = dice.choice([f"{number}-0"] * 8 + ["old0", f"{number // 2}-0"])
        trusts_image, host_network = dice.random() < 0.1, spec.type == "service" and dice.random() < 0.7
        yield Demand(spec, trusts_image, frozenset({displaced}), host_network=host_network)


@cache
def _spec(text):
    fields = loads(text)
    usual = {"type": "task", "image": "app"} | ({} if "groups" in fields else {"commands": ["work"]})
    return parse_configuration({key: value for key, value in (usual | fields).items() if value is not None})
