"""Runs causal attention under the check, and shows the check rejecting a mask that is off by one."""

import numpy as np

from dispatcher import FmhaKernelConfig, setup_dispatcher

rng = np.random.default_rng(0)
q = rng.standard_normal((1, 8, 150, 64)).astype(np.float16)  # [batch, heads, tokens, hdim]
k, v = rng.standard_normal((2, 1, 2, 150, 64)).astype(np.float16)  # Four query heads share each KV head.

fmha = setup_dispatcher(FmhaKernelConfig(data_type="fp16", hdim_q=64, mask="causal"))
result = fmha.run(q, k, v)
print(f"{result.variant} on {result.target}: {result.check}")

# `verify` judges an output from anywhere. This one lets each query see the next token.
peeking = setup_dispatcher(FmhaKernelConfig(hdim_q=64, mask="causal", window_right=1)).reference(q, k, v)
print(f"a mask that is off by one: {fmha.verify(peeking, q, k, v)}")
