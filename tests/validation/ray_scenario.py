"""Validations on a real cluster of two nodes. Only test_fleet.py runs this, inside a network namespace."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster
from typer.testing import CliRunner

from dispatcher import DispatcherError, validate
from dispatcher.cli.app import app
from tests.validation.helpers import events, is_running, scale_suite, wait_until

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
folder, log = Path(sys.argv[1]), Path(os.environ["LAB_LOG"])
results = {}


def record(name, action):
    log.unlink(missing_ok=True)
    try:
        report = action().to_json()
    except DispatcherError as error:
        report = {"error": str(error)}
    results[name] = {"report": report, "events": events(log)}


def record_command(name, status, suite, *options):
    log.unlink(missing_ok=True)
    result = CliRunner().invoke(
        app, ["validate", json.dumps(suite), "--json", *options], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    results[name] = {"report": json.loads(result.stdout), "events": events(log)}


def once_east_is_at_work(action):
    done = []

    def progress(report):
        working = [int(pid) for event, pid, node in events(log) if (event, node) == ("start:slow", "east")]
        if working and not done:
            done.append(action(working[-1]))

    return progress


def kill_its_ray_worker(pid):
    parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    assert b"ray::Machine" in Path(f"/proc/{parent}/cmdline").read_bytes()
    os.kill(parent, signal.SIGKILL)


record("dead address", lambda: validate(scale_suite(), "lab:good", ray="127.0.0.1:9"))
record_command("no address", 2, scale_suite(), "-t", "lab:good", "--ray", "local")

sizes = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
os.environ["LAB_NODE"] = "west"
cluster = Cluster(initialize_head=True, head_node_args={**sizes, "include_dashboard": False})
try:
    os.environ["LAB_NODE"] = "east"
    east = cluster.add_node(**sizes)
    os.environ["LAB_NODE"] = "local"
    address, suite = cluster.address, scale_suite(sweep={"seed": list(range(16))})
    targets = ["lab:slow", "lab:wrong"]

    os.environ["LAB_SLOW_SECONDS"] = "0"  # The nodes have started, so they stay slow.
    record("local", lambda: validate(suite, targets, workers=1, save=folder / "local"))
    np.savez(folder / "own.npz", x=np.eye(8, dtype=np.float32))
    own = scale_suite(inputs=str(folder / "own.npz"), sweep={"seed": list(range(16))})
    record_command("placed", 0, own, "-t", "lab:west", "-t", "lab:east", "-t", "lab:good", "--ray", address)
    assert not ray.is_initialized()
    ray.init(address=address, log_to_driver=False)
    record("another cluster", lambda: validate(suite, "lab:good", ray="127.0.0.1:9"))
    record("no node", lambda: validate(suite, "lab:none", ray=address))
    progress = once_east_is_at_work(kill_its_ray_worker)
    record(
        "worker killed",
        lambda: validate(suite, targets, ray=address, progress=progress, save=folder / "fleet"),
    )
    wait_until(lambda: not any(is_running(pid) for _, pid, _ in events(log)), 20)
    if "node removed" in sys.argv[2:]:
        progress = once_east_is_at_work(lambda pid: cluster.remove_node(east))
        record("node removed", lambda: validate(suite, targets, ray=address, progress=progress))
finally:
    ray.shutdown()
    cluster.shutdown()
(folder / "results.json").write_text(json.dumps(results))
