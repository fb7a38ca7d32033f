"""Plain attention in PyTorch, and its gradients by autograd. Only dropout's mask is the library's."""

import numpy as np
import pytest

from dispatcher.ops.common.attention.dropout import kept

torch = pytest.importorskip("torch")


def gradients(config, inputs, dtype="float64"):
    """In the order of the op's outputs. With a 16-bit dtype every step's result is rounded to it."""
    floats = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray) and x.dtype.kind not in "ib"}
    given = {name: torch.tensor(x.astype(np.float64)).to(getattr(torch, dtype)) for name, x in floats.items()}
    leaves = [given[name].requires_grad_() for name in config.differentiated]
    packed, loss = "cu_seqlens_q" in inputs, 0

    def part(name, b):
        """As [H, S, D]."""
        x, of_keys = given[name], name in "kv"
        if packed:
            return x[slice(*inputs["cu_seqlens_k" if of_keys else "cu_seqlens_q"][b : b + 2])].transpose(0, 1)
        x = (
            x[b].mT
            if name == "v" and config.vlayout == "c"
            else x[b].transpose(0, int(config.layout == "bshd"))
        )
        return x[:, : inputs["seqlens_k"][b]] if of_keys and "seqlens_k" in inputs else x

    for b in range(len(inputs["cu_seqlens_q"]) - 1 if packed else len(inputs["q"])):
        out, lse = _attention(config, inputs | given, b, *(part(name, b) for name in "qkv"))
        loss = loss + (out * part("dout", b)).sum()
        if "dlse" in given:
            dlse = given["dlse"][:, slice(*inputs["cu_seqlens_q"][b : b + 2])] if packed else given["dlse"][b]
            loss = loss + (lse * dlse).sum()
    return [each.double().numpy() for each in torch.autograd.grad(loss, leaves)]


def _attention(config, given, b, q, k, v):
    (heads, rows, _), keys = q.shape, k.shape[1]
    k, v = (x.repeat_interleave(heads // len(x), 0) for x in (k, v))
    h, i, j = torch.meshgrid(*map(torch.arange, (heads, rows, keys)), indexing="ij")
    ahead = j - i - (0 if config.mask == "top_left" else keys - rows)
    visible = ahead <= (keys + rows if config.mask == "no" else config.window_right or 0)
    if config.window_left is not None:
        visible &= ahead >= -config.window_left
    scores = q @ k.mT * given.get("scale", config.hdim_q**-0.5)
    if config.softcap:
        scores = config.softcap * torch.tanh(scores / config.softcap)
    if "bias" in given:
        bias = torch.as_tensor(given["bias"])[(None,) * (4 - given["bias"].ndim)]
        bias = bias[b % len(bias), :, :rows, :keys]
        scores, visible = (scores, visible & bias) if bias.dtype == torch.bool else (scores + bias, visible)
    if "alibi_slopes" in given:
        scores = scores - given["alibi_slopes"][:, None, None] * ahead.abs()
    if config.score_mod:
        scores = config.score_mod(scores, b, h, i, j)
    if config.mask_mod:
        visible &= config.mask_mod(b, h, i, j)
    # One more key, with no value: the sink, or else one that takes the weight of rows that see no other.
    nothing = torch.where(visible.any(2, keepdim=True), -torch.inf, 0).to(q.dtype)
    sink = given["sinks"][:, None, None].expand(heads, rows, 1) if "sinks" in given else nothing
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink], 2)
    weights = scores.softmax(2)[..., :-1]
    if config.dropout:
        weights = (
            weights * torch.tensor(kept(given, b, h.numpy(), i.numpy(), j.numpy())) / (1 - given["dropout_p"])
        )
    return weights @ v, scores.logsumexp(2)
