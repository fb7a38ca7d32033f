"""Serves a batch from a paged KV cache: one call takes a new prompt and two decode steps together."""

import numpy as np

from dispatcher import FmhaKernelConfig, setup_dispatcher

rng = np.random.default_rng(0)
k, v = rng.standard_normal((2, 12, 16, 2, 64)).astype(np.float16)  # [pages, page size, KV heads, hdim]
# The last two sequences share their first page.
block_table = np.int32([[7, 2, -1, -1], [0, 9, 4, 11], [0, 5, -1, -1]])
seqlens_k = np.int32([20, 61, 17])  # With the new tokens, which are already in the cache.

cu_seqlens_q = np.int32([0, 20, 21, 22])  # 20 queries, then 1 and 1.
q = rng.standard_normal((22, 8, 64)).astype(np.float16)  # [tokens, heads, hdim]

fmha = setup_dispatcher(FmhaKernelConfig(data_type="fp16", hdim_q=64, mask="bottom_right"))
result = fmha.run(q, k, v, block_table=block_table, seqlens_k=seqlens_k, cu_seqlens_q=cu_seqlens_q)
print(f"{result.output.shape} on {result.target}: {result.check}")
