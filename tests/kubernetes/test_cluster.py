"""The real CLI and engine on a real cluster, with a stand-in for the plugin. A cluster is dear, so tests are long."""

import subprocess
import sys

import pytest

from tests.kubernetes import sharing_stories, stories
from tests.shared import require


def test_tasks_on_a_cluster(tenant, cluster):
    kept = stories.a_task_gets_its_gpus_files_secrets_and_claim(tenant, cluster)
    stories.nodes_meet_and_share_a_claim(tenant, cluster, kept)


@pytest.mark.extended
def test_a_dev_environment_and_a_service_on_a_cluster(caddy, tenant, cluster):
    stories.a_dev_environment_is_entered_and_stopped(tenant, cluster)
    stories.a_service_is_served_restarted_and_updated(tenant, cluster)


@pytest.mark.extended
def test_a_program_on_a_cluster(tenant, cluster):
    stories.a_program_runs_its_task_once(tenant, cluster)


@pytest.mark.extended
def test_failures_on_a_cluster(caddy, tenant, cluster, lab):
    stories.what_cannot_start_says_why(tenant, cluster, lab.registry())
    stories.limits_hold_and_failures_spread(tenant, cluster)


@pytest.mark.extended
def test_claims_pushed_images_and_a_full_cluster(caddy, tenant, cluster, lab):
    sharing_stories.a_pushed_image_writes_to_an_adopted_claim(tenant, cluster, lab)
    sharing_stories.an_unused_claim_is_cleaned_up(tenant, cluster)
    sharing_stories.a_program_does_not_wait_for_the_room_that_it_holds(tenant, cluster)


@pytest.mark.extended
def test_a_teardown_job_on_a_cluster(tenant, cluster, lab_hotaisle):
    debian = subprocess.run(["/usr/bin/python3", "-V"], capture_output=True, text=True).stdout
    require(
        "{}.{}.".format(*sys.version_info) in debian,
        "its image needs the tests' Python to be Debian's version",
    )
    stories.a_cron_job_deletes_an_idle_machine(tenant, cluster, lab_hotaisle)
