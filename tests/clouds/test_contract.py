"""What every cloud must do. With `--real-cloud NAME`, the tests that need no fake rent from that account."""

from dataclasses import asdict

import pytest

from gpufleet.agent.keeper import send
from gpufleet.offers import Wishes
from gpufleet.records.instance import marked_instance
from gpufleet.store.project import Home
from gpufleet_providers.clouds.base import BadCredentials, CloudError, NoCapacity, NoQuota, Refused
from gpufleet_providers.clouds.registry import BUILT_IN
from gpufleet_providers.steps.machines.booting import prepare
from gpufleet_providers.steps.machines.renting import rent
from gpufleet_providers.steps.machines.returning import give_back, terminate
from gpufleet_providers.steps.machines.strays import find_strays
from tests.clouds.accounts import Account
from tests.fakes.clouds import FAKES
from tests.fakes.faults import Drop, Late, Status

pytestmark = pytest.mark.slow


def pytest_generate_tests(metafunc):
    real = metafunc.config.getoption("real_cloud")
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", [real] if real else FAKES)


@pytest.fixture
def fake(name, request):
    if request.config.getoption("real_cloud"):
        pytest.skip("needs a fake")
    with FAKES[name]() as cloud:
        yield cloud


@pytest.fixture
def account(name, request, tmp_path):
    if not request.config.getoption("real_cloud"):
        # Hot Aisle cannot mark at launch, so it finds a lost machine only in a team of our own.
        exclusive = {"exclusive": True} if name == "hotaisle" else {}
        yield Account(tmp_path, {**request.getfixturevalue("fake").backend, "settling_time": 0, **exclusive})
        return
    backends = Home().open("main").settings().backends
    written = [backend.to_stored() for backend in backends if backend.type == name]
    assert written, f"the project main has no {name} backend"
    account = Account(tmp_path, *written, real=True)
    yield account
    for machine in account.cloud.machines():
        if marked_instance(machine.mark, account.store.keys.project_id):
            terminate(account.context, account.cloud, machine.id)


def test_every_built_in_cloud_has_a_fake():
    assert set(FAKES) == set(BUILT_IN)


def test_offers_are_priced_and_can_be_told_apart(account, name):
    offers = account.backend.offers()

    assert len({(o.instance_type, o.region, o.spot) for o in offers}) == len(offers) > 0
    for offer in offers:
        shape = offer.shape
        assert offer.backend == name
        assert min(offer.price, shape.cpus, shape.memory_gb) > 0
        assert not shape.gpu_count or (shape.gpu_name and shape.gpu_vendor in ("amd", "nvidia"))


def test_a_machine_is_marked_boots_and_deletes_itself(account):
    cloud, offer = account.cloud, account.offer()
    wishes = Wishes(
        tags={"team": "vision"} if offer.tag_pattern else {},
        cluster="gpufleet-contract" if offer.private_network else None,
    )
    instance = rent(account.context, account.lease([offer], wishes), None)
    machine_id = instance.rental.machine_id

    account.wait_for(lambda: cloud.booted(machine_id))
    machine = account.listed(machine_id)
    assert (machine.mark, machine.shape.gpu_count) == (instance.rental.mark, offer.shape.gpu_count)
    assert machine.hostname
    assert not machine.interrupted
    if account.real:
        assert prepare(account.context, instance).inventory.docker
    private = cloud.complete(machine_id, wishes)
    assert private == cloud.complete(machine_id, wishes)
    assert (private is not None and private.ip != machine.hostname) == offer.private_network

    assert send(asdict(cloud.termination_call(machine_id))).startswith("HTTP 2")
    account.wait_for(lambda: account.listed(machine_id) is None)
    cloud.terminate(machine_id)
    give_back(account.context, instance)
    assert account.store.instances.get(instance.id).phase == "terminated"


def test_a_private_key_is_never_sent(account, fake):
    with pytest.raises(Refused, match="not a public key"):
        account.cloud.authorize(account.store.keys.ssh_key_file.read_text())
    assert not any(b"PRIVATE" in request.body for request in fake.requests)


@pytest.mark.parametrize(
    ("cause", "kind"), [("sell_out", NoCapacity), ("exhaust_quota", NoQuota), ("revoke_key", BadCredentials)]
)
def test_refusals_are_told_apart(account, fake, cause, kind):
    offer, key = account.offer(), fake.api_key
    getattr(fake, cause)()

    with pytest.raises(kind) as raised:
        account.cloud.launch(offer, account.mark())
    assert key not in f"{raised.value} {account.cloud.account} {account.cloud!r}"
    assert fake.machines == []


@pytest.mark.parametrize("fault", [Drop, lambda: Status(502, after=True)], ids=["dropped", "502"])
def test_a_lost_reply_ends_with_one_machine(account, fake, fault):
    lease = account.lease()
    fake.fail_next(*fake.CREATE, fault())

    instance = rent(account.context, lease, None)

    assert len(fake.machines) == 1
    assert account.listed(instance.rental.machine_id).mark == lease.rental.mark
    fake.fail_next(*fake.DELETE, fault())
    give_back(account.context, instance)
    assert fake.machines == []


def test_an_order_that_lands_late_is_never_called_refused_or_repeated(account, fake):
    offer, mark = account.offer(), account.mark()
    late = fake.fail_next(*fake.CREATE, Late())

    with pytest.raises(CloudError) as raised:
        account.cloud.launch(offer, mark)
    late.land()

    assert not isinstance(raised.value, Refused)
    assert [m.mark for m in account.cloud.machines()] == [
        mark if account.cloud.marks_at_launch(offer) else ""
    ]


def test_lists_are_read_to_the_end_through_throttling(account, fake):
    for _ in range(7):
        fake.add_foreign_vm()
    offers = account.backend.offers()
    fake.page_size = 1
    throttle = fake.fail_next(*fake.LIST, Status(429, headers={"Retry-After": "0"}))

    machines = account.cloud.machines()

    assert throttle.arrived.is_set()
    assert len({machine.id for machine in machines}) == len(machines) == 7
    assert {machine.mark for machine in machines} == {""}
    assert account.backend.offers() == offers


@pytest.mark.parametrize(
    "fault", [Status(403), Status(200, "<html>"), Status(200, "{}")], ids=["403", "html", "bare"]
)
def test_a_list_that_failed_is_not_an_empty_one(account, fake, fault):
    fake.fail_next(*fake.LIST, fault)

    with pytest.raises(CloudError):
        account.cloud.machines()


def test_strays_are_found_and_priced_and_a_teammates_machine_is_left(account, fake):
    lease = account.lease()
    instance = rent(account.context, lease, None)
    theirs = fake.add_foreign_vm()
    account.store.instances.live.remove(lease.id)

    (stray,) = find_strays(account.store, account.backend)

    assert (stray.kind, stray.machine.id) == ("unrecorded", instance.rental.machine_id)
    assert stray.offer.price == instance.price
    terminate(account.context, account.cloud, instance.rental.machine_id)
    assert fake.machines == [theirs]
