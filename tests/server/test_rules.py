"""What a server lets through, tried without one."""

import dataclasses
import json
from datetime import timedelta
from pathlib import PurePath
from typing import get_args, get_type_hints

import pytest
from fastapi import HTTPException
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from gpufleet.agent.protocol import Claim, Gpu
from gpufleet.agent.transfer.blobs import digest_of
from gpufleet.agent.transfer.manifest import FILE, FOLDER, Entry, Tree
from gpufleet.agent.transfer.manifest import encode as manifest_of
from gpufleet.bundles.keeping import kept
from gpufleet.bundles.packing import Bundle, Packed, pack
from gpufleet.errors import GpufleetError
from gpufleet.hosts.client import local_agent
from gpufleet.planning.clusters import place_nodes
from gpufleet.planning.demand import Demand, eligible_fleets
from gpufleet.planning.nodes import new_run
from gpufleet.planning.privileges import reach_of
from gpufleet.records.base import Record, utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet.spec.loading import parse_configuration
from gpufleet.store.project import Home, Store
from gpufleet.store.servers import find_server
from gpufleet.store.tokens import AdminToken, token_digest
from gpufleet_control.api import Forbidden
from gpufleet_control.changes import RunChange
from gpufleet_control.project import Project
from gpufleet_control.remote.operations import operations
from gpufleet_control.remote.wire import Approval, Submission, encode
from gpufleet_control.server import tickets
from gpufleet_control.server.callers import Callers
from gpufleet_control.server.limits import WRONG_TOKENS_PER_MINUTE, OpenCalls, Tally
from gpufleet_control.teams.permissions import require_entry
from gpufleet_providers.steps.context import Context
from tests.planning.samples import NOON, fleet, inventory, own_host, seen, task

TASK = {"type": "task", "name": "train", "commands": ["true"]}
FLEET = {"type": "fleet", "name": "pool", "nodes": "0..1"}
SERVICE = {"type": "service", "name": "web", "port": 80}
SSH_FLEET = {"type": "fleet", "name": "pool", "ssh_config": {"hosts": ["host"]}, "env": {"KEY": "hunter2"}}
TPU_HOST = dataclasses.replace(inventory(), gpus=[Gpu("tpu", "google", "v4-8", 128)])
FILES = Packed("a" * 64, 1, 4)


@pytest.fixture
def acting(tmp_path):
    def context(user="first", role="member", project="main"):
        store = Store(Home(tmp_path), project)
        store.user, store.role = user, role
        return Context(store)

    return context


@pytest.mark.parametrize(
    ("configuration", "named"),
    [
        ({**TASK, "privileged": False, "volumes": ["/data/:/data"], "files": ["/etc"], "nodes": 2}, None),
        ({**TASK, "privileged": True}, "`privileged`"),
        ({**TASK, "docker": True}, "`docker`"),
        ({**TASK, "volumes": ["/:/host"]}, "host folder / "),
        ({**TASK, "volumes": ["/data/link:/data"]}, "host folder /data/link"),
        ({**TASK, "backends": ["local"]}, "`local`"),
        ({**TASK, "fleets": ["local"]}, "`local`"),
        ({**SERVICE, "groups": [{"replicas": 1, "commands": ["true"]}]}, None),
        ({**SERVICE, "groups": [{"replicas": 1, "commands": ["true"], "privileged": True}]}, "`privileged`"),
        ({"type": "gateway", "ssh_config": "host"}, "`type: gateway`"),
        ({**TASK, "build": {"push": "registry.example.com/app"}}, "`build`"),
        (FLEET, None),
        ({**FLEET, "setup": ["true"]}, "`setup`"),
        ({**FLEET, "teardown": "self"}, "`teardown`"),
        ({"type": "fleet", "backends": ["local"]}, "`local`"),
        ({"type": "fleet", "ssh_config": {"hosts": ["host"]}}, "`ssh_config`"),
        ({"type": "volume", "backend": "kubernetes", "size": 10}, None),
        ({"type": "volume", "backend": "kubernetes", "claim_name": "theirs"}, "`claim_name`"),
    ],
)
def test_what_reaches_a_host_is_named(configuration, named):
    reach = reach_of(parse_configuration(configuration), ["/data"])
    assert named in reach if named else reach is None


def test_a_members_run_is_confined_to_containers_on_other_machines(acting):
    spec = tickets.request_for(acting(), Submission(spec={**TASK, "confined": False})).spec

    def placed(host):
        return place_nodes(Demand(spec), [fleet(seen(host))], None)

    assert isinstance(placed(own_host()), list)
    assert "no usable Docker" in str(placed(own_host(docker=False)))
    assert "gpufleet itself" in str(placed(own_host().but(target=None)))
    tpus = own_host().but(inventory=TPU_HOST)
    on_tpus = Demand(spec.with_overrides({"image": "jax", "resources": {"gpu": "v4-8"}}))
    assert "privileged" in str(place_nodes(on_tpus, [fleet(seen(tpus))], None))
    assert isinstance(placed(tpus), list), "its CPUs may be used"
    with pytest.raises(GpufleetError, match="Apply a fleet first"):
        eligible_fleets(spec, [])
    assert eligible_fleets(spec.with_overrides({"backends": ["kubernetes"]}), []) == []
    assert not tickets.request_for(acting(role="admin"), Submission(spec=TASK)).spec.confined


def test_a_members_run_gets_no_network_that_has_the_servers_loopback(tmp_path):
    here = local_agent(tmp_path).inventory()
    hosts = [own_host(0, shares_loopback=here.shares_loopback), own_host(1)]
    pool = [fleet(*map(seen, hosts), placement="cluster")]

    assert isinstance(place_nodes(Demand(task(nodes=2)), pool, None), list)
    assert "own machine" in str(place_nodes(Demand(task(nodes=2, confined=True)), pool, None))
    assert isinstance(place_nodes(Demand(task(confined=True)), [fleet(seen(hosts[0]))], None), list)


def test_a_member_neither_replaces_nor_deletes_an_admins_fleet(acting):
    store = acting().store
    store.fleets.put(FleetRecord(id="pool", sealed_spec=store.keys.seal(SSH_FLEET), created_at=NOON))
    with pytest.raises(Forbidden, match="Fleet pool has"):
        tickets.request_for(acting(), Submission(spec=FLEET))
    with pytest.raises(Forbidden, match="Fleet pool has"):
        Project.of(acting()).delete_fleet("pool")


@pytest.mark.parametrize(
    ("fields", "host", "problem"),
    [
        ({}, own_host(), None),
        ({"privileged": True}, own_host(), "`privileged`"),
        ({}, own_host().but(inventory=TPU_HOST), "privileged container"),
        ({}, own_host(docker=False), "outside a container"),
        ({"image": "busybox"}, own_host().but(target=None), "server's own machine"),
    ],
)
def test_a_member_enters_only_the_jobs_that_a_member_could_have_started(acting, fields, host, problem):
    store, spec = acting().store, parse_configuration(TASK | fields)
    store.instances.live.put(host)
    run = new_run(spec, NOON, sealed_spec=store.keys.seal(spec.to_stored()))
    run = store.runs.add(run.but(jobs=[run.job.placed_on(host, Claim(gpus=["tpu"]))]))

    assert bool(Project.of(acting()).doors.reachable().runs) == (problem is None)
    require_entry(acting(role="admin"), run, 0)
    if problem:
        with pytest.raises(Forbidden, match=problem):
            require_entry(acting(), run, 0)


def test_the_server_looks_up_no_path_or_variable(acting, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    fields = {"files": ["/etc/passwd"], "repos": ["/"], "env": ["KEY"]}
    request = tickets.request_for(acting(), Submission(spec=TASK | fields))

    assert (pack(request.spec, request.folder), request.spec.env) == (None, {"KEY": None})
    with pytest.raises(GpufleetError, match="name"):
        tickets.request_for(acting(), Submission(spec={**TASK, "name": "../up"}))
    with pytest.raises(GpufleetError, match="SHA-256"):
        tickets.request_for(acting(), Submission(spec=TASK, packed=Packed("../keys/passphrase")))


def test_a_ticket_holds_for_its_user_role_project_and_time(acting, monkeypatch):
    spec = task(env={"KEY": "hunter2"}, confined=True)
    change = RunChange("train", spec, new_run(spec, NOON))
    planned = tickets.issue(acting().store, change)
    approval = Approval(ticket=planned.ticket)

    assert "hunter2" not in planned.model_dump_json()
    assert tickets.redeem(acting(), approval) == change
    for other in (acting("second"), acting(role="admin"), acting(project="other")):
        with pytest.raises(GpufleetError, match=r"another user or role|not a ticket"):
            tickets.redeem(other, approval)
    monkeypatch.setattr(tickets, "LIFE_SECONDS", -1)
    with pytest.raises(GpufleetError, match="old"):
        tickets.redeem(acting(), approval)


def test_uploads_are_complete_checked_and_their_users_own(acting):
    def submit(user, content):
        context, uploads = acting(user), Project.of(acting(user)).uploads
        request = tickets.request_for(context, Submission(spec=TASK, packed=FILES))
        bundle = Bundle([], packed=request.folder)
        change = RunChange("train", request.spec, new_run(request.spec, NOON), bundle=bundle)
        manifest = manifest_of([Tree("f", [Entry("", FILE, 0o644, 4, (digest_of(content),))])])
        approval = Approval(ticket=tickets.issue(context.store, change).ticket, manifest=digest_of(manifest))
        assert uploads.begin(manifest) == [digest_of(content)]
        with pytest.raises(GpufleetError, match="not been uploaded"):
            tickets.redeem(context, approval)
        uploads.add([content])
        assert uploads.begin(manifest) == []
        return tickets.redeem(context, approval).bundle.id

    first, second = submit("first", b"good"), submit("second", b"evil")
    assert digest_of(b"good") in kept(acting().store, first).sizes
    assert digest_of(b"evil") in kept(acting().store, second).sizes
    leaving = [Tree("f", [Entry("", FOLDER), Entry("../up", FILE)])]
    unnamed = [Tree("f", [Entry("", FILE, 0o644, 4, ("../../keys/passphrase",))])]
    for manifest in (b"", b"[]", b'{"format": 1, "trees": [1]}', manifest_of(leaving), manifest_of(unnamed)):
        with pytest.raises(GpufleetError, match="not a manifest"):
            Project.of(acting()).uploads.begin(manifest)


def test_results_hold_no_secret():
    probe = {"type": "http", "headers": [{"name": "Key", "value": "hunter2"}]}
    login = {"username": "me", "password": "hunter2"}
    service = parse_configuration({**SERVICE, "image": "a", "probes": [probe], "registry_auth": login})
    values = [parse_configuration(SSH_FLEET), service, own_host().but(sealed_env="hunter2")]

    assert json.dumps(encode(values, reveal=True)).count("hunter2") == 4
    assert "hunter2" not in json.dumps(encode(values, reveal=False))


def kinds_in(hint, found):
    if hint not in found:
        found.append(hint)
        inner = list(get_args(hint))
        if isinstance(hint, type) and issubclass(hint, BaseModel):
            inner += [field.annotation for field in hint.model_fields.values()]
        elif dataclasses.is_dataclass(hint) and isinstance(hint, type):
            inner += get_type_hints(hint).values()
        for each in inner:
            kinds_in(each, found)
    return found


def test_every_served_method_is_described_and_takes_no_record_or_path():
    for path, operation in operations().items():
        kinds = [kind for kind in kinds_in(operation.arguments, []) if isinstance(kind, type)]
        assert not [kind for kind in kinds if issubclass(kind, Record | PurePath)], path
        assert operation.method.__doc__, path


def test_services_take_the_valid_tokens_of_members_and_admins(acting):
    project = Project.of(acting(role="admin"))
    tokens = {role: project.users.add(f"a-{role}", role).token for role in ("viewer", "member", "admin")}
    project.store.members.grant("a-member", token_digest("expired"), utc_now() - timedelta(seconds=1))

    def admitted():
        digests = project.store.tokens.service_digests()
        return [
            name for name, token in {**tokens, "old": "expired"}.items() if token_digest(token) in digests
        ]

    assert admitted() == ["member", "admin"]
    project.users.revoke("a-member")
    assert admitted() == ["admin"]


def test_limits_end_with_their_minute_or_their_call():
    now = [0.0]
    tally, calls = Tally(1, "requests", lambda: now[0]), OpenCalls(per_user=1, in_all=2)
    tally.count("first")
    tally.check("second")
    with pytest.raises(HTTPException, match=r"429.*1 requests a minute"):
        tally.check("first")
    now[0] = 60
    tally.check("first")

    with calls.one_of("first"), pytest.raises(HTTPException), calls.one_of("first"):
        pass
    with calls.one_of("first"), calls.one_of("second"), pytest.raises(HTTPException), calls.one_of("third"):
        pass


def test_wrong_tokens_lock_out_only_what_could_be_guessed(acting):
    store = acting(role="admin").store
    token = Project.of(Context(store)).users.add("ci").token
    AdminToken(store.home.path).set("short")
    callers, connection = Callers(store.home), HTTPConnection({"type": "http", "client": ("192.0.2.1", 1)})
    assert callers.admit("short", connection).roles == {"main": "admin"}

    for attempt in range(WRONG_TOKENS_PER_MINUTE):
        with pytest.raises(HTTPException, match="401"):
            callers.admit(f"guess {attempt}", connection)
    for guess in ("short", "0" * 64):
        with pytest.raises(HTTPException, match="429"):
            callers.admit(guess, connection)
    store.home.config_file.write_text("projects: [")
    assert callers.admit(token, connection).roles == {"main": "member"}


def test_variables_name_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("DSTACK_TOKEN", " token\r\n")
    assert find_server(Home(tmp_path), None) is None
    monkeypatch.setenv("DSTACK_SERVER_URL", "https://gpus.example.com/")
    monkeypatch.setenv("DSTACK_PROJECT", "lab")
    name, link = find_server(Home(tmp_path), None)
    assert (name, link.url, link.token) == ("lab", "https://gpus.example.com", "token")
    monkeypatch.delenv("DSTACK_TOKEN")
    with pytest.raises(GpufleetError, match="Set DSTACK_TOKEN"):
        Project(home=tmp_path)
