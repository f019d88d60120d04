"""What becomes of requests while replicas, services, tokens and the proxy itself come and go."""

import http.server
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.spec.traffic import RateLimit
from gpufleet.store.tokens import AdminToken, new_token
from gpufleet_providers.proxy.home import refresh, taken_over
from tests.installation import Installation
from tests.proxy.site import Site
from tests.user import eventually

pytestmark = pytest.mark.slow


def rest_of(stream, replica):
    replica.release.set()
    with stream:
        return stream.read()


def test_no_request_is_lost_while_replicas_services_and_tokens_change(site):
    service = site.service("chat")
    old = site.replica(service, "old")
    site.publish()
    stream, websocket = site.open("chat/stream"), site.websocket("chat/ws")
    assert stream.readline() == b"data: old\n"

    with site.under_load("chat/") as outcomes:
        new = site.replica(service, "new")
        new.beacon.say("unready")
        site.publish()
        assert site.traffic(service).routed_to == [old.run.job.id]
        assert "new" not in outcomes
        new.beacon.say("ready")
        eventually(lambda: "new" in outcomes)

        site.drain(old.run)
        site.publish()
        seen_by_old = len(old.paths)
        assert site.traffic(service).routed_to == [new.run.job.id]

        for name in ("second", "third"):
            site.replica(site.service(name), name)
            site.publish()
            assert site.json(f"{name}/")["name"] == name
        check_revocation(site)

    assert set(outcomes) == {"old", "new"}
    assert len(old.paths) == seen_by_old
    assert site.traffic(service).in_flight[old.run.job.id] == 2
    with websocket:
        websocket.sendall(b"ping")
        assert websocket.recv(4) == b"ping"
    assert rest_of(stream, old) == b"\ndata: [DONE]\n\n"
    eventually(lambda: site.traffic(service).in_flight[old.run.job.id] == 0)


def test_requests_are_counted_from_the_moment_that_a_service_scales(site):
    busy, quiet, fixed = map(site.service, ("busy", "quiet", "fixed"))
    for service in (busy, quiet, fixed):
        site.replica(service, service.name)
    site.publish()
    assert site.status("quiet/") == 200
    with site.under_load("busy/") as outcomes:
        eventually(lambda: len(outcomes) > 50)
        site.let_scale(busy)
        site.let_scale(quiet)
        site.publish()
    assert set(outcomes) == {"busy"}

    def counted(service):
        traffic = site.traffic(service)
        return round(traffic.rps[300] * max(traffic.watched_seconds, 1))

    for path in ("fixed/", "quiet/") * 40:
        assert site.status(path) == 200
    eventually(lambda: counted(quiet) >= 40)
    assert counted(quiet) <= 41
    assert counted(fixed) <= 1, "only one that was in flight at a sample can show"
    assert site.traffic(quiet).watched_seconds < site.traffic(fixed).watched_seconds


def check_revocation(site):
    admin, token = AdminToken(site.home.path), new_token()
    bearer = {"Authorization": f"Bearer {token}"}
    admin.set(token)
    refresh(site.home)
    assert site.status("chat/", headers=bearer) == 200
    refresh(site.home)  # Caddy now matches it by itself.
    assert site.status("chat/", headers=bearer) == 200
    admin.set(new_token())
    refresh(site.home)
    assert site.status("chat/", headers=bearer) == 403


def test_the_least_busy_replica_is_chosen_and_one_that_takes_no_connection_is_passed_over(site):
    service = site.service("chat")
    replicas = {name: site.replica(service, name) for name in "ab"}
    site.publish()

    with site.open("chat/stream") as stream:
        busy = replicas.pop(stream.readline().split()[1].decode())
        (idle,) = replicas.values()
        assert {site.json("chat/")["name"] for _ in range(10)} == {idle.name}

        down = site.replica(service, "down")
        down.refuse_connections()
        idle.beacon.say("unready")
        busy.beacon.close()  # Silence changes nothing.
        site.publish()
        for body in ("kept", iter([b"streamed"])):
            seen = site.json("chat/", body)
            assert (seen["name"], seen["body"]) in {(busy.name, "kept"), (busy.name, "streamed")}


def test_at_zero_replicas_requests_are_held_and_wake_the_newest_version(site):
    service = site.service("chat", wakes=True)
    site.publish()
    assert site.status("chat/", headers={}) == 403
    assert site.traffic(service).rps[60] == 0

    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(site.json, "chat/", body) for body in ("kept", iter([b"streamed"]))]
        leaver = site.connect()
        leaver.request("POST", "/proxy/services/main/chat/", "never mind", site.bearer)
        eventually(lambda: site.traffic(service).held == 3)
        leaver.close()
        eventually(lambda: site.traffic(service).held == 2)
        traffic = site.traffic(service)
        assert traffic.rps[60] > 0
        assert traffic.concurrency[60] > 0

        # Held requests outlast a change of Caddy's configuration, and the proxy follows the records unasked.
        site.service("other")
        site.publish()
        site.replica(service, "newest")
        assert [(a.result()["name"], a.result()["body"]) for a in answers] == [
            ("newest", "kept"),
            ("newest", "streamed"),
        ]

        sleeper = site.service("sleeper", wakes=True)
        site.publish()
        stopped = pool.submit(site.json, "sleeper/", status=404)
        eventually(lambda: site.traffic(sleeper).held)
        site.store.services.remove(sleeper.id)
        assert "stopped" in stopped.result()["detail"]


def test_it_recovers_from_kills_and_damage_keeps_its_port_and_leaves_with_the_last_service(site):
    service = site.service("chat")
    replica = site.replica(service)
    site.publish()
    url = site.folder.url()

    for victim in range(3):
        (caddy,) = site.processes("caddy")
        [caddy, *sorted(site.processes("sh"), key=lambda shell: shell.pid)][victim].kill()
        eventually(lambda caddy=caddy: caddy not in site.processes("caddy"), 20)
        eventually(lambda: site.status("chat/") == 200)

    (proxy,) = site.processes("python")
    proxy.kill()
    eventually(lambda: not site.processes())
    assert site.traffic(service) is None
    site.publish()
    assert (site.folder.url(), site.status("chat/")) == (url, 200)

    record = Path(site.store.runs.live.where(replica.run.id))
    record.write_text("{")
    refresh(site.home)
    assert site.status("chat/") == 200

    site.store.services.remove(service.id)
    eventually(lambda: not site.processes())


class Dashboard(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def dashboard(site):
    path = Path(site.sockets, "server")
    with socketserver.UnixStreamServer(str(path), Dashboard) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield path
        server.shutdown()


def test_ports_do_not_collide_and_a_server_takes_over_and_leaves_without_a_loss(
    lab, site, dashboard, tmp_path, monkeypatch
):
    """The lab's loopback is its own, so real port numbers can be used."""
    second = Site(tmp_path / "second")
    for each, name in ((site, "first"), (second, "second")):
        each.replica(each.service("chat"), name)
    monkeypatch.delenv("GPUFLEET_PROXY_PORT")
    site.publish()
    monkeypatch.setenv("GPUFLEET_PROXY_PORT", "3000")
    with pytest.raises(GpufleetError, match=r"127\.0\.0\.1:3000: another program does.*GPUFLEET_PROXY_PORT"):
        second.publish()
    monkeypatch.delenv("GPUFLEET_PROXY_PORT")
    assert second.folder.url() == "http://127.0.0.1:3001"
    second.publish()
    assert (site.folder.url(), second.folder.url()) == ("http://127.0.0.1:3000", "http://127.0.0.1:3001")
    assert second.json("chat/")["name"] == "second"

    def policy():
        with site.open("chat/") as answer:
            return answer.headers["Content-Security-Policy"]

    assert policy() is None
    with site.under_load("chat/") as outcomes:
        with (
            pytest.raises(GpufleetError, match="3001: another program"),
            taken_over(site.home, "0.0.0.0", 3001, dashboard),
        ):
            pytest.fail("Two homes share a port.")
        with taken_over(site.home, "0.0.0.0", 3000, dashboard) as url:
            outside = site.connect(f"http://{lab.address}:3000")
            assert (url, site.status("/api", connection=outside)) == ("http://127.0.0.1:3000", 204)
            with (
                pytest.raises(GpufleetError, match="already runs"),
                taken_over(site.home, "localhost", 80, dashboard),
            ):
                pytest.fail("Two servers share a home.")
        assert (site.status("/api"), site.status("chat/", connection=outside)) == (502, 200)
        assert policy().startswith("sandbox "), "a page that is opened now may outlast the server's absence"
        with taken_over(site.home, "localhost", 3000, dashboard), pytest.raises(ConnectionRefusedError):
            socket.create_connection((lab.address, 3000))
    assert set(outcomes) == {"first"}

    # A server that comes first starts the proxy, which needs no service then, and starts it again.
    second.store.services.remove(*second.store.services.keys())
    eventually(lambda: not second.processes())
    with taken_over(second.home, "0.0.0.0", 4000, dashboard) as url:
        assert (url, second.status("chat/")) == ("http://127.0.0.1:4000", 404)
        (proxy,) = second.processes("python")
        proxy.terminate()
        eventually(lambda: not second.folder.server_socket.is_symlink())
        eventually(second.folder.server_socket.is_symlink)
        assert second.status("/api") == 204
    eventually(lambda: not second.processes())
    second.close()


def test_after_an_upgrade_it_becomes_the_new_code_if_that_starts_and_loses_no_request(
    site, tmp_path, monkeypatch
):
    installation = Installation(tmp_path / "code", monkeypatch)
    replica = site.replica(site.service("chat"))
    site.replica(site.service("limited", rate_limits=[RateLimit(rps=1000, burst=1000)]))
    site.publish()
    url, (proxy,) = site.folder.url(), site.processes("python")
    replica.beacon.hush()

    installation.upgrade("raise ImportError")
    eventually(lambda: "does not start" in site.folder.log.read_text(), 20)
    stream = site.open("chat/stream")
    assert stream.readline() == b"data: a\n"

    with site.under_load("chat/", 1) as straight, site.under_load("limited/", 1) as by_the_gate:
        installation.upgrade()
        eventually(lambda: "Making way" in site.folder.log.read_text())
        time.sleep(1.5)  # Time enough to cut the stream, if it would.
        assert rest_of(stream, replica) == b"\ndata: [DONE]\n\n"
        eventually(lambda: installation.is_new(proxy), pause=0.02)
        threading.Timer(2, replica.beacon.say, ["ready"]).start()
        site.publish()  # It finds no proxy that answers, and the one that it starts must not get in.
        assert site.status("chat/") == 200
    assert {*straight, *by_the_gate} == {"a"}
    assert (site.folder.url(), site.processes("caddy")[0].parent().parent()) == (url, proxy)
