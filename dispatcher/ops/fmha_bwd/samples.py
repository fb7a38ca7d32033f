"""Inputs that expose faults: those of the forward pass, its results in float64, and random gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dispatcher.ops.common.attention import samples as forward
from dispatcher.ops.common.attention.arguments import infer_problem
from dispatcher.ops.common.attention.reference import expected
from dispatcher.ops.fmha_bwd.config import FmhaBackwardConfig
from dispatcher.ops.fmha_bwd.sizes import BackwardSizes
from dispatcher.plugin import DATA_TYPES, Array, Call, TensorSpec


def sample_inputs(
    config: FmhaBackwardConfig,
    rng: np.random.Generator,
    given: Mapping[str, Any],
    results: Callable[..., dict[str, Array]] | None = None,
) -> dict[str, Any]:
    """`results` takes the place of `forward_results`."""
    sizes = BackwardSizes.read(config, given)
    inputs = forward.sample_inputs(config, rng, sizes.forward(config))
    inputs |= (results or forward_results)(config, inputs)
    dlse = {"dlse": forward.uniform(rng, inputs["lse"].shape, DATA_TYPES["fp32"])} if sizes.dlse else {}
    return {"dout": forward.uniform(rng, inputs["o"].shape, config.dtype)} | inputs | dlse


def forward_results(config: FmhaBackwardConfig, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """`o` and `lse`."""
    arguments = TensorSpec.in_place_of_arrays(inputs)
    problem = infer_problem(config, arguments)
    results = {
        "out": np.empty(problem.o_shape(config.layout), config.dtype),
        "lse": np.empty(problem.lse_shape(), np.float32),
    }
    outputs = TensorSpec.in_place_of_arrays(results)
    for part in expected(
        Call(config.model_copy(update={"lse": True}), problem, arguments, outputs), inputs, None
    ):
        results[part.output][part.index] = part.value
    return {"o": results["out"], "lse": results["lse"]}
