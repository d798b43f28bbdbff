"""One node of a test's Ray cluster: `FOLDER [HEAD]`. It lives until its standard input closes."""

import json
import os
import signal
import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.scripts.scripts import cli

MEMORY = 80 * 2**20
NO_TPU = {"TPU": 0}  # one that Ray found would be looked up at a cloud's metadata address


def start_head(folder):
    """By `ray start`, with free ports only."""
    prompt = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    frugal = {"enable_metrics_collection": False, "enable_worker_prestart": False}
    ports = ("", "node-manager-", "min-worker-", "max-worker-", "dashboard-agent-listen-")
    line = "start --head --node-ip-address 127.0.0.1 --num-cpus 1 --num-gpus 0 --no-monitor"
    line += " --include-dashboard false --include-log-monitor false"
    line += f" --temp-dir {folder} --plasma-directory {folder} --object-store-memory {MEMORY}"
    options = [
        f"--resources={json.dumps(NO_TPU)}",
        f"--system-config={json.dumps(prompt | frugal)}",
    ]
    options += [f"--{port}port=0" for port in ports]
    cli.main([*line.split(), *options], standalone_mode=False)
    return Path(folder, "ray_current_cluster").read_text().strip()


def join(folder, head):
    """On loopback alone, `ray start` refuses to add a node."""
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources=NO_TPU,
        object_store_memory=MEMORY,
        plasma_directory=folder,
        include_dashboard=False,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        gcs_address=head,
    )
    return Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False).gcs_address


def main(folder, head=None):
    # Ray starts this server even with the dashboard and usage statistics off, and it then asks
    # cloud metadata addresses where it is running.
    Node.start_api_server = lambda *_, **__: None
    print("\naddress", join(folder, head) if head else start_head(folder), flush=True)
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
