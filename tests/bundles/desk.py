"""A user's side of a transfer, with nothing of the real user's settings or cache."""

import uuid

from gpufleet.bundles.keeping import keep, kept
from gpufleet.bundles.packing import pack
from gpufleet.hosts.transfer import send
from gpufleet.store.project import Home
from tests.bundles.trees import task
from tests.hosts.jobs import run


class Desk:
    def __init__(self, folder, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        monkeypatch.setenv("GPUFLEET_HOME", str(folder / "home"))
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(folder / "gitconfig"))
        self.folder = folder / "desk"
        self.folder.mkdir()
        self.store = Home(folder / "home").open("main")
        self.sent_bytes = None

    def parcel(self, **fields):
        bundle = pack(task(**fields), self.folder)
        keep(self.store, bundle)
        return kept(self.store, bundle.id)

    def run(self, agent, script, parcel, **fields):
        job_id = uuid.uuid4().hex
        self.sent_bytes = send(agent, job_id, parcel)
        return run(agent, script, job_id=job_id, bundle=parcel.manifest, **fields)
