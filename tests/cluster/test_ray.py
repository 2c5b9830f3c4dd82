"""Real clusters on loopback. A lock-step run has one right result, so anything lost or counted twice would show."""

import os
import time
from contextlib import suppress

import psutil
import pytest

from burnish.cluster import hosts
from tests.cluster.runs import assert_same_weights, metrics, rewarding, run, trainer_run
from tests.postgres import Postgres

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    with hosts.private_ray():
        from ray.cluster_utils import Cluster

        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "enable_worker_prestart": False}
        nodes = Cluster(True, head_node_args={"num_cpus": 3, "include_dashboard": False, "_system_config": quick})
        nodes.add_node(num_cpus=3)  # Ray spreads three workers over both
        yield nodes
        nodes.shutdown()


def workers(role):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(f"ray::burnish_{role}")
    return found


def test_rays_processes_share_a_group_that_is_not_the_commands(cluster):
    """So that `timeout` spares them until the trainer has saved, and a kill leaves none."""
    (group,) = {os.getpgid(process.pid) for node in cluster.list_all_nodes() for _, process in node.live_processes()}
    assert group != os.getpgrp() and psutil.Process(group).ppid() == os.getpid()


def test_a_cluster_that_is_too_small_is_an_error(cluster, policy_dir, tmp_path):
    with pytest.raises(SystemExit, match=r"too small for 1 trainers of 1 CPUs.* and 6 explorers.*It has 6 CPUs"):
        run(policy_dir, tmp_path, use_ray=True, ray_address=cluster.address, num_explorers=6)


def test_two_ranks_that_broadcast_equal_one_trainer(cluster, policy_dir, tmp_path):
    trainer_run(policy_dir, tmp_path, beta=0.1)
    options = {"num_trainers": 2, "per_device_train_batch_size": 4, "weight_transport": "collective", "beta": 0.1}
    output = run(policy_dir, tmp_path, use_ray=True, ray_address=cluster.address, weight_bucket_mb=0.02, **options)
    assert_same_weights(output, tmp_path / "expected")


def test_nothing_is_lost_when_an_explorer_a_node_the_trainer_and_the_database_die(
    cluster, policy_dir, tmp_path, caplog
):
    def kill_explorer():
        workers("explorer")[0].kill()

    def kill_node():
        (node,) = cluster.worker_nodes
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        while len(workers("explorer")) < 2:  # the one that was just killed is on its way back
            time.sleep(0.1)
        assert set(raylet.children(recursive=True)) & {*workers("explorer"), *workers("trainer")}
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        cluster.remove_node(node, allow_graceful=False)

    def kill_trainer():
        workers("trainer")[0].kill()

    def kill_database():
        database.kill()
        time.sleep(0.5)
        database.start()

    trainer_run(policy_dir, tmp_path, max_steps=8, save_steps=3)
    faults = {1: kill_explorer, 2: kill_node, 5: kill_trainer, 6: kill_database}
    with (
        Postgres() as database,
        rewarding(tmp_path / "out", lambda step: faults.pop(step, bool)(), database.url) as acknowledged,
    ):
        options = {"num_explorers": 2, "workflow_options": {"later": True}, "buffer_url": database.url}
        output = run(
            policy_dir, tmp_path, use_ray=True, ray_address=cluster.address, max_steps=8, save_steps=3, **options
        )
    assert not faults
    assert "An explorer is lost" in caplog.text and "The trainer is lost" in caplog.text
    assert len(set(acknowledged)) == len(acknowledged) == 64
    assert (metrics(output, "buffer/consumed"), len(metrics(output, "loss"))) == ([16], 8)
    assert_same_weights(output, tmp_path / "expected")
    assert Postgres.password not in (output / "run.json").read_text()
