"""A transformers config from a GGUF file's metadata, read as llama.cpp reads it."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.transformers.gguf_file import GgufFile

ARCHITECTURES = ("llama", "qwen2", "qwen3")
"""Mistral's files say `llama`."""
ROPE_FACTORS = "rope_freqs.weight"
"""What Llama 3.1 and later divide RoPE's frequencies by."""
_FLOATS = ("rope_theta", "rms_norm_eps")
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "tensor_data_layout", "pooling_type")
# llama.cpp stops at these, whichever one the metadata names.
_STOP_WORDS = {b"<|eot_id|>", b"<|eom_id|>", b"<|end_of_text|>", b"<|im_end|>", b"<|endoftext|>"}


class _Settings:
    """The metadata under the architecture's name. What is read is taken out."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._path, self._prefix = file.path, f"{architecture}."
        keys = [key for key in file.fields if key.startswith(self._prefix)]
        self.left = {key.removeprefix(self._prefix): file.value(key) for key in keys}

    def number(self, key: str, default: float | None = None, kind: type = int) -> Any:
        value: Any = self.left.pop(key, None) or default
        if type(value) not in (int, kind) or not 0 < value < math.inf:
            found = "is missing" if value is None else f"is {value!r:.60}"
            raise InputError(
                f"{self._path}: {self._prefix}{key} {found}; expected a positive {kind.__name__}"
            )
        return kind(value)

    def expect(self, key: str, value: Any) -> None:
        if (found := self.left.pop(key, value)) != value:
            raise self.refusal(key, found, repr(value))

    def refusal(self, key: str, found: Any, served: str) -> UnsupportedError:
        return UnsupportedError(f"{self._path}: {self._prefix}{key} is {found!r:.60}; expected {served}")


def architecture_of(file: GgufFile) -> str:
    architecture = file.value("general.architecture")
    if architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{file.path} holds a model of the family {architecture!r:.60}; "
            "expected llama (which Mistral's files say too), qwen2 or qwen3"
        )
    if (kind := file.value("general.type", "model")) != "model":
        raise UnsupportedError(f"{file.path} is of type {kind!r:.60}; expected a whole model")
    return str(architecture)


def config_of(file: GgufFile) -> Any:
    family = architecture_of(file)
    settings = _Settings(file, family)
    settings.expect("expert_count", 0)
    settings.expect("attention.causal", True)
    fields = _sizes(file, settings, family)
    scaling = _scaling(settings, fields)
    if ROPE_FACTORS in file.tensors:
        if scaling["rope_type"] != "default":
            raise settings.refusal("rope.scaling.type", scaling["rope_type"], f"none beside {ROPE_FACTORS}")
        scaling = _scaling_by_factors(file, fields)
    fields["rope_parameters"] = {"rope_theta": fields.pop("rope_theta"), **scaling}
    fields |= _special_tokens(file, fields["vocab_size"])
    fields["tie_word_embeddings"] = "output.weight" not in file.tensors
    if family != "qwen2" and "blk.0.attn_q.bias" in file.tensors:
        fields["attention_bias"] = True
    if family == "llama":
        key = "attention.sliding_window"
        window = settings.number(key) if settings.left.get(key) else None
        if "blk.0.ffn_up.bias" in file.tensors:
            fields["mlp_bias"] = True
        if window or "mistral" in str(file.value("general.name")).lower():
            family, fields["sliding_window"] = "mistral", window
    if unread := [key for key, value in settings.left.items() if value and key not in _WITHOUT_EFFECT]:
        warnings.warn(f"{file.path}: the model is built without regard to {', '.join(unread)}", stacklevel=3)
    try:
        return AutoConfig.for_model(family, **fields)
    except Exception as error:  # The types of its validators' errors differ between versions.
        raise UnsupportedError(f"{file.path}: transformers refuses this model: {error}") from None


def _sizes(file: GgufFile, settings: _Settings, family: str) -> dict[str, Any]:
    if "token_embd.weight" not in file.tensors:
        raise InputError(f"{file.path} has no tensor token_embd.weight")
    settings.left["vocab_size"] = int(file.tensors["token_embd.weight"].shape[-1])  # It may be padded.
    defaults = {"num_key_value_heads": settings.left.get("attention.head_count"), "rope_theta": 10000.0}
    fields = {
        name: settings.number(key, defaults.get(name), float if name in _FLOATS else int)
        for key, name in GGUF_CONFIG_MAPPING[family].items()
        if name not in (None, "head_dim")
    }
    if fields["num_hidden_layers"] > len(file.tensors):
        raise InputError(
            f"{file.path} has {len(file.tensors)} tensors, for {fields['num_hidden_layers']} layers"
        )
    # transformers' mapping leaves this out, and Qwen3's heads are not of the usual size.
    usual = fields["hidden_size"] // fields["num_attention_heads"]
    fields["head_dim"] = settings.number("attention.key_length", usual)
    settings.expect("attention.value_length", fields["head_dim"])
    settings.expect("rope.dimension_count", fields["head_dim"])
    return fields


def _scaling(settings: _Settings, fields: dict[str, Any]) -> dict[str, Any]:
    """transformers' own loader drops this."""
    kind = settings.left.pop("rope.scaling.type", "linear")
    factor = settings.number("rope.scaling.factor", settings.left.pop("rope.scale_linear", 0) or 1.0, float)
    original = settings.number("rope.scaling.original_context_length", fields["max_position_embeddings"])
    settings.expect("rope.scaling.attn_factor", 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise settings.refusal("rope.scaling.type", kind, "none, linear or yarn")
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    return scaling | {"original_max_position_embeddings": original} if kind == "yarn" else scaling


def _scaling_by_factors(file: GgufFile, fields: dict[str, Any]) -> dict[str, Any]:
    """As settings, since transformers makes the frequencies anew from those whenever it loads a model."""
    factors, pairs = file.tensors[ROPE_FACTORS].data, fields["head_dim"] // 2
    if factors.dtype.kind != "f" or factors.shape != (pairs,) or not (factors > 0).all():
        raise InputError(f"{file.path}: {ROPE_FACTORS} is not {pairs} positive floats, one for each pair")
    largest, context, low, high = float(factors.max()), 8192, 1.0, 4.0
    turns = context * fields["rope_theta"] ** -(np.arange(pairs) / pairs) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if np.allclose(factors, 1 / (kept + (1 - kept) / largest), rtol=1e-5, atol=0):
        scaling = {"rope_type": "llama3", "factor": largest, "low_freq_factor": low, "high_freq_factor": high}
    else:  # This kind takes any factors, but looks at the positions in every call.
        scaling = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        scaling |= {"short_factor": factors.tolist(), "long_factor": factors.tolist()}
    return scaling | {"original_max_position_embeddings": context}


def _special_tokens(file: GgufFile, count: int) -> dict[str, Any]:
    def token(name: str) -> int | None:
        index = file.value(f"tokenizer.ggml.{name}_token_id")
        return index if isinstance(index, int) and 0 <= index < count else None

    field = file.fields.get("tokenizer.ggml.tokens")
    words = [field.parts[at].tobytes() for at in field.data[:count]] if field else []  # Not all are UTF-8.
    stops = [
        *map(token, ("eos", "eot", "eom")),
        *(at for at, word in enumerate(words) if word in _STOP_WORDS),
    ]
    ends = [index for index in dict.fromkeys(stops) if index is not None]
    eos = ends if len(ends) > 1 else next(iter(ends), None)
    return {"bos_token_id": token("bos"), "pad_token_id": token("padding"), "eos_token_id": eos}
