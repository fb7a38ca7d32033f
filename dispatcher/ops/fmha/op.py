"""The attention op."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.arguments import OPTIONAL, REQUIRED, SCALARS, infer_problem
from dispatcher.ops.common.attention.mod_indices import check_indices
from dispatcher.ops.common.attention.mods import mod_tensors
from dispatcher.ops.common.attention.options import TYPICAL_SIZES, fp8_cache_options, options
from dispatcher.ops.common.attention.problem import FmhaProblem
from dispatcher.ops.common.attention.sequences import lengths_of
from dispatcher.ops.common.attention.sizes import FmhaSizes
from dispatcher.ops.common.attention.work import count_work, even_lengths
from dispatcher.ops.common.kv_scales import SCALES
from dispatcher.ops.fmha.config import FmhaKernelConfig
from dispatcher.ops.fmha.problem import FmhaCall
from dispatcher.plugin import (
    DATA_TYPES,
    Architecture,
    Axis,
    Expected,
    Gradient,
    Mistake,
    Op,
    Option,
    Output,
    Sample,
    Scalar,
    Screen,
    Work,
    expect_tensor,
)


class FmhaOp(Op[FmhaKernelConfig, FmhaProblem]):
    name = "fmha"
    config_type = FmhaKernelConfig
    side_outputs = ("lse",)
    problem = staticmethod(infer_problem)
    check_values = staticmethod(check_indices)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: FmhaKernelConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return REQUIRED, (*OPTIONAL, *SCALES, *mod_tensors(config))

    def options(self) -> Iterable[Option]:
        return (*options(), *fp8_cache_options())

    def scalars(self, config: FmhaKernelConfig) -> Mapping[str, Scalar]:
        return SCALARS | SCALES

    def outputs(self, config: FmhaKernelConfig, problem: FmhaProblem) -> Mapping[str, Output]:
        outputs = {"out": Output(problem.o_shape(config.layout), config.dtype)}
        if config.lse:
            outputs["lse"] = Output(problem.lse_shape(), DATA_TYPES["fp32"])
        return outputs

    def symbolic_outputs(
        self, config: FmhaKernelConfig, arguments: Mapping[str, Any]
    ) -> Mapping[str, Output]:
        """From q alone, because `FmhaProblem` holds plain integers."""
        packed = "cu_seqlens_q" in arguments
        axes = "thd" if packed else config.layout
        shape = expect_tensor(arguments, "q", config.dtype, [*axes[:-1].upper(), config.hdim_q]).shape
        outputs = {"out": Output((*shape[:-1], config.hdim_v), config.dtype)}
        if config.lse:
            rows = tuple(shape[axes.index(axis)] for axis in ("ht" if packed else "bhs"))
            outputs["lse"] = Output(rows, DATA_TYPES["fp32"])
        return outputs

    def gradient(
        self, config: FmhaKernelConfig, given: Collection[str], wanted: Collection[str], deterministic: bool
    ) -> Gradient:
        if "block_table" in given or config.fp8_cache:
            cache = "an fp8" if config.fp8_cache else "a paged"
            raise InputError(
                f"{next(iter(wanted))} requires a gradient, which a call with {cache} cache does not give; "
                "detach it, or call under torch.no_grad()"
            )
        further = {f"{name}_grad": name in wanted for name in ("bias", "sinks")}
        shared = {name: value for name, value in config if name != "kv_data_type"}
        return Gradient(
            {**shared, "op": "fmha_bwd", "deterministic": deterministic, **further},
            incoming=("dout", "dlse") if config.lse else ("dout",),
            arguments=set(given) - {"num_splits"},
            gives=(*REQUIRED, *(name for name in ("bias", "sinks") if name in wanted)),
            outputs=("o", "lse"),
            forward=config.model_copy(update={"lse": True}),
        )

    def work(self, call: FmhaCall) -> Work:
        return count_work(call, even_lengths(call))

    def work_of_values(self, call: FmhaCall, inputs: Mapping[str, Any]) -> Work:
        return count_work(call, lengths_of(call, inputs))

    def expected(
        self, call: FmhaCall, inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterable[Expected]:
        from dispatcher.ops.common.attention.reference import expected

        return expected(call, inputs, sample)

    def axes(self, call: FmhaCall) -> Mapping[str, tuple[Axis, ...]]:
        from dispatcher.ops.fmha.mistakes import axes

        return axes(call)

    def mistakes(self, call: FmhaCall, inputs: Mapping[str, Any]) -> Iterable[Mistake]:
        from dispatcher.ops.fmha.mistakes import mistakes

        return mistakes(call, inputs)

    def screen(self, call: FmhaCall, arch: Architecture) -> Screen:
        from dispatcher.ops.fmha.screen import screen

        return screen(call)

    def sample_inputs(
        self, config: FmhaKernelConfig, rng: np.random.Generator, **sizes: Any
    ) -> dict[str, Any]:
        from dispatcher.ops.common.attention.samples import sample_inputs

        return sample_inputs(config, rng, sizes)

    def sizes_type(self, config: FmhaKernelConfig) -> type[FmhaSizes]:
        return FmhaSizes
