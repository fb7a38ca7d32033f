"""The sweeps of RoPE, GEMV and reduce time what they say, and today's choice is in each race."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dispatcher.bench.rows import gemm, gemv, reduce, rope
from dispatcher.core.call.routing import Router
from dispatcher.core.plugins.registry import registry
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.packing import Packing
from dispatcher.plugin import Call, TensorSpec, get_architecture


def call_of(row):
    """With no memory behind its tensors."""
    with torch.device("meta"):
        arguments = row.inputs()
    for name, value in arguments.items():
        if torch.is_tensor(value):
            dtype = np.dtype(str(value.dtype).removeprefix("torch."))
            arguments[name] = TensorSpec.dense(name, value.shape, dtype)
    config = row.ours.config
    if row.ours.pack:
        weight = arguments["weight"]
        packing = Packing(FORMATS[config.weight_format], weight.shape[0], arguments["x"].shape[-1])
        arguments["weight"] = replace(
            TensorSpec.dense("weight", packing.shape, weight.dtype), packing=str(packing)
        )
    op = registry().op(config.op)
    problem = op.problem(config, arguments)
    outputs = op.outputs(config, problem).items()
    specs = {name: TensorSpec.dense(name, output.shape, output.dtype) for name, output in outputs}
    return Call(config, problem, arguments, specs)


def launches(variant, call, arch):
    plan = variant.plan(call, arch)
    assert all(launch.kernel.shared_bytes <= arch.shared_per_block for launch in plan.launches)
    return tuple((launch.kernel.key, launch.grid) for launch in plan.launches)


@pytest.mark.parametrize(
    ("module", "arch_name"),
    [
        (rope, "sm_90"),
        (gemv, "sm_90"),
        (gemm, "sm_90"),
        (gemm, "gfx942"),
        *((reduce, name) for name in ("sm_90", "sm_86", "gfx942")),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_candidates_differ_and_one_is_what_runs_today(module, arch_name):
    arch = get_architecture(arch_name)
    for sweep in module.sweeps(arch):
        assert sweep.rows, sweep.key
        for call in map(call_of, sweep.rows):
            planned = {launches(candidate, call, arch) for candidate in sweep.candidates.values()}
            assert len(planned) == len(sweep.candidates), sweep.key
            today, _ = Router(call.config.op).route(call, arch)
            assert launches(today, call, arch) in planned, sweep.key
        assert sweep.current in sweep.candidates
