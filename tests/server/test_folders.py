import pytest

from gpufleet_control.folders.checkouts import read_folders
from gpufleet_control.inputs import Overrides, load
from gpufleet_control.plans.reviews import PlanOptions, make_review

pytestmark = pytest.mark.slow


def test_a_server_reviews_a_folder(server, user):
    paths = [user.write("infra/pool.yml", {"type": "fleet", "name": "pool", "nodes": 1}).parent]
    requests = load(paths, Overrides(use_profile=False))
    folders = read_folders(paths, requests, given_id=None, pruning=True)
    project = server.project(user.home, name="folders")

    review = make_review(project, requests, folders, PlanOptions(prune=True, refresh=True, max_cost=1))

    assert ([change.action for change in review.changes], review.removals, review.drift) == (
        ["create"],
        [],
        [],
    )
    assert "pool $" in review.too_dear


@pytest.mark.extended
def test_a_folder_is_applied_once_and_pruned_through_a_server(server, user):
    user.env |= {
        "GPUFLEET_SERVER_URL": server.url,
        "GPUFLEET_TOKEN": server.token,
        "GPUFLEET_PROJECT": "folders",
    }
    user.write("infra/data.txt", "data\n")
    user.write(
        "infra/once.yml",
        {"type": "task", "name": "once", "files": ["data.txt"], "commands": ["cat data.txt"]},
    )
    assert user.apply("infra").stdout.strip() == "data"
    long = user.write("infra/long.yml", {"type": "task", "name": "long", "commands": ["sleep 600"]})
    assert "once has run already" in user.apply("infra", "-d").stderr
    long.unlink()

    plan = user.json("preview", "-f", "infra", "--prune", "--refresh")
    pruned = user.run("apply", "-f", "infra", "--prune", answer="y\n")

    assert [(change["name"], change["action"]) for change in plan["changes"]] == [
        ("once", "none"),
        ("long", "delete"),
    ]
    assert plan["drift"] == []
    assert "Delete task long and apply?" in pruned.stderr
    assert [run["status"] for run in user.json("ps", "-a")["runs"]] == ["terminated", "done"]
