"""The guides' tasks and dev environments, unchanged, on one of the fake Hot Aisle's machines.

Their images and downloads are stand-ins. pip is real; curl, git and torchrun only do what the files ask of them.
"""

import json
import tarfile

import pytest

from gpufleet.planning.launch import DEFAULT_IMAGE
from tests.journeys.visiting import page
from tests.lab import stand_ins
from tests.shared import shared_path

pytestmark = pytest.mark.slow

IMAGES = [
    DEFAULT_IMAGE,
    "rocm/pytorch:latest",
    "rocm/pytorch:rocm7.2_ubuntu24.04_py3.12_pytorch_release_2.7.1",
    "rocm/dev-ubuntu-24.04:latest",
]
FETCH = f'for url do :; done; wget -qO- "{stand_ins.WEB}/${{url#https://}}"'
PROGRAMS = {
    "curl": FETCH,
    "git": f"{FETCH} | tar x",
    "torchrun": 'echo "$3 processes"; shift 3; exec python "$@"',
    "python3.12": 'exec python3 "$@" --without-pip',
}
TRAINER = """
import os, sys, {}
print(len(os.listdir("/dev/dri")), "GPUs for", sys.argv[2], os.environ.get("HF_TOKEN"))
"""
EDITABLE_BACKEND = """
import shutil
def build_editable(folder, config_settings=None, metadata_directory=None):
    return shutil.copy("transformers-1.0-py3-none-any.whl", folder).rpartition("/")[2]
"""
# Its gateway listens on the job's loopback alone, and serves each setting under its name.
OPENCLAW_INSTALLER = """
mkdir /srv
cat >/usr/local/bin/openclaw <<'END'
#!/bin/sh
[ "$1" = gateway ] && exec httpd -f -p 127.0.0.1:18789 -h /srv
printf %s "$4" >"/srv/$3"
END
chmod +x /usr/local/bin/openclaw
"""


@pytest.fixture(scope="session")
def pip_wheel():
    return stand_ins.downloaded_wheels("pip")


@pytest.fixture
def web(tmp_path):
    folder, repository = tmp_path / "web", tmp_path / "transformers"
    for name in ("transformers", "datasets", "accelerate", "trl", "peft"):
        stand_ins.write_wheel(folder / "wheels", name)
    stand_ins.write_wheel(repository, "transformers")
    files = {
        folder / "openclaw.ai/install.sh": OPENCLAW_INSTALLER,
        repository
        / "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        repository / "backend.py": EDITABLE_BACKEND,
        repository / "examples/pytorch/language-modeling/requirements.txt": "datasets\n",
        repository / "examples/pytorch/language-modeling/run_clm.py": TRAINER.format(
            "transformers, datasets"
        ),
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (folder / "github.com/huggingface").mkdir(parents=True)
    with tarfile.open(folder / "github.com/huggingface/transformers.git", "w") as archive:
        archive.add(repository, "transformers")
    return folder


def guide(name):
    return shared_path(f"corpus/guides/{name}.yml")


@pytest.mark.extended
def test_every_task_and_dev_environment_runs(pip_wheel, visitor, lab_hotaisle, web):
    assert {
        path.stem for pattern in ("task-*", "dev-*") for path in guide("config").parent.glob(pattern)
    } == {*("task-train", "task-sft", "task-openclaw", "dev-vscode", "dev-cursor")}
    visitor.configure(lab_hotaisle.backend)
    visitor.apply(visitor.fleet(nodes=1, blocks="auto", resources={"gpu": "MI300X:4"}))
    (machine,) = lab_hotaisle.machines
    stand_ins.build_image(machine.host, IMAGES, pip_from=pip_wheel, programs=PROGRAMS)
    visitor.run("ssh-config", "--install")

    with stand_ins.serving(web):
        check_training(visitor)
        check_fine_tuning(visitor)
        check_openclaw(visitor)
    check_editors(visitor)
    assert len(lab_hotaisle.history) == 1


def check_training(visitor):
    output = visitor.apply(guide("task-train")).stdout
    assert output.endswith("4 processes\n4 GPUs for Qwen/Qwen3-0.6B-Base None\n")


def check_fine_tuning(visitor):
    visitor.write("train_sft.py", TRAINER.format("transformers, datasets, accelerate, trl, peft"))
    done = visitor.apply(guide("task-sft"), "-P", ".", env={"HF_TOKEN": "hf_stand_in"})
    assert done.stdout.endswith("1 GPUs for Qwen/Qwen2.5-7B-Instruct hf_stand_in\n")


def check_openclaw(visitor):
    visitor.env |= {
        "OPENCLAW_TOKEN": "claw",
        "MODEL_BASE_URL": "http://model/v1",
        "DSTACK_MODEL_TOKEN": "key",
    }
    terminal = visitor.attached("apply", "-y", "-f", guide("task-openclaw"))
    terminal.expect("Port 18789 is at localhost:18789")

    assert page("http://localhost:18789/gateway.auth.token") == "claw"
    provider = json.loads(page("http://localhost:18789/models.providers.mi300x"))
    assert (provider["baseUrl"], provider["apiKey"]) == ("http://model/v1", "key")
    assert terminal.interrupt() == 0


def check_editors(visitor):
    devices = []
    for ide, name in (("vscode", "amd-vscode"), ("cursor", "mi300x-dev")):
        terminal = visitor.attached("apply", "-y", "-f", guide(f"dev-{ide}"))
        terminal.expect(rf"{ide}://vscode-remote/ssh-remote\+{name}/workspace\n")
        assert "lacks" not in terminal.stdout
        assert terminal.interrupt() == 0
        devices += visitor.ssh(name, "ls /dev/dri").split()
    assert len(devices) == len(set(devices)) == 2
    assert visitor.ssh("amd-vscode-host", "docker ps -q").count("\n") == 3
