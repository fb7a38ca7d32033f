"""Launches among threads, forks and signals."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from dispatcher_emu import sanitize
from numpy.testing import assert_array_equal

from tests.kernel_src.harness import run

ROTATE = """
  int* shared = reinterpret_cast<int*>(shared_memory());
  for (int round = 0; round < p.rounds; ++round) {
    shared[t] = shuffle_xor<1>(shuffle_xor<1>(p.data[t]));
    sync_block();
    p.data[t] = shared[(t + 1) % kThreads];
    sync_block();
  }"""


def check_rotation(rounds, seed=0):
    data = np.arange(128, dtype=np.int32) + seed
    run("emu", ROTATE, shared=512, data=data, rounds=rounds)
    assert_array_equal(data, np.roll(np.arange(128) + seed, -rounds))


def python(script):
    script = f"from tests.backends.emu.test_process import *\n{textwrap.dedent(script)}"
    root = Path(__file__).resolve().parents[3]
    return subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120
    )


@contextmanager
def interrupts(interval):
    """Sends this process SIGINT again and again."""
    done = threading.Event()

    def send():
        while not done.wait(interval):
            os.kill(os.getpid(), signal.SIGINT)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()


@pytest.mark.parametrize("mode", [nullcontext, sanitize])
def test_threads_launch_at_once(mode):
    with mode(), ThreadPoolExecutor(6) as pool:
        list(pool.map(check_rotation, range(300, 312), range(12)))


def test_a_child_launches_whatever_its_parent_was_doing():
    result = python("""
        check_rotation(1)
        threading.Thread(target=check_rotation, args=(10**9,), daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                check_rotation(3)
                os._exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        os._exit(0)""")
    assert result.stdout.split() == ["7"] * 5, result.stderr


@pytest.mark.parametrize(
    "body", ["while (p.spin) sync_block();", "while (static_cast<const volatile int&>(p.spin));"]
)
def test_ctrl_c_stops_an_endless_launch(body):
    result = python(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run("emu", {body!r}, spin=0)
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            run("emu", {body!r}, spin=1)
        except KeyboardInterrupt:
            check_rotation(3)
            print("interrupted")""")
    assert result.stdout.strip() == "interrupted", result.stderr


def test_a_launch_goes_on_after_handlers_that_raise_nothing():
    calls = []
    check_rotation(1)
    before = signal.signal(signal.SIGINT, lambda *_: calls.append(1))
    try:
        with interrupts(0.001):
            while len(calls) < 200:
                check_rotation(5000)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_crash_outside_a_kernel_still_ends_the_process():
    result = python("""
        import ctypes, faulthandler, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        check_rotation(1)
        ctypes.string_at(8)""")
    assert result.returncode == -signal.SIGSEGV
    assert "Segmentation fault" in result.stderr
