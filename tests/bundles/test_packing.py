import os
import shutil

import pytest

from gpufleet.bundles.keeping import keep, kept, prune
from gpufleet.bundles.packing import pack, with_folder
from gpufleet.bundles.progress import Meter
from gpufleet.bundles.scanning import Digests
from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from tests.bundles.trees import commit, git, sent, task, write


def test_the_id_follows_content_and_not_times_places_or_gits_packing(desk, tmp_path):
    commit(desk.folder, {"a.py": "one"})
    first = pack(task(repos=["."]), desk.folder)
    copy = shutil.copytree(desk.folder, tmp_path / "elsewhere/desk", copy_function=shutil.copy)
    git(copy, "gc", "--quiet")
    git(copy, "branch", "other")

    assert (first.files, first.bytes) == (1, 3)
    assert pack(task(repos=["."]), copy).id == first.id
    (copy / "a.py").chmod(0o755)
    assert pack(task(repos=["."]), copy).id != first.id
    assert not desk.store.home.path.exists()


def test_a_file_is_read_again_only_if_it_may_have_changed(desk):
    file = write(desk.folder, {"a": "one"}) / "a"
    before = file.stat()

    def digest(age_seconds):
        digests = Digests(desk.folder, before.st_ctime + age_seconds)
        found = digests.of("a", before)
        digests.save()
        return found

    young = digest(0)
    file.write_text("two")
    settled = digest(60)
    file.unlink()

    assert young != settled
    assert digest(60) == settled


def test_gpufleets_home_and_pipes_are_never_sent(desk, monkeypatch):
    monkeypatch.setenv("GPUFLEET_HOME", str(desk.folder / "own"))
    write(desk.folder, {"own/keys/passphrase": "x", "a": ""})
    os.mkfifo(desk.folder / "pipe")

    assert sent(desk.folder, files=["."]) == {"a"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"files": ["gone"]}, "gone, in `files`, does not exist"),
        ({"repos": ["a"]}, "is not a folder"),
        ({"repos": [{"local_path": ".", "branch": "x"}]}, "not the top of a Git checkout"),
        ({"repos": [{"local_path": "r", "branch": "x"}]}, "has no branch x"),
        ({"repos": [{"local_path": "r", "hash": "--all"}]}, "has no commit --all"),
        ({"repos": ["file:///no/such/repo"]}, "Git cannot read file:///no/such/repo"),
    ],
)
def test_a_bad_source_is_named(desk, fields, message):
    commit(write(desk.folder, {"a": ""}) / "r", {"a": ""})

    with pytest.raises(GpufleetError, match=message):
        pack(task(**fields), desk.folder)


def test_a_file_that_changes_after_the_plan_is_not_sent_under_its_old_id(desk):
    bundle = pack(task(files=["."]), write(desk.folder, {"a": "one"}))
    write(desk.folder, {"a": "two"})

    with pytest.raises(GpufleetError, match="a changed while"):
        keep(desk.store, bundle)


def test_pruning_spares_what_a_live_run_needs_or_was_just_kept(desk):
    bundles = [pack(task(files=[name]), write(desk.folder, {name: name})) for name in ("live", "over")]
    for bundle in bundles:
        keep(desk.store, bundle)
    desk.store.runs.add(RunRecord.new("live", "", utc_now(), bundle=bundles[0].id))

    prune(desk.store, spare_bytes=0)
    over = kept(desk.store, bundles[1].id)
    prune(desk.store, spare_bytes=0, unclaimed_seconds=0)

    live = kept(desk.store, bundles[0].id)
    assert b"live" in [live.read(digest) for digest in live.sizes]
    with pytest.raises(GpufleetError, match="missing or damaged"):
        over.read(over.manifest)


def test_the_repo_flags_override_the_configuration(desk, monkeypatch):
    monkeypatch.chdir(desk.folder)
    configured = task(repos=[{"url": "https://example.test/r", "hash": "abc", "path": "code"}])

    assert with_folder(configured, None, None, None) is configured
    assert with_folder(task(), ".:app", None, None).to_stored()["repos"] == [
        {"local_path": str(desk.folder), "path": "app"}
    ]
    (repo,) = with_folder(configured, None, "dev", None).repos
    assert (repo.path, repo.branch, repo.hash) == ("code", "dev", None)
    with pytest.raises(GpufleetError, match="needs a repo"):
        with_folder(task(), None, "dev", None)


def test_progress_is_told_only_of_a_slow_copy():
    said, times = [], iter([0, 1, 2, 3, 4])
    meter = Meter(said.append, "Sending", lambda: next(times))
    for done in (1, 2, 3, 4):
        meter(done * 2**20, 2**30)

    assert said == ["Sending: 2.0 MB of 1.0 GB, at 1.0 MB/s", "Sending: 4.0 MB of 1.0 GB, at 1.0 MB/s"]
