"""A real Ray cluster on loopback. Each node is a session, so that all of it can be killed."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.autotune.watching import is_running, wait_until


class LocalNode:
    def __init__(self, folder, environment, *head):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `kill`)
        self._leader = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ray_node.py"), folder, *head],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=environment,
            start_new_session=True,
        )

    def wait_for_address(self):
        for line in self._leader.stdout:
            if line.startswith("address "):
                return line.split()[1]
        self._log.seek(0)
        raise AssertionError(f"a Ray node did not start: {self._log.read()}")

    def processes(self, *words):
        """Those whose command line has any of `words`; else all."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self._leader.pid and is_running(process.pid):
                    line = " ".join(process.cmdline())
                    found += [process] * (not words or any(word in line for word in words))
        return found

    def kill(self):
        def all_gone():
            for process in (left := self.processes()[::-1]):  # workers die before their actor
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            return not left

        if self._leader.returncode is None:
            wait_until(all_gone, "the node had died")
            self._leader.communicate()
            self._log.close()


class LocalCluster:
    def __init__(self):
        self.folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # a socket's path is short
        ours = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment = ours | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for loopback alone
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": self.folder,
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "3",  # how long a driver outlives its head
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        self.nodes, self.address = [], None

    def add_node(self, **environment):
        """The first is the head. Each has locks of its own, as a machine would."""
        locks = {"CUBEK_LOCKS": f"{self.folder}/locks{len(self.nodes)}"}
        head = [self.address] if self.address else []
        node = LocalNode(self.folder, self.environment | locks | environment, *head)
        self.nodes.append(node)
        self.address = node.wait_for_address()
        wait_until(lambda: node.processes("raylet/raylet"), "the node was up")
        return node

    def close(self):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
