import math

import numpy as np
import pytest
from dispatcher_emu.backend import EmuBackend
from numpy.testing import assert_array_equal

from dispatcher import CompileError, InputError, LaunchError, OutOfMemoryError
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import ARCHITECTURES, Kernel, Launch, compile_cached
from tests.kernel_src.harness import run


def test_every_architecture_is_a_target():
    devices = EmuBackend().status().devices
    assert sorted(device.target for device in devices) == sorted(f"emu:{name}" for name in ARCHITECTURES)
    assert all(device.emulated for device in devices)
    assert devices[0].target == "emu:gfx942"


def test_the_bare_target_is_gfx942():
    assert get_device("emu") is get_device("emu:gfx942")


def test_a_misspelt_architecture_gets_the_right_name():
    with pytest.raises(InputError, match="did you mean 'gfx942'"):
        get_device("emu:gfx9422")


def test_fresh_memory_is_aligned_and_poisoned():
    device, data = get_device("emu"), np.zeros(1000, np.uint8)
    memory = device.allocate(1000, 0)
    device.download(data, memory.ptr, 0)
    assert memory.ptr % 256 == 0
    assert np.isnan(data.view(np.float16)).all() and np.isnan(data.view(np.float32)).all()


def test_an_impossible_allocation_is_an_error():
    with pytest.raises(OutOfMemoryError, match=f"out of memory.*{2**62} bytes"):
        get_device("emu").allocate(2**62, 0)


def test_emulated_work_has_no_time():
    calls = []
    assert math.isnan(get_device("emu").time(lambda: calls.append(1), 0))
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "grid", "message"),
    [
        ({"threads": 1025}, (1, 1, 1), "threads is 1025"),
        ({"threads": 0}, (1, 1, 1), "threads is 0"),
        ({"shared_bytes": 65537}, (1, 1, 1), "shared_bytes is 65537; gfx942 takes 0 to 65536"),
        ({"cluster": 2}, (2, 1, 1), "cluster is 2"),
        ({"params": {"x": "i64[5000]"}}, (1, 1, 1), "Params is 40000"),
        ({}, (2**26, 1, 1), "grid x"),
        ({}, (1, 65536, 1), "grid y"),
        ({}, (1, 1, 0), "grid z"),
    ],
)
def test_launches_beyond_the_hardware_are_refused(options, grid, message):
    kernel = Kernel(**{"file": "k.cpp", "entry": "k", "threads": 64, "params": {}} | options)
    with pytest.raises(LaunchError, match=message):
        get_device("emu").launcher(0, Launch(kernel, grid, {}))


def test_a_compile_error_names_the_line():
    with pytest.raises(CompileError, match=r"probe\.cpp:3:.*no_such_name"):
        run("emu", "\nno_such_name = 1;")


def test_a_missing_entry_is_named():
    device = get_device("emu")
    kernel = Kernel("k.cpp", "wanted", 64, {}, headers={"k.cpp": "KD_KERNEL(other) {}"})
    with pytest.raises(CompileError, match=r"k\.cpp has no KD_KERNEL\(wanted\)"):
        device.load(kernel, compile_cached(device.compiler, kernel.source(device.arch)))


def test_an_undefined_function_is_named():
    with pytest.raises(LaunchError, match="never_defined"):
        run("emu", "void never_defined(); never_defined();")


def test_a_grid_of_many_small_blocks():
    out = np.zeros(100_000, np.int32)
    body = "const int sum = t + shuffle_xor<1>(t); if (t == 2) p.out[block_x()] = sum;"
    run("emu", body, threads=64, grid=len(out), out=out)
    assert_array_equal(out, 5)
