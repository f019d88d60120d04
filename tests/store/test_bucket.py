"""Shared projects on a real S3 server, in this process and without Pulumi."""

import base64
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.bundles import shared
from gpufleet.bundles.keeping import keep, kept, prune
from gpufleet.bundles.packing import pack
from gpufleet.errors import GpufleetError
from gpufleet.hosts.errors import Unreachable
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet.records.instance import LOCAL, InstanceRecord
from gpufleet.records.job import JobRecord
from gpufleet.records.run import RunRecord
from gpufleet.records.service import Publication, ServiceRecord, Version
from gpufleet.spec.runs import TaskSpec
from gpufleet.store.links import ProjectMoved
from gpufleet.store.project import Home, Store
from gpufleet.store.storage import Folder
from gpufleet_control.projects import Projects
from gpufleet_control.reports.listings import list_runs
from gpufleet_control.upkeep.reconcile import pending_updates, reconcile
from gpufleet_control.watcher.needs import needs_watching
from gpufleet_providers.steps.context import Context
from gpufleet_providers.steps.stopping import stop
from tests.lab.s3 import KEYS
from tests.user import eventually

pytestmark = pytest.mark.slow


def fleet(name="pool", **fields):
    return FleetRecord(id=name, sealed_spec="", created_at=utc_now(), **fields)


def local_run(name, **job):
    jobs = [JobRecord(id=f"job-{name}", name=f"{name}-0-0", **job)]
    return RunRecord.new(name, "", utc_now(), jobs=jobs, fleets=[LOCAL])


def running_locally(name):
    now = utc_now()
    return local_run(name, instance_id=LOCAL, sent=True, state="running", accepted_at=now, started_at=now)


def contents(store):
    root = store.bucket.root
    return {entry.name: b"".join(root.stream(entry.name)) for entry in root.entries()}


@pytest.mark.parametrize("form", ["folder", "bucket"])
def test_both_forms_of_storage_behave_alike(form, team, tmp_path):
    storage = Folder(tmp_path / "things") if form == "folder" else team[0].records_folder / "things"
    assert (storage.names(), storage.entries(), storage.read("a"), storage.size("a")) == ([], [], None, None)

    for name in ("a-b.json", "a.json", "empty"):
        storage.write(name, name.encode() * name.count("."))
    assert storage.read_all(".json") == {"a": b"a.json", "a-b": b"a-b.json"}
    storage.write("a.json", b"second")
    (storage / "deep").write_stream("log", [b"x" * 300_000, b"end"])

    def broken():
        yield b"half"
        raise GpufleetError("the host went silent")

    with pytest.raises(GpufleetError, match="silent"):
        storage.write_stream("torn", broken())
    assert list(storage.read_all(".json").items()) == [("a", b"second"), ("a-b", b"a-b.json")]
    assert storage.names() == ["a-b.json", "a.json", *["deep"] * (form == "folder"), "empty"]
    assert [(e.name, e.size) for e in storage.entries()][2:] == [("deep/log", 300_003), ("empty", 0)]
    assert b"".join((storage / "deep").stream("log", 300_000)) == b"end"
    assert [item and item.content for item in storage.read_many(["empty", "no", "a.json"])] == [
        b"",
        None,
        b"second",
    ]
    with pytest.raises(FileNotFoundError):
        list(storage.stream("no"))
    storage.remove("no")
    storage.clear()
    assert storage.entries() == []


def test_a_teammates_local_runs_are_neither_lost_nor_taken_over(team):
    alice, bob = team
    running, queued = alice.runs.add(running_locally("train")), alice.runs.add(local_run("next"))

    assert reconcile(Context(bob)).warnings == []
    listed = {listing.run.name: listing for listing in list_runs(Context(bob), finished=0)}

    assert listed["train"].run.status == "running"
    assert "teammate's own machine" in listed["train"].silence
    assert (list(pending_updates(bob)), needs_watching(bob), bob.runs.jobs_on(LOCAL)) == ([], False, [])
    bob.runs.note(running.id, "seen")
    assert alice.runs.get(running.id).but(notes=[]) == running
    assert alice.runs.get(queued.id) == queued
    assert [update.subject for update in pending_updates(alice)] == ["run next"]

    with pytest.raises(Unreachable):
        stop(Context(bob), bob.runs.get(running.id), abort=True)
    assert stop(Context(bob), bob.runs.get(running.id), abort=True).status == "terminated"


def test_secrets_logs_files_and_notices_reach_a_teammate_and_keys_do_not_reach_the_bucket(
    team, tmp_path, monkeypatch
):
    alice, bob = team
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "train.py").write_text("print('hello')")
    bundle = pack(TaskSpec.from_stored({"type": "task", "commands": ["x"], "files": ["train.py"]}), tmp_path)
    keep(alice, bundle)
    alice.secrets.set("hf", "hf-secret-value")
    alice.logs.save("job", [(3, b"one"), (6, b"two")], [])
    alice.notices.post("pool-0 is gone")

    parcel = kept(bob, bundle.id)
    assert b"print('hello')" in map(parcel.read, parcel.sizes)
    assert bob.secrets.get("hf") == "hf-secret-value"
    assert [b"".join(bob.logs.read("job", offset)) for offset in (0, 3, 6)] == [b"onetwo", b"two", b""]
    assert [store.notices.take() for store in (bob, bob, alice)] == [
        ["pool-0 is gone"],
        [],
        ["pool-0 is gone"],
    ]
    assert bob.keys.ssh_public_key == alice.keys.ssh_public_key
    everything, passphrase = b"".join(contents(alice).values()), alice.keys.passphrase.encode()
    for secret in (
        passphrase,
        base64.b64encode(passphrase)[:40],
        b"PRIVATE KEY",
        b"hf-secret-value",
        b"lab-secret",
    ):
        assert secret not in everything

    monkeypatch.setattr(shared, "UNCLAIMED_SECONDS", -60)
    asleep = {"publication": Publication(), "version": Version(bundle=bundle.id)}
    alice.services.put(
        ServiceRecord(id="asleep", name="chat", user="alice", submitted_at=utc_now(), **asleep)
    )
    prune(bob)
    assert b"print('hello')" in map(kept(bob, bundle.id).read, parcel.sizes)
    alice.services.remove("asleep")
    prune(bob)
    assert (bob.records_folder / "bundles").entries() == []


def test_mistakes_are_named_and_change_nothing(team, url, s3_server, tmp_path, monkeypatch):
    alice, carol = team[0], Projects(tmp_path / "carol")
    alice.fleets.put(fleet())
    before = contents(alice)

    def refused(match, name=None, where=url, passphrase=alice.keys.passphrase):
        with pytest.raises(GpufleetError, match=match) as raised:
            carol.add_shared(name, where, lambda: passphrase)
        assert "lab-secret" not in str(raised.value)
        assert carol.home.project_names() == ["main"]

    refused("not the project's passphrase", passphrase="guess")
    refused("is named lab, not other", name="other")
    refused("holds no project", where=s3_server.url())
    refused("no bucket named nowhere", name="lab", where=url.replace("//team", "//nowhere"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "lab-secret-wrong")
    refused("refused the keys")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    refused("no keys for the project's bucket")
    assert contents(alice) == before

    (tmp_path / "aws").write_text(
        "\ufeff[default]\r\n" + "".join(f"{k.lower()} = {v} \r\n" for k, v in KEYS.items())
    )
    carol.add_shared(None, url, lambda: alice.keys.passphrase)
    alice.bucket.root.remove("project.json")
    with pytest.raises(GpufleetError, match="no longer holds this project"):
        Store(carol.home, "lab").fleets.all()


def test_variables_alone_join_a_project_and_never_start_one(team, url, s3_server, tmp_path, monkeypatch):
    team[0].fleets.put(fleet())
    home = Home(tmp_path / "ci")
    monkeypatch.setenv("GPUFLEET_STORAGE", s3_server.url())
    with pytest.raises(GpufleetError, match="holds no project"):
        home.open()
    monkeypatch.setenv("GPUFLEET_STORAGE", url)
    with pytest.raises(GpufleetError, match="Set GPUFLEET_PASSPHRASE"):
        home.open()
    monkeypatch.setenv("GPUFLEET_PASSPHRASE", team[0].keys.passphrase + "\n")

    assert home.open().fleets.keys() == home.open().fleets.keys() == ["pool"]
    assert home.link("lab").sealed_keys is None


def test_a_move_waits_for_work_survives_interruption_and_loses_nothing(url, tmp_path, monkeypatch):
    alice, bob = Projects(tmp_path / "alice"), Projects(tmp_path / "bob")
    old = Store(alice.home, "main")
    run = old.runs.add(running_locally("train"))
    host = old.instances.add(InstanceRecord(id="a1", number=0, fleet="desk", created_at=utc_now()))
    old.fleets.put(fleet("doomed"))
    old.logs.save("job", [(3, b"one")], [])
    old.secrets.set("hf", "value")
    with monkeypatch.context() as patch:
        patch.setattr(Home, "save_link", lambda *_: sys.exit("killed"))
        with pytest.raises(SystemExit):
            alice.move("main", url)
    with pytest.raises(GpufleetError, match="unfinished"):
        bob.add_shared(None, url, lambda: old.keys.passphrase)

    said = []
    with ThreadPoolExecutor() as pool:
        with old.locks.hold("stack fleet.pool"):
            moving = pool.submit(Projects(alice.home.path, said.append).move, "main", url)
            eventually(lambda: moving.done() or any("Waiting" in line for line in said))
            old.fleets.remove("doomed")
            old.fleets.put(fleet())
        moving.result()
    alice.move("main", url)

    for stale in (old.fleets.all, lambda: old.fleets.put(fleet("late")), old.locks.hold("x").__enter__):
        with pytest.raises(ProjectMoved):
            stale()
    bob.add_shared(None, url, lambda: alice.passphrase("main"))
    own, theirs = Store(alice.home, "main"), Store(bob.home, "main")
    assert (own.runs.live.all(), own.instances.live.all()) == ([run], [host])
    assert theirs.runs.jobs_on(LOCAL) == []
    assert theirs.instances.get("a1").home == alice.home.id
    assert (theirs.fleets.keys(), theirs.secrets.get("hf"), list(theirs.logs.read("job"))) == (
        ["pool"],
        "value",
        [b"one"],
    )
    with pytest.raises(GpufleetError, match="holds the project main"):
        Projects(tmp_path / "carol").move("main", url)
