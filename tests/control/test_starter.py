"""`init`, completion's choices and `Project.apply`'s refusals, none of which starts Pulumi."""

import stat

import pytest
from typer.main import get_command

from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet.records.fleet import FleetRecord
from gpufleet.records.run import RunRecord
from gpufleet.spec.loading import load_configurations
from gpufleet.spec.runs import TaskSpec
from gpufleet.store.project import Home
from gpufleet_cli.commands.init import init
from gpufleet_cli.completing import candidates
from gpufleet_cli.main import build_app
from gpufleet_control import Project
from gpufleet_control.starter.dstack import import_dstack
from gpufleet_control.starter.folder import start_folder
from gpufleet_control.starter.report import Report

KEY = "key-that-must-stay-private"
SERVER = f"""
projects:
- name: main
  backends:
  - {{type: hotaisle, team_handle: lab, creds: {{type: api_key, api_key: {KEY}}}}}
  - {{type: aws, creds: {{type: default}}}}
encryption: {{keys: [{{type: aes, name: a, secret: database-key}}]}}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    return Home()


@pytest.fixture
def dstack(tmp_path):
    (tmp_path / "dstack/server/data").mkdir(parents=True)
    (tmp_path / "dstack/server/config.yml").write_text(SERVER, encoding="utf-16")
    (tmp_path / "dstack/profiles.yml").write_text("profiles: [{name: cheap, max_price: 2}]")
    return tmp_path / "dstack"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_starter_is_valid_and_a_second_init_changes_nothing(tmp_path):
    start_folder(tmp_path, Report())
    (tmp_path / ".gpufleet/schema.json").write_text("mine")
    before, report = contents(tmp_path), Report()

    start_folder(tmp_path, report)

    assert [entry.spec.name for entry in load_configurations([tmp_path])] == [
        "starter",
        "gpus",
        "starter-gpu",
    ]
    assert contents(tmp_path) == before
    assert len(report.done) == 3


@pytest.mark.parametrize("name", ["starter.py", "gpu"])
def test_a_file_in_the_way_stops_it_before_anything_is_written(tmp_path, name):
    (tmp_path / name).write_text("mine")

    with pytest.raises(GpufleetError, match=f"{name} exists"):
        start_folder(tmp_path, Report())

    assert list(contents(tmp_path).values()) == [b"mine"]


def test_dstacks_files_are_checked_where_they_are(tmp_path):
    (tmp_path / "good.dstack.yml").write_text("{type: task, commands: [ls], home_dir: /x}")
    (tmp_path / "reserved.dstack.yml").write_text("{type: task, commands: [ls], reservation: r-1}")
    (tmp_path / "typo.dstack.yml").write_text("{type: task, comands: [ls]}")
    report = Report()

    start_folder(tmp_path, report)

    assert all(word in " ".join(report.left) for word in ("`home_dir`", "`reservation`", "comands"))
    assert report.next_steps == [f"gpufleet preview -f {tmp_path / 'good.dstack.yml'}"]
    assert not (tmp_path / ".dstack.yml").exists()


def test_settings_go_to_the_private_home_once_and_what_is_left_is_named(tmp_path, home, dstack):
    report = Report()

    import_dstack(dstack, home, tmp_path / "work", report)

    (backend,) = home.open().settings().backends
    assert backend.creds.api_key.get_secret_value() == KEY
    assert stat.S_IMODE(home.config_file.stat().st_mode) == 0o600
    assert "database-key" not in home.config_file.read_text()
    assert "cheap" in (home.path / "profiles.yml").read_text()
    assert all(word in " ".join(report.left) for word in ("aws", "encryption", "billing"))
    assert KEY not in str(report)

    home.config_file.write_text("# mine")
    import_dstack(dstack, home, tmp_path / "work", again := Report())
    assert (home.config_file.read_text(), again.done) == ("# mine", [])


def test_no_key_is_copied_into_the_projects_folder(tmp_path, dstack):
    report = Report()

    import_dstack(dstack, Home(tmp_path / "work/home"), tmp_path / "work", report)

    assert not any(KEY.encode() in content for content in contents(tmp_path / "work").values())
    assert "inside the project's folder" in report.left[0]


@pytest.mark.parametrize(
    ("given", "flag"),
    [
        ({"token": KEY}, "--token"),
        ({"git_identity": "id"}, "--git-identity"),
        ({"repo": "https://a/b"}, "--repo"),
    ],
)
def test_dstacks_git_options_are_refused_by_name(given, flag):
    with pytest.raises(GpufleetError, match=f"does not take {flag}"):
        init(**given)


def test_completion_knows_commands_options_choices_and_names(home):
    store, root = home.open(), get_command(build_app())
    store.runs.add(RunRecord.new("train", "", utc_now()))
    store.fleets.put(FleetRecord(id="pool", sealed_spec="", created_at=utc_now()))
    expected = {
        "comp": ["completion"],
        "completion ": ["bash", "fish", "zsh"],
        "logs --dia": ["--diagnose"],
        "ps --format j": ["json"],
        "stop -y ": ["train"],
        "stop train ": [],
        "stop --project=missing ": [],
        "logs --project = main t": ["train"],
        "fleet --project main delete ": ["pool"],
        "apply --fleet p": ["pool"],
        "apply -f ": [],
        "project set-default ": ["main"],
        "exec train -- -": [],
    }

    words = {line: line.split(" ") for line in expected}
    assert {line: candidates(root, w[:-1], w[-1]) for line, w in words.items()} == expected


@pytest.mark.slow
def test_apply_checks_everything_before_it_submits_anything(home):
    project, good = Project(), TaskSpec(name="good", commands=["true"])

    with pytest.raises(GpufleetError, match=r"(?s)Configuration 2: .*comands"):
        project.apply(good, {"type": "task", "comands": ["true"]})
    with pytest.raises(GpufleetError, match="Spread a list"):
        project.apply([good])
    with pytest.raises(GpufleetError, match=r"(?s)huge: .*Nothing was changed"):
        project.apply(
            good, {"type": "task", "name": "huge", "commands": ["x"], "resources": {"gpu": "B300:64"}}
        )

    assert project.runs(finished=None) == []
