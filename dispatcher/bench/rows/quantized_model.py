"""A Llama of random q4_k weights, against the same weights decoded to bf16.

Only the matrices differ: both sides have our attention, RoPE and RMSNorm, and both are replayed as graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from dispatcher.bench.row import Arguments, DropIn, Peer, Row
from dispatcher.bench.rows._weights import random_weight
from dispatcher.errors import UnsupportedError, how_to_install
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.torch import QuantizedEmbedding, QuantizedLinear

# The sizes of Llama 3 8B.
_LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_FORMAT = FORMATS["q4_k"]
_SCALE = 1e-4
"""Of a block's factor. The weights then have a trained model's size, about 0.017."""
_CACHED, _PROMPT = 512, 2048


def rows() -> Iterator[Row]:
    vocabulary, hidden, inner, layers, heads, kv_heads = _LLAMA.values()
    weights = hidden * layers * (2 * hidden + 2 * hidden * kv_heads // heads + 3 * inner)

    def row(name: str, shape: tuple[int, int], cached: int, **work: Any) -> Row:
        return Row(
            group="quantized-model",
            name=f"Llama 8B q4_k, {name}",
            ours=DropIn("ours", _step, partial(_prepare, True, cached)),
            inputs=lambda: {"tokens": torch.randint(vocabulary, shape)},
            peers=[Peer("bf16", _step, partial(_prepare, False, cached))],
            **work,
        )

    for batch in (1, 64):
        cache_bytes = batch * _CACHED * layers * 4 * hidden * kv_heads // heads
        read = _FORMAT.row_bytes(weights + hidden * vocabulary) + cache_bytes
        yield row(f"decoding, B {batch}, S {_CACHED}", (batch, 1), _CACHED, bytes=read)
    flops = 2 * weights * _PROMPT + 2 * layers * hidden * _PROMPT**2
    yield row(f"first token, S {_PROMPT}", (1, _PROMPT), 0, flops=flops)


def _prepare(quantized: bool, cached: int, tokens: Any) -> Arguments:
    if find_spec("transformers") is None:
        raise UnsupportedError(f"this row needs transformers: {how_to_install('transformers')}")
    model = _model(quantized, tokens.device)
    return {"model": model, "tokens": tokens, "cache": _cache_maker(model.config, len(tokens), cached)}


def _model(quantized: bool, device: Any) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from dispatcher.transformers import patch_model

    config = LlamaConfig(**_LLAMA)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="dispatcher"
        )
    for name, parameter in list(model.named_parameters()):
        owner = name.removesuffix(".weight")
        module = model.get_submodule(owner)
        if parameter.ndim == 1:
            module.weight = torch.nn.Parameter(torch.ones_like(parameter, device=device))
            continue
        kind = QuantizedEmbedding if isinstance(module, torch.nn.Embedding) else QuantizedLinear
        ours = kind(_centred_weight(parameter.shape), _FORMAT.name)
        if quantized:
            model.set_submodule(owner, ours)
        else:
            module.weight = torch.nn.Parameter(ours.dequantize())
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return patch_model(model).eval()


def _centred_weight(shape: tuple[int, int]) -> Any:
    """Each group's offset is 7.5 steps. Random ones would dominate, and their sums would magnify rounding."""
    weight = random_weight(_FORMAT.name, shape, _SCALE)
    blocks = weight.view(-1, _FORMAT.block_bytes)
    factors = blocks.view(torch.float16)
    factors[:, 1] = 7.5 * factors[:, 0]
    blocks[:, 8:12] = blocks[:, 4:8]
    blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return weight


def _cache_maker(config: Any, batch: int, cached: int) -> Callable[[], Any]:
    """An empty cache for each prompt, or one with `cached` random tokens that every step finds the same."""
    from transformers import DynamicCache

    class FilledCache(DynamicCache):  # type: ignore[misc]
        """Writes in place, as a server's does. Growing by a copy would cost more than the matrices."""

        def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
            stored[layer, 0, :, :, cached:], stored[layer, 1, :, :, cached:] = keys, values
            return stored[layer, 0], stored[layer, 1]

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return cached

        get_query_offset = get_seq_length

        def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
            return cached + 1, 0

    if not cached:
        return lambda: DynamicCache(config=config)
    shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, cached + 1, config.head_dim)
    stored = torch.randn(shape, dtype=torch.bfloat16)
    return FilledCache


def _step(model: Any, tokens: Any, cache: Callable[[], Any]) -> Any:
    with torch.no_grad():
        # By position, since transformers' name for the cache differs between versions.
        return model(tokens, None, None, cache(), logits_to_keep=1).logits
