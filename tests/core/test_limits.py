"""Calls that are too large, memory that runs out, and memory that must not grow."""

import gc
import sys

import numpy as np
import pytest

from dispatcher import FmhaKernelConfig, LaunchError, UnsupportedError, setup_dispatcher
from dispatcher.core.call import limits
from tests.core.lab import numbers
from tests.support import resident_bytes


def vast(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def test_what_would_take_the_emulator_hours_is_refused_at_once():
    fmha, x = setup_dispatcher(FmhaKernelConfig(hdim_q=128), "emu"), vast(4, 32, 32768, 128, dtype=np.float16)
    for call in (fmha, fmha.run):
        with pytest.raises(UnsupportedError, match=r"would take emu:gfx942 about [\d.]+ hours"):
            call(x, x, x)
    assert fmha.explain(x, x, x).variant == "mfma"


def test_more_than_the_device_has_is_refused_before_any_allocation(axpy, remote, monkeypatch):
    monkeypatch.setattr(remote, "allocate", None)
    with pytest.raises(UnsupportedError, match=r"needs 2\.0 GiB on remote:0, which has 1\.0 GiB"):
        axpy("remote").run(vast(2**14, 2**14))  # The output, and a dense copy of the input.


def test_more_than_the_host_has_is_refused(axpy, remote, monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 2**27)
    for call in (axpy("emu"), axpy("remote"), axpy().reference):
        with pytest.raises(UnsupportedError, match=r"GiB on the host, which has 0\.1 GiB"):
            call(vast(2**13, 2**13))
    with pytest.raises(UnsupportedError, match="on the host"):
        axpy("emu")(vast(2**13, 3 * 2**10))  # The output fits, but not with the scratch memory.


@pytest.mark.parametrize("granted", range(3))
def test_out_of_memory_at_any_step_frees_all_and_the_next_call_works(axpy, remote, monkeypatch, granted):
    add, allocate, out = axpy("remote"), remote.allocate, numbers(10, 6)

    def scarce(nbytes, stream):
        if len(remote.allocations) >= granted:
            raise LaunchError("out of memory")
        return allocate(nbytes, stream)

    with monkeypatch.context() as patch, pytest.raises(LaunchError, match="out of memory"):
        patch.setattr(remote, "allocate", scarce)
        add.run(numbers().T, out=out)
    gc.collect()
    assert not remote.allocations and np.array_equal(out, numbers(10, 6))
    assert add.run(numbers().T, out=out).check.passed


@pytest.fixture
def growth(remote, monkeypatch):
    """Of Python's objects and the process's memory over some work, on a device whose launches do nothing."""
    monkeypatch.setattr(remote, "launcher", lambda *_: lambda *_: None)

    def used():
        gc.collect()
        return np.array([sys.getallocatedblocks(), resident_bytes()])

    def growth(work, warm_up, steps):
        for step in range(warm_up):
            work(step)
        before = used()
        for step in range(warm_up, warm_up + steps):
            work(step)
        assert not remote.allocations
        return used() - before

    return growth


def test_100_000_calls_leak_nothing(axpy, remote_cupy, growth):
    add, x = axpy(), remote_cupy.asarray(numbers().T)
    assert (growth(lambda _: add(x, scale=2.0), 1000, 100_000) < [2000, 2**22]).all()


def test_ever_new_shapes_and_addresses_keep_memory_bounded(axpy, remote_cupy, growth):
    add, rows = axpy(), numbers(30_000, 4)
    assert growth(lambda step: add(remote_cupy.asarray(rows[: step + 1])), 1025, 2048)[0] < 2000
    assert growth(lambda step: add(remote_cupy.asarray(rows[step : step + 1])), 1000, 20_000)[0] < 2000
