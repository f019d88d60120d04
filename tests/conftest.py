import signal

import pytest
from hypothesis import settings

pytest_plugins = [
    "tests.lab.fixtures",
    "tests.fakes.fixtures",
    "tests.journeys.fixtures",
    "tests.server.through",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The cluster's story is the longest, and would otherwise run on alone at the end.
    items.sort(key=lambda item: "cluster" not in item.fixturenames or "tenant" not in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def commands_hear_ctrl_c():
    """A shell starts a background job with SIGINT ignored, which every command of the tests would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
