"""One node of a test's Ray cluster: `FOLDER [HEAD]`. It lives until its standard input closes."""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


def main(folder, head=None):
    # Ray starts this server even with the dashboard and usage statistics off, and it then asks
    # cloud metadata addresses where it is running.
    Node.start_api_server = lambda *_, **__: None
    prompt = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    frugal = {"enable_metrics_collection": False, "enable_worker_prestart": False}
    as_head = {"temp_dir": folder, "no_monitor": True, "_system_config": prompt | frugal}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # one that Ray found would be looked up at such an address too
        object_store_memory=80 * 2**20,
        plasma_directory=folder,
        include_dashboard=False,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **({"gcs_address": head} if head else as_head),
    )
    node = Node(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False)
    print("address", node.gcs_address, flush=True)
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
