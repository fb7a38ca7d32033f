"""A target and a variant, under which a test of the kernels runs."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import Phase, settings

from dispatcher import FmhaKernelConfig, setup_dispatcher
from dispatcher.core.plugins.targets import get_device
from dispatcher.ops.fmha.variants.hopper import HopperVariant
from dispatcher.ops.fmha.variants.portable import PortableVariant
from tests.conftest import BOTH_VENDORS, GPU
from tests.support import on_target, to_host


class OnOneUnit(PortableVariant):
    """Plans as if any call filled the GPU. Otherwise all small inputs would get the decode kernel."""

    def plan(self, call, arch):
        return super().plan(call, replace(arch, units=1))


class NeverIdle(HopperVariant):
    """The same for `wgmma`, which still runs on all multiprocessors."""

    def suits_decode(self, operands, arch, prefill):
        return super().suits_decode(operands, replace(arch, units=1), prefill)


@dataclass(frozen=True)
class Engine:
    target: str
    variant: str | None = None
    """None is the portable one."""

    def __str__(self):
        return f"{self.target}-{self.variant or 'portable'}"

    @property
    def emulated(self):
        return self.target.startswith("emu")

    @property
    def portable(self):
        return OnOneUnit(get_device(self.target).arch.matrix)

    @property
    def wgmma(self):
        return NeverIdle()

    def setup(self, **fields):
        """The defaults are those of most tests, so that few distinct kernels are compiled."""
        config = FmhaKernelConfig(**{"hdim_q": 64, "lse": True} | fields)
        return setup_dispatcher(config, self.target, self.wgmma if self.variant else self.portable)

    def place(self, inputs):
        return {name: on_target(value, self.target) for name, value in inputs.items()}

    def refusal(self, fmha, inputs):
        """Only `wgmma` may refuse a call, and on Hopper only one that the manual leaves to `mma`."""
        refusal = self.variant and fmha.explain(**inputs).losers.get("wgmma")
        if refusal and "wgmma" in get_device(self.target).arch.features:
            assert _left_to_mma(fmha.config, inputs), f"wgmma must serve this call, but: {refusal}"
        return refusal

    def run(self, fmha, inputs, check="full"):
        """The checked outputs on the host. Skips the test where the variant refuses."""
        (outputs,) = self.run_each(fmha, [inputs], check)
        return outputs

    def run_each(self, fmha, calls, check="full"):
        """The same for each call. Only those that the manual leaves to `mma` may be left out."""
        results, refusal = [], None
        for inputs in map(self.place, calls):
            if not (refusal := self.refusal(fmha, inputs)):
                result = fmha.run(**inputs, check=check, seed=0)
                results.append(to_host((result.output, result.lse) if fmha.config.lse else result.output))
        assert results or refusal, "there was no call"
        if not results:
            pytest.skip(refusal)
        return results


def _left_to_mma(config, inputs):
    """The list in docs/attention.md, apart from the variant's own code."""
    q, k, v = (inputs[name] for name in "qkv")
    return (
        not all(map(_has_aligned_rows, (q, k) if config.vlayout == "c" else (q, k, v)))
        or not k.size
        or (config.fp8_cache and config.vlayout == "c")
        or ("block_table" in inputs and k.shape[1] % 8 != 0)
        or (
            (inputs.get("num_splits") or 1) > 1
            and max(config.hdim_q, config.hdim_v) > 128
            and not config.fp8_cache
        )
    )


def _has_aligned_rows(x):
    *outer, step = (stride if size > 1 else None for size, stride in zip(x.shape, x.strides, strict=True))
    address = x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
    return step in (None, x.itemsize) and all(n >= 0 and n % 16 == 0 for n in (address, *filter(None, outer)))


EMULATED = [Engine(target) for target in BOTH_VENDORS]
ON_GPU = [pytest.param(Engine(GPU.values[0], variant), marks=GPU.marks) for variant in (None, "wgmma")]


def few_examples(count):
    """No shrinking: each step of it would run a kernel."""
    return settings(max_examples=count, phases=[Phase.generate])
