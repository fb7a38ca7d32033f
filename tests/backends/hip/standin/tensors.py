"""Tensors in the stand-in's memory: of a library known only by DLPack, and of mocks of PyTorch and CuPy."""

from collections import namedtuple
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

from dispatcher.core.plugins.targets import get_device
from dispatcher.core.tensors.base import array_at
from dispatcher.core.tensors.dlpack import DLPackTensor
from dispatcher.plugin import DATA_TYPES, TensorSpec

ROCM = 10
Device = namedtuple("Device", "type index")


class _InDeviceMemory:
    def __init__(self, hip, shape, dtype, index):
        self.hip, self.index, self.spec = hip, index, TensorSpec.dense("", shape, np.dtype(dtype))
        self.ptr = hip.memory.allocate(self.spec.nbytes, index)

    def __dlpack_device__(self):
        return ROCM, self.index

    def fill(self, array, stream=None):
        """At once, or whenever that stream runs."""

        def work():
            array_at(self.ptr, self.spec)[...] = array

        with self.hip.memory.reachable() if stream is None else nullcontext():
            work() if stream is None else self.hip.stream(stream, self.index).queue(work)
        return self

    def numpy(self):
        """What the memory holds now. It waits for nothing."""
        with self.hip.memory.reachable():
            return array_at(self.ptr, self.spec).copy()


class Foreign(_InDeviceMemory):
    """Filled on a stream of its own, for which it makes a consumer's stream wait."""

    def __init__(self, hip, array, index):
        super().__init__(hip, array.shape, array.dtype, index)
        self._own = hip.new_stream(index)
        self.fill(array, self._own)

    def __dlpack__(self, *, stream=None, max_version=None):
        # On ROCm the default stream is 0, and the standard forbids CUDA's 1 and 2.
        assert stream not in (None, 1, 2)
        own = self.hip.stream(self._own)
        self.hip.stream(stream, self.index).pending.extend(own.pending)
        own.pending.clear()
        return DLPackTensor(self, self.ptr, self.spec, get_device(f"hip:{self.index}")).__dlpack__()


def mock_torch(hip):
    """As PyTorch for ROCm behaves: its devices are called cuda, and only DLPack tells otherwise."""
    torch = ModuleType("torch")

    class Tensor(_InDeviceMemory):
        requires_grad = False
        shape = property(lambda self: self.spec.shape)
        dtype = property(lambda self: f"torch.{self.spec.dtype.name}")
        device = property(lambda self: Device("cuda", self.index))

        def stride(self):
            return self.spec.strides

        def data_ptr(self):
            return self.ptr

        def is_neg(self):
            return False

        def is_inference(self):
            return True

    def tensor(array, index):
        return Tensor(hip, array.shape, array.dtype, index).fill(array)

    torch.Tensor, torch.device, torch.tensor = Tensor, Device, tensor
    torch.empty = lambda shape, dtype, device: Tensor(hip, shape, dtype, device.index)
    torch.empty_strided = lambda shape, strides, dtype, device: Tensor(hip, shape, dtype, int(device[-1]))
    torch.autograd = SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1))
    torch.is_grad_enabled = lambda: False
    torch.current_streams = [0, 0]

    def empty_on_the_first(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda:0")

    torch._C = SimpleNamespace(
        _cuda_getCurrentRawStream=torch.current_streams.__getitem__,
        _len_torch_dispatch_stack=lambda: 0,
        _is_torch_function_mode_enabled=lambda: False,
        _are_functorch_transforms_active=lambda: False,
        _is_tracing=lambda: False,
        _cuda_getDevice=lambda: 0,
        _dynamo=SimpleNamespace(guards=SimpleNamespace(_empty_strided_cuda=empty_on_the_first)),
    )
    for dtype in (*DATA_TYPES.values(), np.dtype(np.uint8)):
        setattr(torch, dtype.name, dtype)
    return torch


def mock_cupy(hip, stream):
    """As CuPy for ROCm behaves on device 0: it too says cuda everywhere but in DLPack."""
    cupy = ModuleType("cupy")

    class Array(_InDeviceMemory):
        shape = property(lambda self: self.spec.shape)
        dtype = property(lambda self: self.spec.dtype)
        strides = property(lambda self: tuple(step * self.dtype.itemsize for step in self.spec.strides))
        data = property(lambda self: SimpleNamespace(ptr=self.ptr, device_id=0))

        def __init__(self, shape, dtype):
            super().__init__(hip, shape, dtype, 0)

    runtime = SimpleNamespace(is_hip=True, getDevice=lambda: 0, getDeviceCount=lambda: len(hip.devices))
    cupy.ndarray = Array
    cupy.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda _: SimpleNamespace(ptr=stream))
    return cupy
