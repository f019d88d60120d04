"""The driver leans on internals of Pulumi's SDK and of its file backend. These fail if one of them moves."""

import inspect
import json
import subprocess
import sys

import pytest
from pulumi import automation as auto

from gpufleet.tools import Tool
from gpufleet_control.stacks.automation import Automation
from gpufleet_control.stacks.engine import hold_stack
from gpufleet_providers.steps.context import Context

WIDENED = """
import grpc, sys
from gpufleet_providers.process import configure_process

def server(pool, **_):
    configure_process()
    print(pool._max_workers)
    sys.exit()

grpc.server = server
import pulumi.dynamic.__main__
"""


def assigned_by(function) -> set[str]:
    return {
        line.split("=")[0].split(":")[0].strip().removeprefix("self.")
        for line in inspect.getsource(function).splitlines()
        if line.strip().startswith("self.") and "=" in line
    }


def test_the_constructors_that_are_skipped_set_nothing_that_ours_do_not():
    assert assigned_by(auto.Stack.__init__) == {"name", "workspace", "_mode"}
    assert assigned_by(auto.PulumiCommand.__init__) == {"command", "version"}


def test_an_update_starts_the_cli_once(tmp_path):
    fake = tmp_path / "pulumi"
    fake.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    fake.chmod(0o755)
    (tmp_path / "Pulumi.yaml").write_text("name: test\nruntime: python\n")

    Automation(Tool(fake, "3.125.0"), tmp_path, {}, "stack").up(lambda: None)

    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert all(flag in call for flag in (" up ", "--continue-on-error", "--skip-preview", "--parallel 64"))


def test_the_providers_thread_pool_is_widened():
    done = subprocess.run(
        [sys.executable, "-c", WIDENED], capture_output=True, text=True, check=True, timeout=120
    )

    assert done.stdout == "128\n"


@pytest.mark.slow
def test_a_stack_that_we_start_ourselves_is_one_that_pulumi_fills_encrypts_and_removes(user, monkeypatch):
    import pulumi

    monkeypatch.setenv("GPUFLEET_WATCH", "0")
    checkpoints = user.store.checkpoints
    assert not checkpoints.add_empty("first"), "only Pulumi sets a backend up"
    with hold_stack(Context(user.store), "first") as stack:
        stack.up(lambda: None)
    assert checkpoints.add_empty("second")

    with hold_stack(Context(user.store), "second") as stack:
        stack.up(lambda: pulumi.export("word", pulumi.Output.secret("hunter2")))
        assert "ciphertext" in stack.state.stack_outputs["word"]
        stack.remove()

    assert checkpoints.stacks() == ["first"]


@pytest.mark.slow
def test_a_stack_recovers_from_files_that_a_kill_or_a_power_cut_has_left_empty(user, monkeypatch):
    import pulumi

    monkeypatch.setenv("GPUFLEET_WATCH", "0")
    state = user.store.checkpoints.folder / ".pulumi"
    with hold_stack(Context(user.store), "test") as stack:
        stack.up(lambda: pulumi.export("update", 1))
    attributes = state / "stacks/gpufleet-cli/test.json.attrs"
    assert attributes.exists()
    attributes.write_text("")
    locks = state / "locks/organization/gpufleet-cli/test"
    (locks / "empty.json").write_text("")
    (locks / "reused-pid.json").write_text(json.dumps({"pid": 1, "hostname": "elsewhere"}))

    with hold_stack(Context(user.store), "test") as stack:
        stack.up(lambda: pulumi.export("update", 2))
        assert stack.state.resources[0]["outputs"] == {"update": 2}
        stack.remove()

    assert list(state.rglob("test*")) == []
