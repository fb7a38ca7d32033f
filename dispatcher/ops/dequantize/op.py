"""The lookup as the core sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dispatcher.ops.common.diagnosis import COLUMN, ROW
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.mistakes import misreadings
from dispatcher.ops.common.quantized.op import QuantizedOp
from dispatcher.ops.common.quantized.samples import random_blocks
from dispatcher.ops.dequantize import reference
from dispatcher.ops.dequantize.config import DequantizeConfig
from dispatcher.ops.dequantize.problem import DequantizeCall, DequantizeProblem, infer_problem
from dispatcher.ops.dequantize.sizes import sizes_type
from dispatcher.plugin import DATA_TYPES, Axis, Mistake, Option, Output, Work, expect_within


class DequantizeOp(QuantizedOp[DequantizeConfig, DequantizeProblem]):
    name = "dequantize"
    config_type = DequantizeConfig
    problem = staticmethod(infer_problem)
    expected = staticmethod(reference.expected)
    sizes_type = staticmethod(sizes_type)

    def parameters(self, config: DequantizeConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("weight", "indices"), ()

    def outputs(self, config: DequantizeConfig, problem: DequantizeProblem) -> Mapping[str, Output]:
        return {"rows": Output((*problem.chosen, problem.length), DATA_TYPES[config.data_type])}

    def work(self, call: DequantizeCall) -> Work:
        rows = call.outputs["rows"]
        nbytes = FORMATS[call.config.weight_format].row_bytes(rows.size) + rows.nbytes
        return Work(2 * rows.size, nbytes, values=rows.size, held=call.problem.length)

    def check_values(self, call: DequantizeCall, inputs: Mapping[str, Any]) -> None:
        expect_within("indices", inputs["indices"], 0, call.problem.rows - 1, "the rows of weight")

    def sample_inputs(
        self, config: DequantizeConfig, rng: np.random.Generator, **sizes: Any
    ) -> dict[str, Any]:
        read = sizes_type(config).read(config, sizes)
        weight = random_blocks(FORMATS[config.weight_format], rng, read.n, read.k)
        indices = rng.integers(0, read.n, read.m).astype(read.index_type)
        indices[:1] = read.n - 1
        return {"weight": weight, "indices": indices}

    def options(self) -> Iterator[Option]:
        yield Option(
            "bf16 beyond fp16's range", {"data_type": "bf16", "weight_format": "q4_0"}, operands=_enlarged
        )
        yield Option("indices of int32", sizes={"index_type": "int32"})
        yield Option(
            "indices of two axes", operands=lambda given: {"indices": given["indices"].reshape(3, -1)}
        )

    def axes(self, call: DequantizeCall) -> Mapping[str, Sequence[Axis]]:
        return {"rows": (ROW, COLUMN)} if len(call.problem.chosen) == 1 else {}

    def mistakes(self, call: DequantizeCall, inputs: Mapping[str, Any]) -> Iterator[Mistake]:
        for description, format in misreadings(FORMATS[call.config.weight_format]):
            yield Mistake(description, expected=partial(reference.expected, format=format))


def _enlarged(given: Mapping[str, Any]) -> dict[str, Any]:
    """The first scale of each row of q4_0 becomes about 2^15."""
    weight = given["weight"].copy()
    weight[:, 1] = 0x78
    return {"weight": weight}
