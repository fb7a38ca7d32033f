"""Other libraries' kernels, on random, hard and real inputs. None may fail."""

import warnings

import numpy as np
from safetensors.numpy import load_file

from dispatcher import setup_dispatcher
from tests.check.attention import CHARACTERS, normal, with_character
from tests.check.degenerate import degenerate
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


def _tensor(array, device):
    import torch

    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, array.dtype.name))


def _outputs(inputs, causal, gpu):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype = inputs["q"].dtype
    peers = {name: (backend, "cuda") for name, backend in _BACKENDS.items() if gpu}
    for name, (backend, device) in (peers | {"PyTorch CPU": ("FLASH_ATTENTION", "cpu")}).items():
        with sdpa_kernel(getattr(SDPBackend, backend)), warnings.catch_warnings(action="ignore"):
            try:
                out = torch.nn.functional.scaled_dot_product_attention(
                    *(_tensor(inputs[n], device) for n in "qkv"), is_causal=causal
                )
            except RuntimeError as error:  # It shows as fewer results.
                if "No available kernel" not in str(error):
                    raise
            else:
                yield name, out.float().cpu().numpy().astype(dtype)


def _cases(data_type, character, first_seed):
    if character == "real":
        layer, fmha = load_file(LAYER12), on_cpu(data_type=data_type, hdim_q=64, mask="causal")
        heads = {name: layer[name].repeat(1 if name == "q" else 3, axis=1) for name in "qkv"}
        yield fmha, {name: x.astype(np.float32).astype(fmha.config.dtype) for name, x in heads.items()}
        return
    shapes = _SHAPES + [_LONGEST] * (character == "normal")
    for seed, (heads, queries, keys, hdim) in enumerate(shapes, first_seed):
        fmha = on_cpu(data_type=data_type, hdim_q=hdim, mask="causal" if queries == keys else "no")
        if character == "sample":
            sizes = {"batch": 1, "nhead_q": heads, "seqlen_q": queries, "seqlen_k": keys}
            yield fmha, fmha.op.sample_inputs(fmha.config, np.random.default_rng(seed), **sizes)
        else:
            inputs = normal(seed, fmha.config.dtype, heads, queries, keys, hdim)
            yield fmha, with_character(fmha.config, inputs, character, seed)


def attention(data_type, character, seed, gpu):
    return [
        margin(fmha, inputs, [out], name, f"{data_type} {character} {inputs['q'].shape} {inputs['k'].shape}")
        for fmha, inputs in _cases(data_type, character, seed)
        for name, out in _outputs(inputs, fmha.config.mask == "causal", gpu)
    ]


def others(data_type):
    """PyTorch's row functions on a GPU, and its float32 product with the weights of a GEMV."""
    import torch
    from torch.nn import functional

    def linear(weight, x, weight_scale, weight_zero_point):
        return (x.float() @ (weight.float() - weight_zero_point[:, None]).T * weight_scale).to(x.dtype)

    peers = {
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "layernorm": lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
        "gemv": linear,
    }
    rng, margins = np.random.default_rng(0), []
    for name, peer in peers.items():
        fields = {"op": "gemv"} if name == "gemv" else {"op": "reduce", "function": name}
        op = setup_dispatcher(fields | {"data_type": data_type}, "emu")
        for length in (256, 4096, 131072):
            sizes = {"n": 16, "m": 8, "k": length, "x_type": "float"}
            inputs = op.op.sample_inputs(op.config, rng, **(sizes if name == "gemv" else {"length": length}))
            for x in (inputs["x"], degenerate(rng, inputs["x"].shape, inputs["x"].dtype)):
                given = inputs | {"x": x}
                out = peer(**{n: _tensor(each, "cuda") for n, each in given.items()})
                out = out.to("cpu", torch.float32).numpy().astype(x.dtype)
                margins.append(margin(op, given, [out], "PyTorch, other ops", f"{op.config} {length}"))
    return margins


def report(pool, options):
    gpu = options.gpu
    kinds = [(name, 0) for name in ("real", *CHARACTERS)] + [("degenerate", seed) for seed in (10, 20, 30)]
    jobs = [pool.submit(others, data_type) for data_type in ("fp16", "bf16", "fp32") if gpu]
    jobs += [pool.submit(attention, dtype, *kind, gpu) for dtype in ("fp16", "bf16") for kind in kinds]
    return summarise("Peers", [each for job in jobs for each in job.result()])
