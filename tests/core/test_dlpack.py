"""DLPack's copies and versions, as the array API standard has them."""

import ctypes

import numpy as np
import pytest

from dispatcher import InputError
from tests.core.lab import OnlyDLPack, numbers
from tests.support import on_target, to_host

CPU = (1, 0)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def word(capsule, offset, kind=ctypes.c_uint64):
    """Of DLManagedTensorVersioned: the major version is at 0, the flags at 24, and the address at 32."""
    return kind.from_address(_pointer(capsule, b"dltensor_versioned") + offset)


class Copying(OnlyDLPack):
    def __dlpack__(self, **request):
        return super().__dlpack__(**request, copy=True)


@pytest.fixture(params=["emu:sm_80", "remote"])
def output(request, axpy, remote):
    return axpy(request.param)(OnlyDLPack(on_target(numbers(), request.param)))


def test_a_copy_has_its_own_memory_and_says_so(output):
    shared, copied = (output.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, True))
    assert (word(shared, 24).value, word(copied, 24).value) == (0, 2)
    assert word(shared, 32).value != word(copied, 32).value
    assert np.array_equal(to_host(Copying(output)), numbers())


@pytest.mark.parametrize("copy", [None, True])
def test_a_copy_to_the_cpu(output, copy):
    taken = np.from_dlpack(output, device="cpu", copy=copy)
    assert np.array_equal(taken, numbers())
    taken[...] = 0
    assert to_host(output).any() == bool(copy or output.__dlpack_device__() != CPU)


def test_what_cannot_be_given_is_a_buffer_error(axpy, remote):
    output = axpy()(on_target(numbers(), "remote"))
    for request in (
        {"dl_device": CPU, "copy": False},
        {"dl_device": (2, 5)},
        {"dl_device": CPU, "stream": 9},
    ):
        with pytest.raises(BufferError):
            output.__dlpack__(**request)


def test_copies_on_a_gpu(axpy, gpu_torch):
    output = axpy()(OnlyDLPack(gpu_torch.from_numpy(numbers()).cuda()))
    copied = gpu_torch.from_dlpack(output.__dlpack__(max_version=(1, 0), copy=True))
    assert copied.is_cuda and np.array_equal(copied.cpu(), numbers())
    copied.zero_()
    assert np.array_equal(np.from_dlpack(output, device="cpu"), numbers())


@pytest.mark.parametrize("major", [0, 2])
def test_an_unknown_major_version_is_refused(axpy, major):
    class Other(OnlyDLPack):
        def __dlpack__(self, **request):
            capsule = super().__dlpack__(**request)
            word(capsule, 0, ctypes.c_uint32).value = major
            return capsule

    with pytest.raises(InputError, match=rf"^x came as DLPack {major}\.\d; expected a version 1"):
        axpy("emu:sm_80")(Other(numbers()))


def test_a_capsule_that_was_used_is_refused(axpy):
    class Once(OnlyDLPack):
        capsule = numbers().__dlpack__(max_version=(1, 0))

        def __dlpack__(self, **request):
            return self.capsule

    taken = np.from_dlpack(Once(numbers()))
    with pytest.raises(InputError, match="expected a capsule that was not yet used"):
        axpy("emu:sm_80")(Once(taken))
