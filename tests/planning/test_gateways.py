"""What of a gateway is honoured, which one a service gets, and how its traffic adds up."""

from pathlib import Path

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.planning.gateway_choice import choose_gateway
from gpufleet.planning.gateways import dns_record, in_project, moving_keys, resolve_gateway
from gpufleet.planning.services.traffic import merged
from gpufleet.records.base import utc_now
from gpufleet.records.gateway import GatewayRecord
from gpufleet.records.traffic import Traffic
from gpufleet.spec.gateways import GatewaySpec
from gpufleet.spec.problems import InvalidConfiguration
from gpufleet.spec.services import ServiceSpec

RENTED = {"backend": "vultr", "region": "ewr"}
ACME = {"type": "acme", "directory": "https://ca.example/directory"}


def spec(**fields):
    return GatewaySpec.from_stored({**({} if "ssh_config" in fields else RENTED), **fields})


def record(name, default=False, **fields):
    stored = spec(**{"domain": f"{name}.example", **fields}).to_stored()
    return GatewayRecord(id=name, uid=name, stored_spec=stored, created_at=utc_now(), default=default)


GATEWAYS = {
    each.id: each
    for each in (record("main", default=True), record("plain", certificate=None), record("bare", domain=None))
}


def chosen(gateways=GATEWAYS, out_of_reach=False, **fields):
    service = ServiceSpec.from_stored({"name": "chat", "port": 80, "commands": ["serve"], **fields})
    found = choose_gateway(service, "team", gateways, out_of_reach=out_of_reach)
    return found and found.id


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "main"),
        ({"gateways": {}}, None),
        ({"out_of_reach": True}, None),
        ({"gateway": False}, None),
        ({"gateway": True}, "main"),
        ({"gateway": "team/plain"}, "plain"),
        ({"gateway": "plain", "https": "auto"}, "plain"),
    ],
)
def test_a_service_gets_the_gateway_that_it_names_or_else_the_default(fields, expected):
    assert chosen(**fields) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"gateway": True, "gateways": {}}, "needs a default gateway"),
        ({"gateway": "other"}, "no gateway named other"),
        ({"gateway": "theirs/main"}, "another project's"),
        ({"gateway": "bare"}, "has no domain"),
        ({"gateway": "plain", "https": True}, "cannot serve `https: true`"),
        ({"gateway": True, "out_of_reach": True}, "cannot reach replicas"),
        ({"name": "gateway"}, "keeps gateway.main.example"),
    ],
)
def test_a_gateway_that_cannot_be_used_is_refused_with_the_cause(fields, words):
    with pytest.raises(GpufleetError, match=words):
        chosen(**fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"replicas": 2}, "`replicas`"),
        ({"public_ip": False}, "`public_ip: false`"),
        ({"load_balancer": {"type": "alb"}}, "`load_balancer`"),
        ({"certificate": {"type": "acm", "arn": "a"}}, "type acm"),
        ({"backend": "kubernetes"}, "`backend: kubernetes`"),
        ({"ssh_config": {"hostname": "a", "ssh_key": {"public": "k"}}}, "`ssh_key`"),
        ({"certificate": {**ACME, "root": "missing.pem"}}, "no such file"),
        ({"certificate": {**ACME, "root": __file__}}, "PEM certificates"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(fields, words):
    with pytest.raises(GpufleetError, match=words):
        resolve_gateway(spec(**fields), Path("/nowhere"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": None}, "backend: This key is required, unless"),
        ({"ssh_config": {"hosts": ["a", "b"]}}, "one host"),
        ({"certificate": {**ACME, "directory": "https://{env.HOME}"}}, "https:// address"),
    ],
)
def test_a_gateway_has_one_place(fields, words):
    with pytest.raises(InvalidConfiguration, match=words):
        spec(**fields)


@pytest.mark.parametrize(
    "domain", ["*.a.example", "https://a.example", "a.example:8443", "{env.X}", "10.0.0.1", ""]
)
def test_a_domain_is_a_plain_name(domain):
    with pytest.raises(GpufleetError, match="`domain` should be"):
        in_project(spec(domain=domain), "edge", "team")


def test_a_domain_is_tidied_and_may_name_the_project():
    assert (
        in_project(spec(domain=" ${{ run.project_name }}.Example. "), "edge", "Team").domain == "team.example"
    )


def test_only_a_change_of_machine_cannot_be_made_in_place():
    own = spec(ssh_config="edge")

    assert moving_keys(own, spec(ssh_config={"hostname": "edge", "identity_file": "/new"}, domain="a")) == []
    assert moving_keys(own, spec(ssh_config="other")) == ["ssh_config"]
    assert moving_keys(spec(), spec(region="ams", certificate=None)) == ["region"]


def test_the_dns_record_suits_the_address():
    kinds = [dns_record("a.example", address)[1] for address in ("192.0.2.1", "2001:db8::1", "edge.example")]

    assert kinds == ["A", "AAAA", "CNAME"]


def test_traffic_adds_up_and_a_replica_has_not_drained_while_any_proxy_routes_to_it():
    local = Traffic(rps={60: 1}, in_flight={"new": 2}, routed_to=["new"], watched_seconds=500)
    gateway = Traffic(rps={60: 2}, held=1, in_flight={"new": 1}, routed_to=["old", "new"], watched_seconds=9)

    assert merged([local, gateway]) == Traffic(
        rps={60: 3}, held=1, in_flight={"new": 3, "old": 1}, routed_to=["new"], watched_seconds=9
    )
