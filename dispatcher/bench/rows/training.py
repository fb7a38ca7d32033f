"""A training step of a Llama with random weights: forward, loss, backward and fused AdamW, all in bf16."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from dispatcher.bench.row import Arguments, DropIn, Peer, Row
from dispatcher.errors import UnsupportedError, how_to_install

# The sizes of Llama 3.2 1B.
_LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_TOKENS = 4096


def rows() -> Iterator[Row]:
    vocabulary, hidden, inner, layers, heads, kv_heads = _LLAMA.values()
    weights = hidden * (vocabulary + layers * (2 * hidden + 2 * hidden * kv_heads // heads + 3 * inner))
    yield Row(
        group="training-step",
        name=f"Llama 1B, B 1, S {_TOKENS}",
        ours=DropIn("ours", _step, partial(_trainer, "dispatcher")),
        inputs=lambda: {"tokens": torch.randint(vocabulary, (1, _TOKENS))},
        peers=[Peer("sdpa", _step, partial(_trainer, "sdpa"))],
        flops=6 * weights * _TOKENS + 7 * layers * hidden * _TOKENS**2,
        # In a capture transformers builds its causal mask, which keeps `sdpa` from its fast kernels.
        captured=False,
    )


def _trainer(attention: str, tokens: Any) -> Arguments:
    if find_spec("transformers") is None:
        raise UnsupportedError(f"this row needs transformers: {how_to_install('transformers')}")
    from transformers import AutoModelForCausalLM, LlamaConfig

    from dispatcher.transformers import patch_model

    config = LlamaConfig(**_LLAMA, tie_word_embeddings=True, max_position_embeddings=_TOKENS)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    if attention == "dispatcher":
        patch_model(model)
    # The work is that of any rate. With 0 the weights stay, so the contenders' last steps can be compared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    return {"model": model.train(), "optimizer": optimizer, "tokens": tokens}


def _step(model: Any, optimizer: Any, tokens: Any) -> tuple[Any, ...]:
    """Gives the loss, and the gradients that have come through every layer."""
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.detach(), *(weight.grad for weight in model.model.layers[0].parameters())
