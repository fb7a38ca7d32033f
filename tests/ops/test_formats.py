"""Every GGUF format, through every kernel that decodes one, against `gguf`."""

import numpy as np
import pytest

from dispatcher import DequantizeConfig, setup_dispatcher
from dispatcher.core.compile.program import launch_once
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.common.quantized.formats import FORMATS, GGUF_FORMATS
from dispatcher.plugin import TensorSpec, get_architecture
from tests.conftest import GPU
from tests.ops.gemv.helpers import Gemv, dequantize
from tests.support import compiler_or_skip, on_target, shifted, to_host

EMULATED = ["emu:sm_80", "emu:gfx942", "isa:gfx942", "isa:gfx1201"]
# The usual run has each of these formats on one target.
USUAL = {"q5_1": "emu:sm_80", "q3_k": "emu:gfx942", "mxfp4": "isa:gfx942"}
CASES = [
    pytest.param(name, where, marks=[pytest.mark.sweep] * (USUAL.get(name) != where))
    for name in GGUF_FORMATS
    for where in EMULATED
] + [pytest.param(name, *GPU.values, marks=GPU.marks) for name in GGUF_FORMATS]


def weights(name, where):
    """Odd counts of rows: of one block, and of more than a unit."""
    if where.startswith("isa"):
        compiler_or_skip(get_architecture(where.partition(":")[2]))
    block = FORMATS[name].block_length
    return [Gemv(name, where).inputs(n=n, k=k)["weight"] for n, k in ((3, block), (19, 256 + block))]


@pytest.mark.parametrize(("name", "where"), CASES)
def test_rows_are_those_of_gguf_to_the_bit(name, where):
    lookup = setup_dispatcher(DequantizeConfig(weight_format=name, data_type="fp32"), where)
    for weight in weights(name, where):
        indices = on_target(np.arange(len(weight)), where)
        for table in (on_target(weight, where), lookup.pack(weight)):
            assert np.array_equal(to_host(lookup.run(table, indices).output), dequantize(weight, name))


@pytest.mark.parametrize(("name", "where"), CASES)
def test_products_are_those_of_gguf(name, where):
    gemv = Gemv(name, where, "fp32")
    for weight in weights(name, where):
        truth = dequantize(weight, name).astype(np.float64)
        x = np.random.default_rng(0).standard_normal((3, truth.shape[1]), np.float32)
        for packed in (False, True):
            np.testing.assert_allclose(gemv.run({"weight": weight, "x": x}, packed), x @ truth.T, atol=1e-5)


@pytest.mark.parametrize(("name", "where"), CASES)
def test_the_kernel_packs_as_the_host_does(name, where):
    gemv = Gemv(name, where).dispatcher
    for weight in weights(name, where):
        want, tag = gemv.op.pack(gemv.config, weight, None)
        for view in (shifted(weight), np.asfortranarray(weight)):
            if where == GPU.values[0]:
                got = [to_host(gemv.pack(each).data) for each in (view, on_target(view, where))]
            else:  # `pack` leaves an emulator's work to NumPy.
                device, got = get_device(where), [np.full_like(want, 77)]
                spec = TensorSpec("weight", view.shape, view.strides, view.dtype)
                plan, packed = gemv.op.plan_packing(gemv.config, spec, device.arch)
                buffers = {"weight": (view.ctypes.data, spec), packed.buffer: (got[0].ctypes.data, packed)}
                launch_once(plan, device, buffers, 0)
                assert packed.packing == tag
            assert all(np.array_equal(each, want) for each in got)
