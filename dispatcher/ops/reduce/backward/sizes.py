"""The forward pass's sizes, for a call that also has the gradient of its output."""

from typing import Any

import numpy as np

from dispatcher.ops.reduce.config import RowConfig
from dispatcher.ops.reduce.problem import SEED, infer_problem
from dispatcher.ops.reduce.sizes import NormSizes, ReduceSizes
from dispatcher.ops.reduce.sizes import sizes_type as forward_sizes_type
from dispatcher.plugin import DATA_TYPES, TensorSpec


class BackwardSizes(ReduceSizes):
    def outline(self, config: RowConfig, rng: np.random.Generator) -> dict[str, Any]:
        outline = super().outline(config, rng)
        shape = infer_problem(config, outline).output_shape
        return {SEED: TensorSpec.dense(SEED, shape, DATA_TYPES[config.data_type]), **outline}


class NormBackwardSizes(BackwardSizes, NormSizes):
    pass


def sizes_type(config: RowConfig) -> type[BackwardSizes]:
    return NormBackwardSizes if forward_sizes_type(config) is NormSizes else BackwardSizes
