"""Waiting on other processes, with deadlines that only a broken product reaches."""

import time

import psutil

PATIENCE_S = 120


def wait_until(condition, what, patience_s=PATIENCE_S, pause_s=0.01):
    """A condition that is costly to ask, and stays true once it is, should have a longer pause."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause_s)
    return value


def is_running(pid):
    """A container may have nobody to reap orphans, so a zombie counts as gone."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pid_file):
    pids = [int(pid) for pid in pid_file.read_text().split()]
    assert pids
    wait_until(lambda: not any(map(is_running, pids)), f"{pids} had ended", 20)
