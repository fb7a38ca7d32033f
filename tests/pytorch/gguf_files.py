"""Writes transformers' models as GGUF files, the way llama.cpp's converter lays them out."""

import copy
from itertools import cycle

import gguf
import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.ops.common.quantized.samples import random_blocks

TYPES = gguf.GGMLQuantizationType
TINY = {
    "vocab_size": 259,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*map(bytes_to_unicode().get, range(256)), "zz", "<|im_end|>", "</s>"],
    "tokenizer.ggml.token_type": [1] * 257 + [3] * 2,
    "tokenizer.ggml.merges": ["z z"],
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.bos_token_id": 258,
    "tokenizer.ggml.eos_token_id": 258,
    "tokenizer.chat_template": "{{ messages[0].content }}",
}


def random_weight(weight_format, rows, length, seed=0):
    """A GGUF tensor's data, and its values by the `gguf` package. They keep a vector's scale."""
    rng, kind = np.random.default_rng(seed), TYPES[weight_format.upper()]
    if weight_format in ("f32", "f16", "bf16"):
        data = gguf.quantize(rng.standard_normal((rows, length), np.float32) / np.float32(length**0.5), kind)
    else:
        data = random_blocks(FORMATS[weight_format], rng, rows, length)
    return data, torch.tensor(gguf.dequantize(data, kind))


class Contents:
    """What a file will hold. A test may edit `metadata` and `tensors` before it writes them."""

    def __init__(self, config, weights, tokenizer):
        """`weights` gives each parameter's data and type, by transformers' name."""
        self.architecture = family = config.model_type.replace("mistral", "llama")
        settings = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        }
        self.metadata = {"general.name": config.model_type.title(), **tokenizer}
        self.metadata |= {f"{family}.{key}": value for key, value in settings.items()}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
        self.tensors = {}
        for name, (data, kind) in weights.items():
            if family == "llama" and (".q_proj" in name or ".k_proj" in name):
                first, second = np.split(data.reshape(-1, config.head_dim, *data.shape[1:]), 2, axis=1)
                data = np.stack([first, second], axis=2).reshape(data.shape)
            self.tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = (data, kind)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.metadata.items():
            adders[type(value)](key, value)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def tiny(family="llama", formats=("q4_0",), **fields):
    """The contents of a random model with these formats in turn, and that model dequantized, in float32."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    weights, formats = {}, cycle(formats)
    for seed, (name, parameter) in enumerate(model.requires_grad_(False).named_parameters()):
        if parameter.ndim == 2:
            weight_format = next(formats)
            data, values = random_weight(weight_format, *parameter.shape, seed)
        else:
            values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)) / 2
            values += "norm" in name
            weight_format, data = "f32", values.numpy()
        parameter.copy_(values)
        weights[name] = (data, TYPES[weight_format.upper()])
    return Contents(config, weights, BYTE_TOKENIZER), model


def matrices_of(model):
    return [
        each for each in model.modules() if hasattr(each, "in_features") or hasattr(each, "embedding_dim")
    ]


def with_rope(kind):
    """Like `tiny`, with RoPE scaled in that way. `llama3.2` has the real model's settings."""
    theta, factor, context = (500000.0, 32.0, 8192) if kind == "llama3.2" else (50.0, 4.0, 32)
    kind = kind.partition(".")[0]
    rope = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": context}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    contents, model = tiny(formats=["f32"], rope_parameters=rope, max_position_embeddings=4 * context)
    if kind == "llama3":
        factors = theta ** -(torch.arange(32) / 32) / model.model.rotary_emb.inv_freq
        contents.tensors["rope_freqs.weight"] = (factors.numpy(), TYPES.F32)
    else:
        scaling = {"type": kind, "factor": 4.0, "original_context_length": 32}
        contents.metadata |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    return contents, model


# How each family's files differ.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"num_attention_heads": 8},
}
