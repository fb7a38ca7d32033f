"""The arguments of a backward call, and the function that it computes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from dispatcher.errors import InputError
from dispatcher.ops.reduce import problem as forward
from dispatcher.ops.reduce.backward.config import ReduceBackwardConfig
from dispatcher.ops.reduce.config import traced
from dispatcher.ops.reduce.problem import ReduceProblem
from dispatcher.plugin import DATA_TYPES, Call, expect_tensor
from dispatcher.tracing.row import RowFunction

BackwardCall: TypeAlias = Call[ReduceBackwardConfig, ReduceProblem]

GROUP_ROWS = 32
"""How many rows one thread adds up, and at least how many threads then share those sums."""


def output_name(parameter: str) -> str:
    return f"grad_{parameter}"


def infer_problem(config: ReduceBackwardConfig, arguments: Mapping[str, Any]) -> ReduceProblem:
    """That of the forward call."""
    problem = forward.infer_problem(config, arguments)
    for seed, varies in problem.seeds.items():
        expect_tensor(arguments, seed, DATA_TYPES[config.data_type], problem.output_shape(varies))
    if not problem.length and not all(problem.per_element) and set(config.names) & set(problem.scalars):
        raise InputError("the rows are empty; expected at least one element for the gradient of a scalar")
    derivative(config, problem)
    return problem


def derivative(config: ReduceBackwardConfig, problem: ReduceProblem) -> RowFunction:
    """Gives one row's share in each wanted gradient. Its last parameters are the seeds."""
    return _derivative(traced(config), tuple(problem.seeds), config.names, problem.tensors + problem.vectors)


_derivative = lru_cache(maxsize=256)(RowFunction.gradients)
