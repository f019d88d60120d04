import pytest
import yaml

from gpufleet.bundles.packing import pack
from gpufleet.bundles.unsent import unsent_files
from gpufleet.spec.runs import TaskSpec
from tests.bundles.trees import task, write
from tests.shared import shared_path


def named(desk, *commands, **fields):
    write(
        desk.folder,
        {"train.py": "", "conf.yml": "", "src/run.py": "", "src/.gitignore": "*.csv", "src/d.csv": ""},
    )
    spec = task(*commands, **fields)
    return [warning.split()[0] for warning in unsent_files(spec, desk.folder, pack(spec, desk.folder))]


@pytest.mark.parametrize(
    ("command", "fields", "expected"),
    [
        ("python train.py --config=conf.yml", {}, ["train.py", "conf.yml"]),
        ("python train.py --config conf.yml", {"files": ["train.py"]}, ["conf.yml"]),
        ("pip install -U trl\npython missing.py --epochs 3", {}, ["missing.py"]),
        ("A=1 torchrun --nproc-per-node $N \\\n  missing.py # it's here", {}, ["missing.py"]),
        ("pip install -r requirements.txt && ./go.sh", {}, ["requirements.txt", "./go.sh"]),
        ("cd src; python run.py d.csv", {"repos": ["."]}, ["d.csv"]),
        ("python src/run.py; python src/other.py", {"files": ["src"]}, ["src/other.py"]),
        ("python train.py", {"files": ["train.py:~/train.py"]}, ["train.py"]),
    ],
)
def test_a_file_that_the_job_will_lack_is_named(desk, command, fields, expected):
    assert named(desk, command, **fields) == expected


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("python train.py conf.yml", {"repos": ["."]}),
        ("python train.py", {"files": ["train.py:."]}),
        ("python run.py", {"files": ["src:/app"], "working_dir": "/app"}),
        ("python train.py", {"volumes": ["/data:/app"], "working_dir": "/app/code"}),
        ("git clone https://example.test/tool.git && python tool/x.py", {}),
        ("git clone https://example.test/tool . && python train.py", {}),
        ("cd /opt/tool && python train.py", {}),
        ("curl -O https://example.test/train.py\npython train.py", {}),
        ("cat > go.py <<'END'\npython train.py\nEND\npython go.py", {}),
        ("tar xf /data/code.tar; python train.py", {}),
        ("python /opt/x.py $DIR/y.py > conf.yml", {}),
        ("python -c 'import train.py' && echo train.py", {}),
        ("echo 'unclosed", {}),
    ],
)
def test_no_false_alarm(desk, command, fields):
    assert named(desk, command, **fields) == []


@pytest.mark.parametrize(("guide", "expected"), [("sft", ["train_sft.py"]), ("train", []), ("openclaw", [])])
def test_the_guides(tmp_path, guide, expected):
    spec = TaskSpec.model_validate(yaml.safe_load(shared_path(f"corpus/guides/task-{guide}.yml").read_text()))

    assert [warning.split()[0] for warning in unsent_files(spec, tmp_path, None)] == expected
