"""What a plugin builds with: kernels, their parameters, and plans."""

import struct
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher import CompileError, DispatcherError, InputError, UnsupportedError
from dispatcher.core.call.request import Tensors
from dispatcher.core.compile.program import launch_once
from dispatcher.core.contract.params import params_layout
from dispatcher.core.plugins.targets import get_device
from dispatcher.plugin import Kernel, PlanBuilder, TensorSpec, architecture_of_device, get_architecture
from tests.core.lab import Dense, kernel, numbers

SM_80 = get_architecture("sm_80")
PARAMS = {"a": "i32", "p": "float*", "b": "f32", "c": "i64[2]", "d": "Divisor", "m": "TensorMap", "e": "u32"}
VALUES = {"a": -1, "b": 0.5, "c": (2, 3), "d": 1, "e": True}


def packed(layout, values):
    block = bytearray(layout.size)
    for field in layout.fields:
        if field.name in values:
            field.write(block, values[field.name])
    return block


def test_parameters_lie_as_c_lays_them_out():
    layout = Kernel("k.cpp", "k", 32, PARAMS).layout
    assert [field.offset for field in layout.fields] == [0, 8, 16, 24, 40, 64, 192]
    assert packed(layout, VALUES) == struct.pack("<i12xf4x2qiII140xI60x", -1, 0.5, 2, 3, 1, 1, 0, 1)


@pytest.mark.parametrize(
    ("name", "value"), [("a", 2**31), ("a", 1.5), ("b", 1e39), ("c", (1,)), ("c", 1), ("d", 0), ("e", -1)]
)
def test_a_value_that_does_not_fit_is_named(name, value):
    with pytest.raises(UnsupportedError, match=f"^{name} = .* does not fit"):
        packed(Kernel("k.cpp", "k", 32, PARAMS).layout, {name: value})


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_divides_exactly(divisor, number):
    block = packed(params_layout(("d",), ("Divisor[1]",)), {"d": [np.int32(divisor)]})
    _, multiplier, shift = struct.unpack("<iII", block)
    assert ((number * multiplier >> 32) + number) >> shift == number // divisor


def test_constants_that_python_calls_equal_make_different_kernels():
    kernels = [kernel("f4", 32, constants={"k": value}) for value in (0, False, 0.0, -0.0)]
    assert len({one.key for one in kernels}) == len({one.source(SM_80).main for one in kernels}) == 4


def test_every_field_is_part_of_a_kernels_key(tmp_path):
    base = Kernel("a.cpp", "a", 32, {"n": "i32"}, {"k": 1})
    changes = [{"file": "b.cpp"}, {"entry": "b"}, {"headers": {"a.h": ""}}, {"include_dirs": (tmp_path,)}]
    changes += [{name: 64} for name in ("threads", "shared_bytes", "min_blocks", "cluster")]
    changes += [
        {"params": {"m": "i32"}},
        {"params": {"n": "u32"}},
        {"constants": {"j": 1}},
        {"constants": {"k": 2}},
    ]
    assert {name for change in changes for name in change} == {field.name for field in fields(Kernel)}
    assert len({replace(base, **change).key for change in [{}, {}, *changes]}) == 1 + len(changes)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": "absent.cpp"}, "needs 'absent.cpp', which is not in"),
        ({"file": "../copy.cpp"}, "name it from an include folder"),
        ({"params": {"n": "int"}}, "parameter n has type 'int'"),
        ({"constants": {"k": "1; int x"}}, "constant k is '1; int x'; expected a bool"),
    ],
)
def test_a_wrong_kernel(fields, message):
    with pytest.raises(CompileError, match=message):
        replace(Kernel("copy.cpp", "entry", 32, {}), **fields).source(SM_80)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda _: {"arguments": {}}, CompileError, "differ in: count, scale"),
        (lambda _: {"grid": (1, 65536, 1)}, UnsupportedError, "more than sm_80 can launch"),
        (lambda one: {"kernel": replace(one, shared_bytes=2**20)}, UnsupportedError, "of shared memory"),
    ],
)
def test_a_wrong_launch_is_refused_before_it_starts(axpy, change, error, message):
    class Wrong(Dense):
        def plan(self, call, arch):
            (launch,) = (plan := super().plan(call, arch)).launches
            return replace(plan, launches=(replace(launch, **change(launch.kernel)),))

    with pytest.raises(error, match=message):
        axpy("emu:sm_80", Wrong())(numbers())


@given(st.data(), st.lists(st.integers(0, 4), max_size=5))
def test_copies_between_any_two_views(data, shape):
    def view():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
        extents = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        whole = np.zeros(extents, np.float32)
        return whole, whole[*(slice(None, None, step) for step in steps), ...].transpose(np.argsort(order))

    (_, source), (whole, target), builder = view(), view(), PlanBuilder()
    source[...] = 1 + np.arange(source.size).reshape(shape)
    specs = Tensors(["source", "target"], [source, target]).described
    builder.copy(*specs.values())
    buffers = {
        "source": (source.ctypes.data, specs["source"]),
        "target": (target.ctypes.data, specs["target"]),
    }
    launch_once(builder.build(), get_device("emu:sm_80"), buffers, 0)
    assert np.array_equal(target, source) and np.count_nonzero(whole) == source.size


@pytest.mark.parametrize(("shape", "dtype"), [((3, 6), "f2"), ((3, 5), "f4")])
def test_a_copy_to_another_shape_or_type_is_refused(shape, dtype):
    builder = PlanBuilder()
    with pytest.raises(DispatcherError, match=r"copies a float16 tensor of shape \(3, 5\) to"):
        builder.copy(builder.scratch((3, 5), np.dtype("f2")), builder.scratch(shape, np.dtype(dtype)))


def test_scratch_views_are_aligned_and_apart():
    builder = PlanBuilder()
    first, second = (builder.scratch((3, 5), np.dtype("f2"), aligned_rows=rows) for rows in (False, True))
    assert first.is_dense and second.has_aligned_rows() and second.strides == (8, 1)
    assert (first.offset, second.offset, builder.build().scratch_bytes) == (0, 256, 512)
    assert not replace(TensorSpec.dense("x", (3, 8), first.dtype), misalignment=2).has_aligned_rows()


def test_a_future_nvidia_gpu_gets_modest_limits_and_no_other_name_does():
    future = architecture_of_device("sm_130")
    assert (future.name, future.generation, future.features) == ("sm_130", 130, {"async_copy"})
    for name in ("sm_70", "gfx906"):
        with pytest.raises(InputError, match=f"{name}. is an architecture that is not supported"):
            architecture_of_device(name)
