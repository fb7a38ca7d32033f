"""One attention source, checked in AMD's and NVIDIA's matrix layouts and on each GPU at hand."""

import numpy as np

from dispatcher import FmhaKernelConfig, FmhaProblem, UnsupportedError, setup_dispatcher

config = FmhaKernelConfig(data_type="fp16", hdim_q=64, mask="causal")
problem = FmhaProblem(batch=1, nhead_q=4, nhead_k=2, seqlen_q=200, seqlen_k=200, hdim_q=64, hdim_v=64)
rng = np.random.default_rng(0)
q, k, v = (
    rng.standard_normal(shape).astype(np.float16)
    for shape in (problem.q_shape(), problem.k_shape(), problem.v_shape())
)

for target in ("emu:gfx942", "emu:sm_80", "cuda", "hip"):
    try:
        result = setup_dispatcher(config, target=target).run(q, k, v)
    except UnsupportedError:
        if target.startswith("emu"):
            raise
        print(f"{target:<11} not usable here; `dispatcher devices` says why")
    else:
        print(f"{result.target:<11} {result.variant:<6} check {result.check}")
