"""What a backend that compiles and launches kernels must do as well."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dispatcher.core.plugins.targets import get_device
from dispatcher.errors import CompileError
from dispatcher.plugin import Allocation, Array, Kernel, KernelDevice, Launch, compile_cached
from dispatcher.testing.backends import BackendConformance

_THREADS, _GRID, _RECORD = 128, (2, 3, 2), 7
_COUNT = _THREADS * math.prod(_GRID)
# The order leaves padding between the fields, which a backend must not close.
_PARAMS = {
    "grid_y": "i32",
    "input": "const kd::u32*",
    "real": "f32",
    "precise": "f64",
    "list": "i32[3]",
    "wide": "i64",
    "divisor": "Divisor",
    "output": "kd::u32*",
}


class KernelBackendConformance(BackendConformance):
    """For a backend whose devices are `KernelDevice`s."""

    @pytest.fixture
    def device(self, target: str) -> KernelDevice:
        """The target's device."""
        device = get_device(target)
        assert isinstance(device, KernelDevice)
        return device

    def test_memory_is_aligned_and_keeps_its_bytes(self, device: KernelDevice) -> None:
        rng = np.random.default_rng(0)
        contents = [rng.integers(0, 256, size, np.uint8) for size in (1, 255, 4097, 2**20 + 3)]
        allocations = [_upload(device, data) for data in contents]
        for allocation, data in zip(allocations, contents, strict=True):
            assert allocation.ptr % 256 == 0
            np.testing.assert_array_equal(_download(device, allocation.ptr, data.size), data)

    def test_a_copy_touches_only_its_own_bytes(self, device: KernelDevice) -> None:
        allocation = _upload(device, np.zeros(16, np.uint8))
        device.upload(allocation.ptr + 3, np.full(5, 7, np.uint8), 0)
        assert _download(device, allocation.ptr + 1, 9).tolist() == [0, 0, 7, 7, 7, 7, 7, 0, 0]

    def test_a_launch_gets_its_grid_parameters_shared_memory_and_waves(self, device: KernelDevice) -> None:
        probe = _Probe(device)
        probe.launch()
        device.synchronize(0)
        values, index = probe.values, np.arange(_COUNT)
        waves = values.reshape(-1, device.arch.wave_size)
        expected = {
            "shared memory after a barrier": values.reshape(-1, _THREADS)[:, ::-1],
            "a sum over the wave": waves.sum(1, np.uint32).repeat(device.arch.wave_size),
            "a shuffle": np.roll(waves, -1, axis=1),
            "an i64 parameter": 0x01234567 ^ 0x89ABCDEF,
            "f32 and f64 parameters": np.float32(1.5 * -2.25).view(np.uint32),
            "array and Divisor parameters": np.array([10, 20, 30])[index % _THREADS % 3] + index // 7,
            "the number of times that each thread ran": 1,
        }
        for (what, value), seen in zip(expected.items(), probe.records().T, strict=True):
            np.testing.assert_array_equal(seen, np.broadcast_to(np.ravel(value), _COUNT), err_msg=what)

    def test_launches_run_in_order_and_are_timed(self, device: KernelDevice) -> None:
        probe = _Probe(device)

        def work() -> None:
            for _ in range(5):
                probe.launch()

        assert not device.is_capturing(0)
        milliseconds = device.time(work, 0)
        assert math.isnan(milliseconds) if device.emulated else 0 < milliseconds < math.inf
        assert (probe.records()[:, -1] == 5).all()

    def test_wrong_source_is_a_compile_error_with_the_compilers_words(self, device: KernelDevice) -> None:
        broken = {"probe.cpp": "KD_KERNEL(probe) { no_such_name(); }"}
        with pytest.raises(CompileError, match="no_such_name"):
            device.compiler.compile(replace(_kernel(device), headers=broken).source(device.arch))


class _Probe:
    def __init__(self, device: KernelDevice) -> None:
        self._device = device
        self.values = np.random.default_rng(0).integers(0, 2**32, _COUNT, np.uint32)
        self._input = _upload(device, self.values.view(np.uint8))
        self._output = _upload(device, np.zeros(4 * _COUNT * _RECORD, np.uint8))
        kernel = _kernel(device)
        values = (
            _GRID[1],
            self._input.ptr,
            1.5,
            -2.25,
            (10, 20, 30),
            0x0123456789ABCDEF,
            7,
            self._output.ptr,
        )
        params = bytearray(kernel.layout.size)
        for field, value in zip(kernel.layout.fields, values, strict=True):
            field.write(params, value)
        function = device.load(kernel, compile_cached(device.compiler, kernel.source(device.arch)))
        launcher = device.launcher(function, Launch(kernel, _GRID, {}))
        self.launch: Callable[[], None] = lambda: launcher(bytes(params), 0)

    def records(self) -> Array:
        data = _download(self._device, self._output.ptr, 4 * _COUNT * _RECORD)
        return data.view(np.uint32).reshape(_COUNT, _RECORD)


def _kernel(device: KernelDevice) -> Kernel:
    shared = device.arch.shared_per_block
    constants = {"kWords": shared // 4, "kRecord": _RECORD}
    return Kernel(
        "probe.cpp", "probe", _THREADS, _PARAMS, constants, shared, include_dirs=(Path(__file__).parent,)
    )


def _upload(device: KernelDevice, data: Array) -> Allocation:
    allocation = device.allocate(data.nbytes, 0)
    device.upload(allocation.ptr, data, 0)
    return allocation


def _download(device: KernelDevice, ptr: int, nbytes: int) -> Array:
    data = np.empty(nbytes, np.uint8)
    device.download(data, ptr, 0)
    return data
