import os
import shutil
import subprocess
import time
from pathlib import Path

from tests.plugins import ROOT, install
from tests.support import lacking

MARKUP = "<b id='x'>&amp; [red]$(touch gone)[/] \"; {{7*7}} \x1b[2J]]>"


def scale_suite(name="scale", **entry):
    return {"case": [{"name": name, "config": {"op": "scale"}, **entry}]}


def lab_environment(folder):
    """For a process of its own that finds the lab plugin by an entry point, and logs to `folder`/log."""
    site, scratch = folder / "site", folder / "scratch"
    site.mkdir()
    scratch.mkdir()
    install(site, "lab", Path(__file__).with_name("lab.py").read_text())
    path = os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "LAB_LOG": str(folder / "log"), "TMPDIR": str(scratch)}


def events(log):
    """Each is (event, process id, node)."""
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def without_network(command):
    """The command in a network namespace of its own, which has loopback and nothing else.

    Its process namespace ends whatever it leaves running.
    """
    if not (shutil.which("unshare") and shutil.which("ip")):
        lacking("namespace", "a network namespace needs `unshare` and `ip`")
    for user in ([], ["--map-root-user"]):
        prefix = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
        prefix += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "-"]
        tried = subprocess.run([*prefix, "true"], capture_output=True, text=True)
        if tried.returncode == 0:
            return [*prefix, *map(str, command)]
    return lacking("namespace", f"cannot make a network namespace: {tried.stderr.strip()}")
