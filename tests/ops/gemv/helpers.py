"""What the GEMV tests share."""

import numpy as np
import pytest

from dispatcher import GemvConfig, setup_dispatcher
from dispatcher.ops.common.quantized.formats import FORMATS
from tests.support import on_target, to_host

# tests/ops/test_formats.py has the others too.
GGUF_FORMATS = ["q4_0", "q4_1", "q8_0", "q4_k", "q6_k"]
# Every way through the kernels: "int8" has a floating-point x, and "dot" an 8-bit one.
KINDS = [*GGUF_FORMATS, "int8", "dot"]


def dequantize(weight, name):
    gguf = pytest.importorskip("gguf")
    return gguf.dequantize(weight, gguf.GGMLQuantizationType[name.upper()])


class Gemv:
    def __init__(self, kind, target, data_type="bf16", variant=None):
        self.kind, self.target = kind, target
        config = GemvConfig(weight_format="int8" if kind == "dot" else kind, data_type=data_type)
        self.dispatcher = setup_dispatcher(config, target, variant)
        self.block = FORMATS[config.weight_format].block_length

    def inputs(self, seed=0, **sizes):
        if self.kind == "int8":
            sizes["x_type"] = "float"
        return self.dispatcher.op.sample_inputs(self.dispatcher.config, np.random.default_rng(seed), **sizes)

    def run(self, inputs, packed=False, check="full"):
        """The checked output, on the host."""
        placed = {name: on_target(value, self.target) for name, value in inputs.items()}
        if packed:
            placed["weight"] = self.dispatcher.pack(placed["weight"])
        result = self.dispatcher.run(**placed, check=check)
        assert result.check.passed
        return to_host(result.output)
