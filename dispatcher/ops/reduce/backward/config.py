"""What is compiled into the kernels of a row function's gradients."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import model_validator

from dispatcher.ops.reduce.config import RowConfig, traced
from dispatcher.ops.reduce.problem import seeds_of
from dispatcher.plugin import nearest


class ReduceBackwardConfig(RowConfig):
    """The gradients of a `ReduceConfig`'s call, given those of its outputs."""

    op: Literal["reduce_bwd"] = "reduce_bwd"
    wanted: tuple[str, ...] | None = None
    """The parameters whose gradients it gives, in this order. By default, all of them."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.wanted or traced(self).parameters

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        parameters = traced(self).parameters
        for seed in set(seeds_of(self)).intersection(parameters):
            raise ValueError(f"the function has a parameter {seed!r}, as its backward pass has; rename it")
        if self.wanted == () or len(set(self.names)) < len(self.names):
            raise ValueError(f"wanted is {self.wanted}; expected some of {', '.join(parameters)}, once each")
        for name in self.names:
            if name not in parameters:
                raise ValueError(f"wanted has {name!r}, which is no parameter{nearest(name, parameters)}")
        return self
