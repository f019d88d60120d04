"""What is packed for `build`, and what is refused."""

import pytest

from gpufleet.agent.transfer.manifest import build_key, decode
from gpufleet.bundles.keeping import keep, kept
from gpufleet.bundles.packing import pack
from gpufleet.errors import GpufleetError
from gpufleet.spec.loading import parse_configuration
from gpufleet_providers.steps.images import Push
from tests.bundles.trees import task, write


def test_only_what_a_build_is_given_decides_whether_it_is_repeated(desk):
    def key(files):
        bundle = pack(task(build="app", files=["run.sh"]), write(desk.folder, files))
        return build_key([source.tree for source in bundle.sources], {}, None)

    first = key(
        {"app/Dockerfile": "FROM a", "app/.dockerignore": "\ufeff logs \r\nDockerfile", "run.sh": "1"}
    )

    assert key({"app/logs/today": "new", "run.sh": "2"}) == first
    assert len({first, key({"app/Dockerfile": "FROM b"}), key({"app/code.py": ""})}) == 3


def test_a_pushed_image_is_built_from_what_was_submitted_and_hosts_get_none_of_it(desk):
    spec = task(
        build={"context": "app", "dockerfile": "../ci/Dockerfile", "push": "a.test/b"}, files=["run.sh"]
    )
    files = {
        "ci/Dockerfile": "FROM a",
        "ci/Dockerfile.dockerignore": "big",
        "app/a": "1",
        "app/big": "",
        "run.sh": "",
    }
    bundle = pack(spec, write(desk.folder, files))
    keep(desk.store, bundle)
    write(desk.folder, {"app/a": "edited"})

    context, dockerfile = Push.of_kept(desk.store, spec, bundle.id).files()

    assert ({p.name: p.read_text() for p in context.iterdir()}, dockerfile.read_text()) == (
        {"a": "1"},
        "FROM a",
    )
    parcel = kept(desk.store, bundle.id)
    assert [tree.name_inside for tree in decode(parcel.read(parcel.manifest))] == ["run.sh"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"build": ".", "image": "a"}, "Cannot be used with 'build'"),
        ({"build": {"push": "a.test/b:1"}}, "without a tag"),
        ({"build": {"target": "--help"}}, "name of a stage"),
        ({"build": {"args": ["T=${{ secrets.t }}"]}}, "Cannot hold a secret"),
        ({"build": "https://git.test/a.git"}, "folder on this machine"),
        ({"build": "nowhere"}, "nowhere, in `build`, does not exist"),
        ({"build": "Dockerfile"}, "is not a folder"),
        ({"build": {"dockerfile": "other"}}, "no Dockerfile at"),
        ({"build": "."}, r"\.dockerignore cannot be read: a\[ has a \["),
    ],
)
def test_mistakes_are_named(desk, fields, said):
    write(desk.folder, {"Dockerfile": "", ".dockerignore": "a["})
    with pytest.raises(GpufleetError, match=said):
        pack(parse_configuration({"type": "task", **fields}), desk.folder)
