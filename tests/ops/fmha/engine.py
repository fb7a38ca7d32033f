"""A target and a variant, under which a test of the kernels runs."""

from dataclasses import dataclass, replace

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
        """Only `wgmma` may refuse a call."""
        return fmha.explain(**inputs).losers.get("wgmma") if self.variant == "wgmma" else None

    def run(self, fmha, inputs, check="full"):
        """The checked outputs on the host. Skips the test where the variant refuses."""
        (outputs,) = self.run_each(fmha, [inputs], check)
        return outputs

    def run_each(self, fmha, calls, check="full"):
        """The same for each call that the variant serves. Skips the test where it serves none."""
        results, refusal = [], None
        for inputs in map(self.place, calls):
            if not (refusal := self.refusal(fmha, inputs)):
                result = fmha.run(**inputs, check=check, seed=0)
                results.append(to_host((result.output, result.lse) if fmha.config.lse else result.output))
        if not results:
            pytest.skip(refusal)
        return results


EMULATED = [Engine(target) for target in BOTH_VENDORS]
ON_GPU = [pytest.param(Engine(GPU.values[0], variant), marks=GPU.marks) for variant in (None, "wgmma")]


def few_examples(count):
    """No shrinking: each step of it would run a kernel."""
    return settings(max_examples=count, phases=[Phase.generate])
