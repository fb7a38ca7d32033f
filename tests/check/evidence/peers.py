"""Other libraries' attention, on random, hard and real inputs. None may fail."""

import warnings
from itertools import chain, product

import numpy as np
from safetensors.numpy import load_file

from tests.check.attention import CHARACTERS, normal, with_character
from tests.check.evidence.margins import margin, summarise
from tests.ops.fmha.inputs import on_cpu
from tests.support import LAYER12

_BACKENDS = {
    "cuDNN": "CUDNN_ATTENTION",
    "FlashAttention-2": "FLASH_ATTENTION",
    "PyTorch efficient": "EFFICIENT_ATTENTION",
    "PyTorch math": "MATH",
}
# Heads, queries, keys and head size. The peers split the keys of the long ones.
_SHAPES = [(2, 256, 256, 64), (1, 200, 1024, 128), (1, 64, 4096, 128), (2, 1, 4097, 128), (1, 9, 32768, 64)]
_LONGEST = (1, 16, 131072, 128)


def _outputs(inputs, causal, gpu):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = inputs["q"].dtype
    tensors = [torch.from_numpy(inputs[n].astype(np.float32)).to(getattr(torch, dtype.name)) for n in "qkv"]
    peers = {name: (backend, "cuda") for name, backend in _BACKENDS.items() if gpu}
    for name, (backend, device) in (peers | {"PyTorch CPU": ("FLASH_ATTENTION", "cpu")}).items():
        with sdpa_kernel(getattr(SDPBackend, backend)), warnings.catch_warnings(action="ignore"):
            try:
                out = torch.nn.functional.scaled_dot_product_attention(
                    *(tensor.to(device) for tensor in tensors), is_causal=causal
                )
            except RuntimeError as error:  # It shows as fewer results.
                if "No available kernel" not in str(error):
                    raise
            else:
                yield name, out.float().cpu().numpy().astype(dtype)


def _cases(data_type, character):
    if character == "real":
        layer, fmha = load_file(LAYER12), on_cpu(data_type=data_type, hdim_q=64, mask="causal")
        heads = {name: layer[name].repeat(1 if name == "q" else 3, axis=1) for name in "qkv"}
        yield fmha, {name: x.astype(np.float32).astype(fmha.config.dtype) for name, x in heads.items()}
        return
    for seed, (heads, queries, keys, hdim) in enumerate(_SHAPES + [_LONGEST] * (character == "normal")):
        fmha = on_cpu(data_type=data_type, hdim_q=hdim, mask="causal" if queries == keys else "no")
        if character == "sample":
            sizes = {"batch": 1, "nhead_q": heads, "seqlen_q": queries, "seqlen_k": keys}
            yield fmha, fmha.op.sample_inputs(fmha.config, np.random.default_rng(seed), **sizes)
        else:
            inputs = normal(seed, fmha.config.dtype, heads, queries, keys, hdim)
            yield fmha, with_character(fmha.config, inputs, character, seed)


def of_one_character(data_type, character, gpu):
    return [
        margin(fmha, inputs, [out], name, f"{data_type} {character} {inputs['q'].shape} {inputs['k'].shape}")
        for fmha, inputs in _cases(data_type, character)
        for name, out in _outputs(inputs, fmha.config.mask == "causal", gpu)
    ]


def report(pool, options):
    jobs = product(["fp16", "bf16"], ["real", *CHARACTERS], [options.gpu])
    return summarise("Peers", list(chain.from_iterable(pool.map(of_one_character, *zip(*jobs, strict=True)))))
