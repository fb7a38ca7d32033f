"""Compares both V layouts on every GPU at hand and on both vendors' emulators, through `fmha_utils`."""

import os
import sys

import numpy as np

from dispatcher.fmha_utils import (
    FmhaKernelConfig,
    FmhaProblem,
    FmhaValidator,
    cpu_attention_fwd,
    detect_gpu_arch,
    setup_multiple_fmha_dispatchers,
)

# Sk differs from the head size, because a square V would hide a wrong layout.
problem = FmhaProblem(batch=1, nhead_q=4, nhead_k=2, seqlen_q=96, seqlen_k=200, hdim_q=64, hdim_v=64)
rng = np.random.default_rng(0)
q, k, v = (
    rng.standard_normal(shape).astype(np.float16)
    for shape in (problem.q_shape(), problem.k_shape(), problem.v_shape())
)
values = {"r": v, "c": np.ascontiguousarray(v.swapaxes(2, 3))}
reference = cpu_attention_fwd(q, k, v, problem.scale)

# An architecture with no GPU here runs on its emulator. DISPATCHER_TARGET, if set, is the only target.
architectures = dict.fromkeys(
    [detect_gpu_arch(), *([] if os.environ.get("DISPATCHER_TARGET") else ["gfx942", "sm_80"])]
)
configs = [
    FmhaKernelConfig(hdim_q=64, hdim_v=64, vlayout=vlayout, gfx_arch=arch)
    for arch in architectures
    for vlayout in values
]

passed = True
for config, setup in zip(configs, setup_multiple_fmha_dispatchers(configs), strict=True):
    if setup.runner is None:
        sys.exit(setup.error)
    result = setup.runner.run(q, k, values[config.vlayout], problem)
    if not result.success:
        sys.exit(result.error)
    ok, max_abs, _ = FmhaValidator().check(result.output, reference)
    passed &= ok
    speed = "" if np.isnan(result.time_ms) else f"  {result.time_ms * 1000:.1f} us"
    verdict = "PASS" if ok else "FAIL"
    print(f"{setup.runner.target:12} vlayout {config.vlayout}  error {max_abs:.1e}  {verdict}{speed}")
if not passed:
    sys.exit(1)
