"""The forward pass's sizes, for a call that also has the gradients of its outputs."""

from typing import Any

import numpy as np

from dispatcher.ops.reduce.config import RowConfig
from dispatcher.ops.reduce.problem import infer_problem
from dispatcher.ops.reduce.sizes import NormSizes, ReduceSizes
from dispatcher.ops.reduce.sizes import sizes_type as forward_sizes_type
from dispatcher.plugin import DATA_TYPES, TensorSpec


class BackwardSizes(ReduceSizes):
    def outline(self, config: RowConfig, rng: np.random.Generator) -> dict[str, Any]:
        outline = super().outline(config, rng)
        problem, dtype = infer_problem(config, outline), DATA_TYPES[config.data_type]
        shapes = {seed: problem.output_shape(varies) for seed, varies in problem.seeds.items()}
        return {seed: TensorSpec.dense(seed, shape, dtype) for seed, shape in shapes.items()} | outline


class NormBackwardSizes(BackwardSizes, NormSizes):
    pass


def sizes_type(config: RowConfig) -> type[BackwardSizes]:
    return NormBackwardSizes if forward_sizes_type(config) is NormSizes else BackwardSizes
