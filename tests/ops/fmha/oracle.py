"""Attention by PyTorch in float64, one sequence at a time. It shares no code with the library's reference."""

import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def sequences(config, inputs):
    """Each sequence's q, k and v as [H, S, D]."""
    q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
    if config.vlayout == "c":
        v = v.transpose((0, 1, 3, 2) if config.layout == "bhsd" else (0, 3, 1, 2))

    def split(tensor, offsets):
        if offsets in inputs:
            return np.split(tensor, inputs[offsets][1:-1])
        return tensor if config.layout == "bshd" else tensor.swapaxes(1, 2)

    def cache(tensor):
        if "block_table" in inputs:
            tensor = [tensor[pages].reshape(-1, *tensor.shape[2:]) for pages in inputs["block_table"]]
        else:
            tensor = split(tensor, "cu_seqlens_k")
        lengths = inputs.get("seqlens_k", [None] * len(tensor))
        return [sequence[:length] for sequence, length in zip(tensor, lengths, strict=True)]

    for tensors in zip(split(q, "cu_seqlens_q"), cache(k), cache(v), strict=True):
        yield [torch.tensor(tensor.swapaxes(0, 1).copy()) for tensor in tensors]


def attention(config, inputs):
    """(out, lse) by eager FlexAttention. A `score_mod` takes PyTorch's tanh as one more argument."""
    results = [
        _one_sequence(config, inputs, b, *tensors) for b, tensors in enumerate(sequences(config, inputs))
    ]
    outs, lses = zip(*results, strict=True)
    if "cu_seqlens_q" in inputs:
        return np.concatenate(outs, axis=1).swapaxes(0, 1), np.concatenate(lses, axis=1)
    return np.stack(outs).swapaxes(1, 2 if config.layout == "bshd" else 1), np.stack(lses)


def _one_sequence(config, inputs, b, q, k, v):
    from torch.nn.attention.flex_attention import flex_attention

    (heads, rows, _), keys = q.shape, k.shape[1]

    def operand(name, ndim):
        array = inputs[name] if inputs[name].dtype == bool else inputs[name].astype(np.float64)
        tensor = torch.tensor(array.reshape((1,) * (ndim - array.ndim) + array.shape).copy())
        return tensor[b if len(tensor) > 1 else 0]

    bias = operand("bias", 4)[:, :rows, :keys].expand(heads, rows, keys) if "bias" in inputs else None
    slopes = operand("alibi_slopes", 2) if "alibi_slopes" in inputs else None

    def modify(score, _, h, i, j):
        ahead = j - i - (0 if config.mask == "top_left" else keys - rows)
        visible = ahead <= (keys + rows if config.mask == "no" else config.window_right or 0)
        if config.window_left is not None:
            visible = visible & (ahead >= -config.window_left)
        if config.softcap:
            score = config.softcap * torch.tanh(score / config.softcap)
        if bias is not None and bias.dtype == torch.bool:
            visible = visible & bias[h, i, j]
        elif bias is not None:
            score = score + bias[h, i, j]
        if slopes is not None:
            score = score - slopes[h] * ahead.abs()
        if config.score_mod:
            score = config.score_mod(score, b, h, i, j, torch.tanh)
        if config.mask_mod:
            visible = visible & config.mask_mod(b, h, i, j)
        return torch.where(visible, score, -torch.inf)

    out = torch.zeros(heads, rows, v.shape[2], dtype=torch.float64)
    lse = torch.full((heads, rows), -torch.inf, dtype=torch.float64)
    if rows and keys:
        # "force_eager" keeps Dynamo from tracing `modify` anew for each call, which takes a second.
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            options = {"scale": inputs.get("scale"), "enable_gqa": True, "return_lse": True}
            out, lse = (part[0] for part in flex_attention(q[None], k[None], v[None], modify, **options))
    if "sinks" in inputs:
        with_sink = torch.logaddexp(lse, operand("sinks", 2)[:, None])
        out, lse = out * torch.exp(lse - with_sink).nan_to_num()[..., None], with_sink
    return out.numpy(), lse.numpy()
