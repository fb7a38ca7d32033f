"""Host tensors of each library."""

import copy
import gc
import pickle
import sys
import weakref
from types import ModuleType

import ml_dtypes
import numpy as np
import pytest
import torch

from dispatcher import InputError
from dispatcher.core.tensors import framework_of
from tests.core.lab import Axpy, OnlyDLPack, numbers
from tests.support import to_host

EMU = "emu:sm_80"
KINDS = {"numpy": np.asarray, "torch": torch.from_numpy, "dlpack": OnlyDLPack}


@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_the_output_is_of_the_first_inputs_kind(axpy, first, second):
    x, y, add = KINDS[first](numbers().T), KINDS[second](numbers(10, 6)), axpy(EMU)
    for output in (add.run(x, y, scale=2.0).output, add(x, y, scale=2.0)):
        assert first == "dlpack" or type(output) is type(x)
        assert np.array_equal(np.from_dlpack(output), 2 * numbers().T + numbers(10, 6))
    assert np.array_equal(to_host(x), numbers().T)


def test_fp8_arrives_from_pytorch_and_through_dlpack():
    tensor = torch.tensor([0.5, -448.0]).to(torch.float8_e4m3fn)
    for array in (to_host(tensor), to_host(OnlyDLPack(tensor))):
        assert array.dtype == ml_dtypes.float8_e4m3fn and array.tolist() == [0.5, -448.0]


@pytest.mark.parametrize("kind", KINDS)
def test_bf16(axpy, kind):
    tensor = torch.from_numpy(numbers()).bfloat16()
    x = {"numpy": numbers(dtype=ml_dtypes.bfloat16), "torch": tensor, "dlpack": OnlyDLPack(tensor)}[kind]
    output = axpy(EMU, data_type="bf16").run(x, scale=2.0).output
    assert to_host(output).dtype == ml_dtypes.bfloat16 and np.array_equal(to_host(output), 2 * numbers())
    assert kind == "numpy" or torch.equal(torch.from_dlpack(output), 2 * tensor)


def test_a_library_with_from_dlpack_gets_its_own_kind(axpy):
    class Standard(OnlyDLPack):
        def __array_namespace__(self):
            return np

    assert type(axpy(EMU)(Standard(numbers()))) is np.ndarray


def test_a_producer_from_before_dlpack_1(axpy):
    class Old(OnlyDLPack):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=stream)

    assert np.array_equal(to_host(axpy(EMU)(Old(numbers()))), numbers())


def test_a_dlpack_output_outlives_its_wrapper(axpy):
    output = axpy(EMU)(OnlyDLPack(numbers()))
    taken = np.from_dlpack(output)
    del output
    gc.collect()
    others = [np.full((6, 10), -1, np.float32) for _ in range(20)]
    assert np.array_equal(taken, numbers()) and others


def test_a_field_of_a_packed_record_is_read_through_a_copy(axpy):
    records = np.zeros((6, 10), [("flag", "u1"), ("x", "f4")])
    records["x"] = numbers()
    assert np.array_equal(axpy(EMU)(records["x"]), numbers())


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_tensor(axpy, kind):
    result = axpy(EMU).run(KINDS[kind](numbers(0)))
    assert np.from_dlpack(result.output).shape == (0, 10) and result.check.coverage == 1


def test_the_op_walks_no_axis_of_an_empty_call(axpy, monkeypatch):
    for method in ("expected", "work", "work_of_values"):
        monkeypatch.setattr(Axpy, method, None)
    add, x = axpy(EMU), np.zeros((2**24, 0), np.float32)
    assert add(x).shape == add.reference(x).shape == add.run(x).output.shape == x.shape
    assert add.verify(x, x, check="sample").passed


def freed():
    tensor = torch.zeros(6, 10)
    tensor.untyped_storage().resize_(0)
    return tensor


class Elsewhere(OnlyDLPack):
    def __dlpack_device__(self):
        return 4, 0


REFUSED = {
    r"is list \[\[1.0\]\]; expected a tensor": lambda: [[1.0]],
    "has dtype float64; expected float32": lambda: numbers(dtype=np.float64),
    "has dtype >f4; expected float32": lambda: numbers(dtype=">f4"),
    "has dtype object": lambda: numbers(dtype=object),
    r"has shape \(10, 6\); expected \[6, 10\]": lambda: numbers(10, 6),
    "is a masked array": lambda: np.ma.array(numbers()),
    "requires a gradient": lambda: torch.zeros(6, 10, requires_grad=True),
    "is a lazily negated view": lambda: torch.zeros(6, 10, dtype=torch.cfloat).conj().imag,
    "has dtype torch.complex64": lambda: torch.zeros(6, 10, dtype=torch.cfloat),
    "is on meta": lambda: torch.zeros(6, 10, device="meta"),
    "has no strided memory": lambda: torch.zeros(6, 10).to_sparse(),
    "has no memory of its own": freed,
    "starts at address 0x[0-9a-f]+; expected a multiple of 4": lambda: torch.frombuffer(
        bytearray(241), dtype=torch.float32, offset=1
    ).view(6, 10),
    "has the DLPack type code 5": lambda: OnlyDLPack(numbers(dtype=np.complex64)),
    "cannot be taken through DLPack: .*grad": lambda: OnlyDLPack(torch.zeros(6, 10, requires_grad=True)),
    "cannot be taken through DLPack: no backend serves": lambda: Elsewhere(numbers()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_tensor_that_no_kernel_can_take_is_named(axpy, message):
    add = axpy(EMU)
    for kind in KINDS.values():  # What an earlier call left behind must not let it through.
        add(numbers(), kind(numbers()))
    for call in (add, add.run):
        with pytest.raises(InputError, match=f"^y {message}") as caught:
            call(numbers(), REFUSED[message]())
        assert not isinstance(caught.value.__context__, KeyError)


def test_a_parameter_works_without_gradients_only(axpy):
    add, x = axpy(EMU), torch.nn.Parameter(torch.from_numpy(numbers()))
    with torch.no_grad():
        assert torch.equal(add(x), x)
    with pytest.raises(InputError, match="requires a gradient"):
        add(x)


@pytest.mark.parametrize("zero", [0.0, np.float64(0), np.float32(0)])
def test_the_sign_of_a_zero_operand_reaches_the_kernel(axpy, zero):
    add, x = axpy(EMU), np.ones((1, 1), np.float32)
    assert [np.signbit(add(x, scale=scale)).item() for scale in (zero, -zero, zero)] == [False, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_dispatcher_keeps_no_tensor_alive(axpy, kind):
    add, x, out = axpy(EMU), numbers().copy(), numbers().copy()
    add(KINDS[kind](x), out=KINDS[kind](out))
    add.run(KINDS[kind](x))
    alive = [weakref.ref(x), weakref.ref(out)]
    del x, out
    assert [ref() for ref in alive] == [None, None]


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_weight_is_a_snapshot(axpy, kind):
    add, weight = axpy(EMU), numbers().copy()
    packed = add.pack(KINDS[kind](weight))
    weight[...] = 0
    for twin in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), add.pack(packed)):
        assert np.array_equal(axpy("emu:gfx942").run(twin).output, numbers())


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_library_that_another_thread_is_still_importing(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, ModuleType(library))
    assert framework_of(type("Unseen", (), {})) is None
