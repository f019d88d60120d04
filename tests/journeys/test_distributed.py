"""Tasks on several nodes."""

import pytest

from tests.user import eventually


@pytest.fixture
def hosts(user, lab):
    hosts = [lab.start_host(gpus=2), lab.start_host(gpus=2)]
    ssh = {"user": "root", "identity_file": str(hosts[0].identity_file), "hosts": [h.address for h in hosts]}
    user.apply(user.fleet("cluster", placement="cluster", blocks="auto", ssh_config=ssh))
    return hosts


def test_groups_get_ranks_addresses_and_their_order(user, hosts, lab):
    report = "echo $DSTACK_NODE_RANK/$DSTACK_NODES_NUM $DSTACK_GPUS_PER_NODE/$DSTACK_GPUS_NUM $DSTACK_MASTER_NODE_IP"
    groups = [
        {"name": "head", "commands": [report, "echo ${{ groups[1].nodes[0].IP_ADDRESS }}", "sleep 2"]},
        {"name": "workers", "resources": {"gpu": "MI300X:2"}, "commands": [report, "sleep 600"]},
    ]
    fields = {"groups": groups, "startup_order": "workers-first", "stop_criteria": "master-done"}

    result = user.apply(user.write("t.yml", {"type": "task", "name": "pair", "image": lab.IMAGE, **fields}))

    run = user.runs()["pair"]
    master, worker = (hosts[int(job["instance"][-1])].address for job in run["jobs"])
    assert result.stdout == f"0/2 0/2 {master}\n{worker}\n"
    assert user.run("logs", "pair", "--job", "1").stdout.startswith(f"1/2 2/2 {master}\n")
    assert (run["status"], [job["status"] for job in run["jobs"]]) == ("done", ["done", "terminated"])
    assert run["jobs"][1]["started_at"] <= run["jobs"][0]["started_at"]


def test_one_failing_node_ends_the_rest_with_only_the_watcher_running(user, hosts, gpu_task):
    task = gpu_task(
        "pair", "if [ $DSTACK_NODE_RANK = 1 ]; then sleep 3; exit 9; fi", "sleep 600", gpu=2, nodes=2
    )
    user.apply(task, "-d", env={"GPUFLEET_WATCH": "1"})

    eventually(lambda: not user.store.runs.live.keys())

    run = user.runs()["pair"]
    assert (run["status"], run["exit_code"]) == ("failed", 9)
    assert [job["reason"] for job in run["jobs"]] == ["terminated_by_server", "container_exited_with_error"]
    assert [host.run("docker ps -q") for host in hosts] == ["", ""]


def test_every_node_gets_the_files_and_its_outputs_are_saved_before_apply_returns(user, hosts, gpu_task):
    user.write("word", "rank")
    # The last node to end has the most to save.
    late = "if [ $DSTACK_NODE_RANK = 1 ]; then head -c 50000000 /dev/zero >big; sleep 3; fi"
    commands = ["echo $(cat word) $DSTACK_NODE_RANK >result", late]

    applied = user.apply(gpu_task("pair", *commands, nodes=2, files=["word"], outputs=["big", "result"]))

    assert "job-0" in applied.stderr
    assert "job-1" in applied.stderr
    user.run("cp", "--job", "1", "pair:result", ".")
    assert (user.folder / "result").read_text() == "rank 1\n"
    assert "no job 2, only jobs 0 to 1" in user.run("cp", "--job", "2", "pair:", ".", code=1).stderr


@pytest.mark.extended
def test_no_node_starts_if_one_cannot(user, hosts, lab):
    hosts[0].run(f"docker tag {lab.IMAGE} lab.test/only-here:1")
    task = user.task(
        "pair", "touch /out/ran", image="lab.test/only-here:1", nodes=2, volumes=["/srv/out:/out"]
    )

    result = user.apply(task, code=1)

    assert "only-here" in result.stderr
    assert [job["started_at"] for job in user.runs()["pair"]["jobs"]] == [None, None]
    assert [host.run("ls /srv/out 2>/dev/null || true") for host in hosts] == ["", ""]
    assert [instance["status"] for instance in user.instances()] == ["idle", "idle"]


@pytest.mark.extended
def test_two_runs_that_each_need_every_host_both_finish(user, hosts, gpu_task):
    retry = {"on_events": ["no-capacity"]}
    files = [gpu_task(name, "sleep 2", gpu=2, nodes=2, retry=retry) for name in ("left", "right")]

    applies = [user.spawn("apply", "-y", "-f", file) for file in files]

    assert [(apply.communicate(timeout=300)[1], apply.returncode)[1] for apply in applies] == [0, 0]
    first, second = sorted(user.runs().values(), key=lambda run: run["jobs"][0]["started_at"])
    assert max(j["finished_at"] for j in first["jobs"]) <= min(j["started_at"] for j in second["jobs"])
