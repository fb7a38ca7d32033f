"""The op that appends to a KV cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dispatcher.ops.common.kv_scales import SCALES
from dispatcher.ops.kv_append import mistakes, places, reference, samples, screen
from dispatcher.ops.kv_append.config import KvAppendConfig
from dispatcher.ops.kv_append.options import TYPICAL_SIZES, options
from dispatcher.ops.kv_append.problem import (
    ARGUMENTS,
    OUTPUTS,
    AppendCall,
    AppendProblem,
    arranged,
    infer_problem,
)
from dispatcher.ops.kv_append.sizes import AppendSizes
from dispatcher.plugin import Op, Output, Scalar, Work

_SCALARS = dict.fromkeys(SCALES, Scalar(*places.SCALE_RANGE, or_axes=True))


class KvAppendOp(Op[KvAppendConfig, AppendProblem]):
    name = "kv_append"
    config_type = KvAppendConfig
    problem = staticmethod(infer_problem)
    check_values = staticmethod(places.check_values)
    expected = staticmethod(reference.expected)
    axes = staticmethod(mistakes.axes)
    mistakes = staticmethod(mistakes.mistakes)
    screen = staticmethod(screen.screen)
    sample_inputs = staticmethod(samples.sample_inputs)
    options = staticmethod(options)
    typical_sizes = TYPICAL_SIZES

    def parameters(self, config: KvAppendConfig) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """`q` comes first and may be None, so `problem` asks for the others."""
        return (), ARGUMENTS

    def scalars(self, config: KvAppendConfig) -> Mapping[str, Scalar]:
        return _SCALARS

    def outputs(self, config: KvAppendConfig, problem: AppendProblem) -> Mapping[str, Output]:
        outputs = {}
        for name, heads in problem.heads.items():
            rows = (problem.batch, problem.seqlen) if name == "q" else (problem.pages, problem.page_size)
            shape = arranged(problem.axes_of(name), *rows, heads, config.columns(name))
            if name == "q":
                outputs[OUTPUTS[name]] = Output(shape, config.dtype, "q" if problem.inplace else None)
            else:
                outputs[OUTPUTS[name]] = Output(shape, config.kv_dtype, f"{name}_cache")
        return outputs

    def overwrites(self, config: KvAppendConfig, given: Collection[str]) -> tuple[str | None, ...]:
        caches = ("k_cache", "v_cache")
        return ("q" if "inplace" in given else None, *caches) if "q" in given else caches

    def tuning_sizes(self, call: AppendCall) -> Mapping[str, int | str]:
        return {"tokens": call.problem.tokens, **call.problem.heads}

    def work(self, call: AppendCall) -> Work:
        config, problem = call.config, call.problem
        new = {name: call.arguments[name].size for name in problem.heads}
        nbytes = sum(
            size * (config.dtype.itemsize + call.outputs[OUTPUTS[name]].dtype.itemsize)
            for name, size in new.items()
        )
        flops = 6 * problem.tokens * config.pairs * (problem.heads.get("q", 0) + problem.heads["k"])
        # The check holds both caches against their old values, with two bytes of notes on each element.
        cached = call.arguments["k_cache"].size + call.arguments["v_cache"].size
        held = cached * (2 * config.kv_dtype.itemsize + 2)
        return Work(flops, nbytes, working_bytes=held, values=2 * sum(new.values()) + cached)

    def sizes_type(self, config: KvAppendConfig) -> type[AppendSizes]:
        return AppendSizes
