"""Users' own Pulumi programs."""

import pytest

PROGRAM = """
    fleet = Fleet("pool", nodes="0..1", idle_duration="1h", resources={{"gpu": "MI300X:1"}})
    first = Task("first", fleet=fleet, image="{image}", commands=["echo ran >> /log/first"], volumes=["/srv:/log"])
    Task(
        "second",
        fleet=fleet,
        image=first.job_id.apply(lambda _: "{image}"),
        env={{"AFTER": first.job_id, "WORD": pulumi.Output.secret("{word}")}},
        commands=["echo ${{#AFTER}} $WORD >> /log/second"],
        volumes=["/srv:/log"],
        resources={{"gpu": "MI300X:1"}},
    )
"""


@pytest.mark.extended
def test_outputs_are_accepted_a_task_runs_once_until_changed_and_destroy_leaves_nothing(user, cloud, lab):
    user.program(PROGRAM.format(image=lab.IMAGE, word="one"))

    assert "$2.99/h" in user.run("pulumi", "preview").stdout
    assert cloud.history == []
    user.up()
    user.wait_for_status("second", "done")
    user.run("pulumi", "up", "--yes", "--refresh", "--expect-no-changes")

    user.program(PROGRAM.format(image=lab.IMAGE, word="two"))
    user.up()
    user.wait_for_status("second", "done")

    (machine,) = cloud.history
    assert machine.host.run("cat /srv/first /srv/second") == "ran\n36 one\n36 two\n"
    assert "belongs to the Pulumi stack" in user.run("fleet", "delete", "-y", "pool", code=1).stderr
    user.destroy()
    assert (cloud.machines, user.instances()) == ([], [])


def test_a_task_that_fits_nowhere_fails_alone_and_destroy_stops_the_others(user):
    user.program("""
        Task("fine", commands=["echo up", "sleep 600"])
        Task("huge", commands=["true"], resources={"gpu": "B300:64"})
    """)

    output = user.up("--continue-on-error", code=255)

    assert "huge cannot start: local has" in output
    assert "Traceback" not in output
    user.wait_for_status("fine", "running")
    user.destroy()
    assert user.runs()["fine"]["status"] == "terminated"


def test_a_mistake_in_a_program_is_one_message(user):
    user.program('Task("nightly", commands=["true"], schedule={"cron": "0 0 * * *"})')

    output = user.up(code=255)

    assert "`schedule` needs later updates" in output
    assert "Traceback" not in output
