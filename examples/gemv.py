"""Quantizes a layer to GGUF's Q8_0, packs it once, and multiplies it with four vectors in one pass."""

import numpy as np

from dispatcher import GemvConfig, setup_dispatcher

rng = np.random.default_rng(0)
dense = rng.standard_normal((96, 576), np.float32) / 24
x = rng.standard_normal((4, 576)).astype(np.float16)

# A block is a float16 scale, then 32 signed bytes. A GGUF file's tensors already look like this.
blocks = dense.reshape(96, -1, 32)
scales = (np.abs(blocks).max(axis=2, keepdims=True) / 127).astype(np.float16)
codes = np.rint(blocks / scales).astype(np.int8)
weight = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], axis=2).reshape(96, -1)

gemv = setup_dispatcher(GemvConfig(weight_format="q8_0", data_type="fp16"))
packed = gemv.pack(weight)
result = gemv.run(packed, x)
print(f"{result.output.shape} on {result.target}, check {result.check}")

unquantized = x @ dense.T
loss = np.linalg.norm(result.output - unquantized) / np.linalg.norm(unquantized)
print(f"{packed.nbytes} bytes of weights in place of {dense.nbytes}; the output moved by {loss:.2%}")
