"""A cluster of two nodes that the program started itself. Run by test_cluster.py."""

import os
import signal
from collections import Counter

import pytest
import ray
from ray.cluster_utils import Cluster

import engine
from tests.cluster.test_cluster import is_alive
from tests.support import COUNT, DOUBLE, ENDLESS, TIMEOUT_SECONDS, f32, wait_until

_OBJECT_STORE_BYTES = 100 * 2**20


@pytest.fixture(scope="module")
def second_node():
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    node = cluster.add_node(num_cpus=2, object_store_memory=_OBJECT_STORE_BYTES)
    ray.init(address=cluster.address, log_to_driver=False)
    cluster.wait_for_nodes()
    yield node.node_id, lambda: cluster.remove_node(node, allow_graceful=False)
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.timeout(300)
def test_no_job_is_lost_or_duplicated_when_a_replica_and_then_a_node_die(second_node):
    node, kill_node = second_node
    callback_counts, jobs = Counter(), []
    with engine.ray.ClusterSession(replicas=2) as session:
        session.add_graph("double", DOUBLE)
        wait_until(lambda: ray.available_resources()["CPU"] == 2)

        def get_replicas():
            return session.stats()["replicas"]

        def submit_until(is_done, inject_fault=bool):
            """Keep 300 jobs in flight, and call ``inject_fault`` once meanwhile."""
            while not is_done():
                for _ in range(300):
                    inputs = {"x": f32(len(jobs))}
                    jobs.append(
                        session.run_graph_async(
                            "double", inputs, lambda j: callback_counts.update([j.step])
                        )
                    )
                inject_fault()
                inject_fault = bool
                session.flush()

        def make_restart_check(restart_count):
            return lambda: sum(r["restarts"] for r in get_replicas() if r["up"]) == restart_count

        [head_replica] = [replica for replica in get_replicas() if replica["node"] != node]
        submit_until(lambda: all(replica["jobs"] for replica in get_replicas()))
        submit_until(make_restart_check(1), lambda: os.kill(head_replica["pid"], signal.SIGKILL))
        node_replica_count = sum(replica["node"] == node for replica in get_replicas())
        assert node_replica_count
        submit_until(make_restart_check(1 + node_replica_count), kill_node)
        assert all(replica["node"] != node for replica in get_replicas())

    assert callback_counts == dict.fromkeys(range(len(jobs)), 1)
    assert [job.result()["y"][0] for job in jobs] == list(range(0, 2 * len(jobs), 2))
    assert ray.is_initialized()
    wait_until(lambda: ray.available_resources().get("CPU") == 2)


def test_replicas_that_cannot_be_placed_give_an_error(second_node):
    with pytest.raises(engine.DeviceError, match="did not start 1 replicas of 64 CPUs"):
        engine.ray.ClusterSession(replicas=1, num_cpus=64, start_timeout=0.5)


def test_closing_does_not_wait_for_a_replica_that_is_stuck(second_node):
    session = engine.ray.ClusterSession(replicas=1)
    session.add_graph("double", DOUBLE)
    [replica] = session.stats()["replicas"]
    os.kill(replica["pid"], signal.SIGSTOP)
    job = session.run_graph_async("double", {"x": [1]})
    wait_until(lambda: session.stats()["graphs"]["double"]["running"])
    session.close(drain=False)
    assert job.cancelled()
    wait_until(lambda: not is_alive(replica["pid"]))


def test_a_session_outlived_by_its_cluster_fails_its_jobs_and_starts_no_other(second_node):
    with engine.ray.ClusterSession(replicas=1) as session:
        session.add_graph("count", COUNT)
        running = session.run_graph_async("count", {"n": ENDLESS})
        wait_until(lambda: session.stats()["graphs"]["count"]["running"])
        ray.shutdown()
        later = session.run_graph_async("count", {"n": 1})
        for job in running, later, session.add_graph_async("double", DOUBLE):
            with pytest.raises(engine.ExecutionError, match="Ray was shut down"):
                job.result(TIMEOUT_SECONDS)
    assert not ray.is_initialized()
