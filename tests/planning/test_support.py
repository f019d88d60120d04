import pytest

from gpufleet.errors import GpufleetError
from gpufleet.planning.support import supported
from gpufleet.spec.fleets import FleetSpec

KEYED = {"hostname": "a", "ssh_key": {"public": "k"}}


@pytest.mark.parametrize(
    "ssh_config",
    [
        {"hosts": ["a"], "ssh_key": {"public": "k"}},
        {"hosts": ["b"], "proxy_jump": KEYED},
        {"hosts": ["b", KEYED]},
        {"hosts": ["b", {"hostname": "c", "proxy_jump": KEYED}]},
    ],
    ids=["shared", "shared jump host", "one host", "one host's jump host"],
)
def test_an_inline_key_is_refused_wherever_it_stands(ssh_config):
    with pytest.raises(GpufleetError, match="`ssh_key`"):
        supported(FleetSpec.from_stored({"ssh_config": ssh_config}))
