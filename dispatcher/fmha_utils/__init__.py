"""The interface of Composable Kernel's `fmha_utils`, over this library's attention.

Tensors are NumPy arrays of [batch, head, sequence, dim]. Set-up and runs return their failures, in `success`
and `error`, and raise none.
"""

from dispatcher.fmha_utils.building import (
    FmhaRegistry,
    FmhaSetupResult,
    setup_fmha_dispatcher,
    setup_multiple_fmha_dispatchers,
)
from dispatcher.fmha_utils.config import FmhaKernelConfig, FmhaKernelSpec, spec_to_config
from dispatcher.fmha_utils.hardware import detect_gpu_arch
from dispatcher.fmha_utils.reference import (
    FmhaValidator,
    cpu_attention_bwd,
    cpu_attention_fwd,
    cpu_attention_fwd_with_intermediates,
)
from dispatcher.fmha_utils.runner import FmhaResult, FmhaRunner
from dispatcher.ops.fmha import FmhaProblem

__all__ = [
    "FmhaKernelConfig",
    "FmhaKernelSpec",
    "FmhaProblem",
    "FmhaRegistry",
    "FmhaResult",
    "FmhaRunner",
    "FmhaSetupResult",
    "FmhaValidator",
    "cpu_attention_bwd",
    "cpu_attention_fwd",
    "cpu_attention_fwd_with_intermediates",
    "detect_gpu_arch",
    "setup_fmha_dispatcher",
    "setup_multiple_fmha_dispatchers",
    "spec_to_config",
]
