"""The shipped workflows: linted, and run against a real S3 server, the real engine and lab hosts."""

import itertools
import subprocess

import pytest
import yaml

from tests.lab import programs, s3
from tests.pipelines.runners import SHIPPED, Job, git, github_workflows
from tests.user import eventually


@pytest.fixture
def bucket(weed, tmp_path):
    """Name it after `lab`, if that is used."""
    with s3.S3Server(weed, tmp_path / "s3") as server:
        yield server.url()


def team_of(user, bucket, backend, tmp_path, **options):
    """Found a shared project and its repository, and return a maker of CI jobs."""
    user.run("project", "add", "--name", "main", "--storage", bucket, env=s3.KEYS)
    git(user.folder, "init")
    git(user.folder, "remote", "add", "origin", "git@github.example:Team/ml.git")
    config = {"projects": [{"name": "main", "backends": [{**backend, "creds": {**backend["creds"]}}]}]}
    creds = config["projects"][0]["backends"][0]["creds"]
    secrets = {
        **s3.KEYS,
        "GPUFLEET_PASSPHRASE": user.store.keys.passphrase,
        "HOTAISLE_API_KEY": creds["api_key"],
    }
    creds["api_key"] = "${HOTAISLE_API_KEY}"
    variables = {
        "GPUFLEET_SOURCE": str(SHIPPED.parents[1]),
        "GPUFLEET_STORAGE": bucket,
        "GPUFLEET_CONFIG": yaml.safe_dump(config),
    }
    numbers = itertools.count()

    def job(**changed):
        git(user.folder, "add", "--all")
        git(user.folder, "commit", "--allow-empty", "-m", "Change")
        return Job(tmp_path / f"job{next(numbers)}", user.folder, variables | changed, secrets, **options)

    return job


@pytest.mark.slow
def test_actionlint_and_shellcheck_pass_the_github_workflows():
    tools = programs.installed(["actionlint 1.7.*", "shellcheck >=0.10,<0.12"]) / "bin"
    command = [tools / "actionlint", "-shellcheck", tools / "shellcheck", *(SHIPPED / "github").iterdir()]

    linted = subprocess.run(command, capture_output=True, text=True)

    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_no_workflow_has_more_rights_than_it_needs_or_puts_an_expression_in_a_script():
    workflows = github_workflows()
    jobs = {name: workflow["jobs"][name] for name, workflow in workflows.items()}

    assert [workflow["permissions"] for workflow in workflows.values()] == [{}] * 3
    assert {name: job.get("permissions") for name, job in jobs.items()} == {
        "preview": {"contents": "read", "pull-requests": "write"},
        "apply": {"contents": "read"},
        "teardown": None,
    }
    assert workflows["preview"][True] == "pull_request"  # YAML 1.1 reads `on` so.
    assert "head.repo.full_name == github.repository" in jobs["preview"]["if"]
    for step in (step for job in jobs.values() for step in job["steps"]):
        assert "${{" not in step.get("run", "")
        assert ("secrets." in str(step)) == ("\ngpufleet " in step.get("run", ""))


def test_a_folder_goes_from_a_pull_request_to_being_pruned(user, cloud, lab, bucket, tmp_path):
    job = team_of(user, bucket, cloud.backend, tmp_path)
    fleet = {"type": "fleet", "name": "pool", "nodes": "0..1", "idle_duration": 1}
    task = {"type": "task", "name": "train", "image": lab.IMAGE, "resources": {"gpu": "MI300X:1"}}
    user.write("infra/z.yml", fleet)
    user.write("infra/a.yml", {**task, "files": ["data.txt:/data.txt"], "commands": ["cat /data.txt"]})
    user.write("infra/data.txt", "weights\n")

    review = job()
    review.github("preview")
    assert "| create | task | `train` | +2.99 |" in review.comment
    assert not cloud.history

    job().github("apply")
    assert len(cloud.machines) == 1
    user.wait_for_status("train", "done")

    def torn_down():
        job().github("teardown")
        return not cloud.machines

    eventually(torn_down)
    assert user.run("logs", "train").stdout.strip() == "weights"

    # Another service, address, umask and commit: it is the same folder, and its task has had its turn.
    assert "**No change.**" in job().gitlab("preview")
    user.run("preview", "-f", "infra", "--prune", "--detailed-exitcode")

    (user.folder / "infra/z.yml").unlink()
    assert (
        "- fleet pool (delete)"
        in user.run("preview", "-f", "infra", "--prune", "--detailed-exitcode", code=2).stdout
    )
    said = job().gitlab("apply")
    assert "train has run already" in said
    assert "Pruned fleet pool" in said
    assert (user.store.fleets.all(), len(cloud.history)) == ([], 1)
    job().gitlab("teardown")

    unset = job(GPUFLEET_STORAGE="")
    assert "Set it to the bucket" in unset.github("preview", code=1)
    assert "could not make a plan" in unset.comment


@pytest.mark.extended
def test_the_workflows_install_gpufleet_from_a_git_url(user, hotaisle, bucket, tmp_path):
    job = team_of(user, bucket, hotaisle.backend, tmp_path, really_install=True)
    user.write("infra/pool.yml", {"type": "fleet", "name": "pool", "nodes": 1})

    review = job(GPUFLEET_SOURCE=f"git+{SHIPPED.parents[1].as_uri()}")
    review.github("preview")

    assert (review.temp / "tool/bin/gpufleet").is_file()
    assert "**1 to create" in review.comment
