"""A home with hand-written records of services, whose replicas are threads of the test."""

import http.client
import json
import os
import shutil
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit
from uuid import uuid4

import psutil

from gpufleet.agent.protocol import Serving
from gpufleet.records.base import utc_now
from gpufleet.records.instance import InstanceRecord
from gpufleet.records.replicas import Membership
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Group, Publication, ServiceRecord
from gpufleet.spec.traffic import Scaling
from gpufleet.store.project import Home, Store
from gpufleet_providers.proxy.address import ProxyFolder
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.publishing import publish, traffic_of
from tests.fakes.model_server import ModelServer
from tests.user import eventually


class Beacon:
    def __init__(self, path):
        self.path = path
        self._word = b"ready\n"
        self._hearers = []
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def say(self, word):
        self._word = f"{word}\n".encode()
        for hearer in self._hearers:
            with suppress(OSError):
                hearer.sendall(self._word)

    def hush(self):
        """Keep new hearers waiting for their first word, as a tunnel does while it is being opened."""
        self._word = b""

    def close(self):
        for each in (self._listener, *self._hearers):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._hearers.append(self._listener.accept()[0])
                self._hearers[-1].sendall(self._word)


class Replica(ModelServer):
    def __init__(self, name, folder):
        super().__init__(name)
        self.endpoint = f"127.0.0.1:{self.server_port}"
        self.beacon = Beacon(f"{folder}/{uuid4().hex[:8]}")
        self.run = None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def refuse_connections(self):
        self.shutdown()
        self.server_close()

    def close(self):
        self.release.set()
        self.refuse_connections()
        self.beacon.close()


class Site:
    def __init__(self, home, project="main"):
        self.home = Home(home)
        self.store = Store(self.home, project)
        self.context = Context(self.store)
        self.folder = ProxyFolder(self.home)
        self.sockets = tempfile.mkdtemp(prefix="gpufleet-test-", dir="/tmp")
        self.bearer = {"Authorization": f"Bearer {self.store.tokens.own()}"}
        self._replicas = []

    def service(self, name, scales=False, **terms):
        fields = {"name": name, "user": "ada", "submitted_at": utc_now(), "publication": Publication(**terms)}
        service = self.store.services.put(ServiceRecord(id=str(uuid4()), **fields))
        return self.let_scale(service) if scales or service.publication.wakes else service

    def let_scale(self, service):
        scaling = Scaling(metric="rps", target=10)
        group = Group(name="0", revision=1, least=0, most=2, wanted=1, scaling=scaling)
        return self.store.services.put(service.but(version=service.version.but(groups=[group])))

    def replica(self, service, name="a"):
        replica = self.unrecorded_replica(name)
        replica.run = self.record(service, Serving(endpoint=replica.endpoint, beacon=replica.beacon.path))
        return replica

    def unrecorded_replica(self, name):
        self._replicas.append(Replica(name, self.sockets))
        return self._replicas[-1]

    def record(self, service, serving, target=None):
        instance = InstanceRecord(
            id=uuid4().hex, number=0, fleet="pool", created_at=utc_now(), phase="ready", target=target
        )
        self.store.instances.live.put(instance)
        member = Membership(service_id=service.id, number=0, revision=1)
        run = RunRecord.new(service.name, "", utc_now(), type="service", replica=member)
        job = run.job.but(sent=True, state="running", instance_id=instance.id, serving=serving)
        return self.store.runs.live.put(run.but(jobs=[job]))

    def drain(self, run):
        self.store.runs.live.put(run.but(replica=run.replica.but(draining_since=utc_now())))

    def publish(self):
        publish(self.context)

    def traffic(self, service):
        return traffic_of(self.context, service)

    def connect(self, url=None):
        return http.client.HTTPConnection(urlsplit(url or self.folder.url()).netloc, timeout=60)

    def open(self, path, body=None, headers=None, method=None, connection=None):
        """A path with no leading slash starts at the name of one of the project's services."""
        connection = connection or self.connect()
        path = path if path.startswith("/") else f"/proxy/services/{self.store.project}/{path}"
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = self.bearer if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection.getresponse()

    def status(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            return response.status

    def json(self, *arguments, status=200, **options):
        with self.open(*arguments, **options) as response:
            body = response.read()
        assert response.status == status, (response.status, body)
        return json.loads(body)

    def websocket(self, path):
        """Return a socket that has been upgraded."""
        connection = self.connect()
        response = self.open(
            path,
            headers={**self.bearer, "Connection": "Upgrade", "Upgrade": "websocket"},
            connection=connection,
        )
        assert response.status == 101
        return connection.sock

    @contextmanager
    def under_load(self, path, callers=4):
        """Send POSTs back to back on kept connections, with no retry. Yields who answered, or what went wrong."""
        outcomes, done = [], threading.Event()

        def call():
            connection = self.connect()
            while not done.is_set():
                try:
                    outcomes.append(self.json(path, "x", connection=connection)["name"])
                except Exception as error:
                    outcomes.append(repr(error))
                    connection.close()
                done.wait(0.01)

        threads = [threading.Thread(target=call) for _ in range(callers)]
        for thread in threads:
            thread.start()
        try:
            eventually(lambda: outcomes)
            yield outcomes
        finally:
            done.set()
            for thread in threads:
                thread.join()

    def processes(self, name=None):
        """Return the proxy's processes. All run in its folder."""
        folder = os.path.realpath(self.folder.path)
        found = [p for p in psutil.process_iter(["cwd", "name"]) if p.info["cwd"] == folder]
        return [process for process in found if process.info["name"].startswith(name or "")]

    def close(self):
        for replica in self._replicas:
            replica.close()
        for process in self.processes("python"):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        eventually(lambda: not self.processes())
        shutil.rmtree(self.sockets)
