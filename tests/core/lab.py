"""An op that is just big enough to reach every path of the core, and compiles in a moment."""

import math
from typing import Literal

import numpy as np

from dispatcher.plugin import (
    DATA_TYPES,
    Expected,
    Kernel,
    Op,
    OpConfig,
    Output,
    PlanBuilder,
    Variant,
    Work,
    copy_kernel,
    expect_number,
    expect_tensor,
    hookimpl,
    rounding_bound,
)

LARGE = 4096
"""From this many elements up, another kernel runs."""

SOURCE = """
KD_KERNEL(axpy) {
  using namespace kd;
  for (i64 i = i64(block_x()) * kThreads + thread_id(); i < p.count; i += i64(grid_x()) * kThreads) {
    if (i == p.skipped) continue;
    const float scaled = p.scale * to_float(p.x[i]);
    if (p.scaled) p.scaled[i] = from_float<Element>(scaled);
    p.sum[i] = from_float<Element>(p.y ? scaled + to_float(p.y[i]) : scaled);
  }
}
"""


class AxpyConfig(OpConfig):
    op: Literal["axpy"] = "axpy"
    data_type: Literal["bf16", "fp32"] = "fp32"
    scaled: bool = False


class Axpy(Op):
    """`scale * x + y`, with `scale * x` as a side output."""

    name = "axpy"
    config_type = AxpyConfig
    side_outputs = ("scaled",)

    def parameters(self, config):
        return ("x",), ("y", "scale", "inplace")

    def problem(self, config, arguments):
        x = expect_tensor(arguments, "x", DATA_TYPES[config.data_type], ["rows", "columns"])
        if "y" in arguments:
            expect_tensor(arguments, "y", x.dtype, x.shape)
        scale = expect_number(arguments, "scale") if "scale" in arguments else 1.0
        return x, scale, arguments.get("inplace")

    def outputs(self, config, problem):
        x, _, inplace = problem
        side = {"scaled": Output(x.shape, x.dtype)} if config.scaled else {}
        return {"sum": Output(x.shape, x.dtype, "x" if inplace else None), **side}

    def overwrites(self, config, given):
        return ("x", None)[: 1 + config.scaled] if "inplace" in given else ()

    def work(self, call):
        x = call.problem[0]
        return Work(2 * x.size, 3 * x.nbytes, reference_seconds=x.size * 1e-5)

    def expected(self, call, inputs, sample):
        x, scale, _ = call.problem
        for name in call.outputs:
            rows = sample.rows(x.shape[0], include=sample.suspects[name][:, 0]) if sample else slice(None)
            scaled = scale * inputs["x"][rows].astype(np.float64)
            value = (
                scaled + inputs["y"][rows].astype(np.float64) if name == "sum" and "y" in inputs else scaled
            )
            error = (abs(scaled) + abs(value)) * 2.0**-23
            yield Expected(name, (rows,), value, rounding_bound(value, error, x.dtype))

    def sample_inputs(self, config, rng, rows=3, columns=5):
        return {"x": rng.standard_normal((rows, columns)).astype(DATA_TYPES[config.data_type])}

    def pack(self, config, weight, arch):
        return weight, "as-it-is"

    def unpack(self, config, packed, tag):
        return packed


class Dense(Variant):
    """Takes any other view through scratch memory. With `skipped`, it leaves that element unwritten."""

    op = "axpy"

    def __init__(self, name="dense", rank=1, vendor=None, skipped=-1):
        self.name, self._rank, self._vendor, self._skipped = name, rank, vendor, skipped

    def refusal(self, call, arch):
        return None if self._vendor in (None, arch.vendor) else f"it needs {self._vendor}"

    def rank(self, call, arch):
        return self._rank

    def kernels(self, call, arch):
        dtype = call.problem[0].dtype
        return [kernel(dtype, 64), kernel(dtype, 256), copy_kernel(dtype.itemsize)]

    def plan(self, call, arch):
        (x, scale, _), builder = call.problem, PlanBuilder()
        arguments = {"y": None, "scaled": None, "scale": scale, "count": x.size, "skipped": self._skipped}
        for name in sorted(call.arguments.keys() & {"x", "y"}):
            tensor = call.arguments[name]
            arguments[name] = tensor if tensor.is_dense else builder.staged_input(tensor)
        for name, tensor in call.outputs.items():
            arguments[name] = tensor if tensor.is_dense else builder.staged_output(tensor)
        threads = 64 if x.size < LARGE else 256
        builder.launch(kernel(x.dtype, threads), min(math.ceil(x.size / threads), arch.units), arguments)
        return builder.build(threads=threads)


def kernel(dtype, threads, **options):
    params = {"x": "const Element*", "y": "const Element*", "sum": "Element*", "scaled": "Element*"}
    params |= {"scale": "f32", "count": "i64", "skipped": "i64"}
    fields = {"constants": {"Element": np.dtype(dtype)}, "headers": {"axpy.cpp": SOURCE}} | options
    return Kernel("axpy.cpp", "axpy", threads, params, **fields)


def numbers(rows=6, columns=10, dtype=np.float32):
    """Small integers, so that sums and doubles are exact in every type."""
    return (np.arange(rows * columns).reshape(rows, columns) % 61).astype(dtype)


class OnlyDLPack:
    """A tensor of a library that we do not know."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **request):
        return self._tensor.__dlpack__(**request)


@hookimpl
def dispatcher_ops():
    return [Axpy()]


@hookimpl
def dispatcher_variants():
    return [Dense(), Dense("slow", rank=0), Dense("elsewhere", rank=9, vendor="nobody")]
