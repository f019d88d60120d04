"""Names that users' state and records hold. More may come, but none may go."""

import json

import pytest

from gpufleet.bundles.packing import pack
from gpufleet.planning.resolution import resolve_run
from gpufleet.spec.loading import parse_configuration
from pulumi_gpufleet.run_inputs import digest
from tests.formats.names import stored_names
from tests.formats.scene import HOMES


@pytest.mark.parametrize("frozen", sorted(HOMES.iterdir()), ids=lambda home: home.name)
def test_no_stored_name_has_been_removed_or_renamed(frozen):
    then, now = json.loads((frozen / "names.json").read_text()), stored_names()

    lost = {what: gone for what, names in then.items() if (gone := sorted({*names} - {*now.get(what, ())}))}

    assert {
        "type tokens",
        "providers",
        "child names",
        "fields of RunRecord",
        "fields of Ledger",
    } <= then.keys()
    assert lost == {}, "See 'Stored formats' in docs/compatibility.md."


def test_a_task_with_files_keeps_its_fingerprint_and_so_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    (tmp_path / "train.py").write_text("print(1)\n")
    (tmp_path / "train.py").chmod(0o644)
    written = {"type": "task", "name": "train", "commands": ["python train.py"], "files": ["train.py"]}
    written |= {"env": ["A=1"], "max_duration": "1h", "resources": {"gpu": "MI300X:1", "memory": "8GB.."}}
    spec = resolve_run(parse_configuration(written), {}, {})

    assert (
        digest(spec, pack(spec, tmp_path), "salt")
        == "3657da17bf90167b67bbf7dee4cd8aeccf164dd35329384bc47669015cf73238"
    )
