"""No kernel of the portable backward pass spills up to head size 128."""

import pytest

from dispatcher.plugin import get_architecture
from tests.backends.hip.toolchains import FIVE
from tests.ops.fmha_bwd.calls import EVERYTHING, OPERANDS, prepared
from tests.support import compile_cleanly

KINDS = {
    "plain": ({"data_type": "bf16"}, {}),
    "deterministic": ({"deterministic": True}, {}),
    "dropout": ({"dropout": True, "deterministic": True}, {}),
    "everything": (EVERYTHING | {"score_mod": None, "mask_mod": None}, OPERANDS),
    "float32": ({"data_type": "fp32"}, {}),
    "everything in float32": (EVERYTHING | {"data_type": "fp32"}, OPERANDS),
}


@pytest.mark.one_in(160, start=9)
@pytest.mark.parametrize("name", [*FIVE, "sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("hdim", [64, 128])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_spills(kind, hdim, name):
    fields, sizes = KINDS[kind]
    arch, fields = get_architecture(name), fields | {"hdim_q": hdim, "hdim_v": hdim}
    op, inputs = prepared(fields, sizes | {"seqlen_q": 8}, f"emu:{name}", arch.matrix)
    for kernel in op.kernels(arch, **inputs):
        compile_cleanly(kernel, arch)
