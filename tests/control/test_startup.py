"""What the commands that people wait for, and the providers' process, may not import."""

import subprocess
import sys

import pytest

from gpufleet.records.base import utc_now
from gpufleet.records.run import RunRecord
from tests.user import User

ON_USE = {"azure", "fastapi", "httpx", "jinja2", "obstore", "prometheus_client", "rattler", "uvicorn"}
ACTING = {
    "gpufleet.spec.model",
    "gpufleet.bundles",
    "gpufleet.hosts.client",
    "gpufleet_control.plans.planner",
}
COMMAND = "from gpufleet_cli.main import main; main()"
PROVIDERS = "import gpufleet_providers.assignment, gpufleet_providers.job"


@pytest.mark.parametrize(
    ("arguments", "needed", "barred"),
    [
        ([COMMAND, "--help"], "typer", {"pydantic", "rich", "yaml", "pulumi", "gpufleet_control"}),
        (
            [COMMAND, "ps"],
            "gpufleet_control",
            {"pulumi", "grpc", "cryptography", "yaml", "filelock", *ACTING},
        ),
        ([PROVIDERS], "pulumi", {"typer", "rich", "gpufleet_control", "pulumi_gpufleet"}),
    ],
    ids=["help", "ps", "providers"],
)
def test_heavy_packages_are_imported_on_use(tmp_path, arguments, needed, barred):
    command = [sys.executable, "-X", "importtime", "-c", *arguments]
    user = User(tmp_path)
    user.configure(
        {"type": "hotaisle", "team_handle": "team", "creds": {"type": "api_key", "api_key": "key"}}
    )
    user.store.runs.archive(
        user.store.runs.add(
            RunRecord.new("old", "", utc_now()).ended("failed", "error", "It failed.", utc_now())
        )
    )
    done = subprocess.run(command, env=user.env, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}

    assert needed in imported
    assert not imported & (barred | ON_USE)
