"""Shrinks any config of transformers, by the names of its fields, and fills a model with telling weights."""

import copy
import inspect
import re
from pathlib import Path

import torch
from transformers import CLIPVisionConfig, PreTrainedConfig, ResNetConfig

from tests.pytorch.sweep.special_configs import FIELDS

WIDTH, HEADS, HEAD, VOCABULARY, LAYERS, EXPERTS = 64, 4, 16, 256, 2, 4
_LAYERS = r"(.*_)?(layers|n_layer|depth|num_blocks)"
# The first pattern that matches a field's whole name gives its largest value. None leaves it.
_LIMITS = {
    r"max_source_positions": 32,
    r"num_frames|frames_per_clip": 4,
    r".*(position|_pos_emb|rate|theta|_base|seed|mel|fft|hop_length|scal|temperature|distance).*": None,
    r".*(patch_size|kernel_size|feature_size|input_feat.*|max_.*|_per_token|crop_size|image_size)": None,
    r"num_feat_extract_layers|.*tokenizer_chunk_size|frame_size|spec_size|.*_feat.*_sizes": None,
    r".*vocab.*|codebook_size|num_embeddings": VOCABULARY,
    r"(.*_)?(key_value|kv|key_value_attention)_heads": HEADS // 2,
    r"(.*_)?(heads|n_head)": HEADS,
    r"rotary_dim": HEAD // 2,
    r"qk_head_dim": 2 * HEAD,
    r".*(head_dim|d_kv|d_head|dim_head|kv_channels|attention_head_size|headdim)": HEAD,
    r".*experts": EXPERTS,
    r"n_groups?|num_expert_group|mamba_n_groups|topk_group": 1,
    r"first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size": 6,
    r"num_filters": 2,
    r"num_queries|.*num_latents": 8,
    _LAYERS: LAYERS,
    r".*(size|dim|dims|channels?|width|rank|units|features|embd|dimension)s?": WIDTH,
    r".*(d_model|dff|d_inner|_ff)": WIDTH,
    r".*(hidden|intermediate)_size.*|dim_.*": WIDTH,
}

# What some defaults leave at None, though the model needs it.
_MISSING = {"vocab_size": VOCABULARY, "prediction_length": 8, "n_routed_experts": EXPERTS}


def tiny_config(default, **amends):
    fields = _shrunk(default)
    for name, value in (FIELDS.get(type(default).__name__.removesuffix("Config"), {}) | amends).items():
        part = getattr(default, name, None) if isinstance(value, dict) else None
        if isinstance(part, PreTrainedConfig):
            part = fields[name] if part.model_type.startswith("timm") else part
            value = tiny_config(part, **value)
        fields[name] = value
    if type(default).__name__.endswith(("EncoderDecoderConfig", "RagConfig")):
        fields |= {name: x.to_dict() for name, x in fields.items() if isinstance(x, PreTrainedConfig)}
    return type(default)(**{name: copy.deepcopy(value) for name, value in fields.items() if value is not ...})


def _shrunk(default):
    old = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    old = {
        name: value
        for name, value in old.items()
        if name not in ("per_layer_config", "model_type", "ignore_keys_at_rope_validation")
    }
    new = {name: _field(name, value) for name, value in old.items()}
    new |= {name: value for name, value in _MISSING.items() if old.get(name, 0) is None}
    for name, value in old.items():
        # Every token takes every expert, or else rounding would flip some choices.
        if re.fullmatch(r".*experts_per_tok.*|moe_topk|moe_k|top_k_experts", name) and not isinstance(
            value, list
        ):
            new[name] = EXPERTS
    if "qk_head_dim" in old and old.get("head_dim") == old["qk_head_dim"]:
        new["head_dim"] = new["qk_head_dim"]
    if "mrope_section" in _source(default) and "rope_theta" in (rope := new.get("rope_parameters") or {}):
        pairs = int(HEAD * rope.get("partial_rotary_factor", old.get("partial_rotary_factor") or 1)) // 2
        if "vocab_size" in old:
            rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]
    heads = old.get("num_attention_heads")
    if heads and old.get("num_key_value_heads") == heads:
        new["num_key_value_heads"] = new["num_attention_heads"]
    if type(heads) is int and type(old.get("hidden_size")) is int and old["hidden_size"] >= WIDTH:
        new["num_attention_heads"] = HEADS
    if type(old.get("patch_size")) is int and old.get("image_size") and "depths" not in old:
        side = 4 * old["patch_size"]
        new["image_size"] = side if type(old["image_size"]) is int else [side, side]
    _keep_each_kind_of_layer(old, new)
    for name in ("out_features", "out_indices", "stage_names"):
        if name in new and "depths" not in old and "num_hidden_layers" in old:
            del new[name]
    if "depths" not in old and (stages := len(getattr(default, "_out_indices", None) or ())) > 1:
        new["out_indices"] = default._out_indices
        if "num_hidden_layers" in old:
            new |= {"num_hidden_layers": stages, "out_indices": list(range(1, stages + 1))}
    if "depths" in old or "hidden_sizes" in old:
        new["out_indices"] = getattr(default, "_out_indices", ...)
    return {name: value for name, value in new.items() if value is not ...}


def _field(name, value):
    if isinstance(value, PreTrainedConfig):
        if value.model_type == "timm_backbone":  # The sweep does without timm.
            value = ResNetConfig(out_indices=list(value.out_indices))
        return tiny_config(CLIPVisionConfig() if value.model_type == "timm_wrapper" else value)
    if isinstance(value, dict):
        return {key: _field(str(key), each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        if name == "depths":
            return type(value)(min(each, LAYERS) for each in value)
        return type(value)(_field(name, each) for each in value)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)s?$|_id$|^(pad|bos|eos|mask)_index$", name):
        return value if value < 100 else 100 + value % 151
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit == HEADS and value == 3:
        return 2
    return value if limit is None else min(value, limit)


def _source(config):
    folder = Path(inspect.getfile(type(config))).parent
    return "".join(file.read_text() for file in folder.glob("modeling_*.py"))


def _keep_each_kind_of_layer(old, new):
    count = next((name for name in ("num_hidden_layers", "num_layers", "depth") if name in old), None)
    if count is None or type(old[count]) is not int:
        return
    lists = [
        name for name, value in old.items() if isinstance(value, (list, tuple)) and len(value) == old[count]
    ]
    lists = [name for name in lists if re.search("layer|type|pattern|swiglu", name)]
    kinds = [str([old[name][index] for name in lists]) for index in range(old[count])]
    kept = sorted({kinds.index(kind) for kind in kinds} | set(range(min(LAYERS, old[count]))))[:5]
    new[count] = len(kept)
    new.update({name: [new[name][index] for index in kept] for name in lists})


def randomize(model):
    """Weights that keep activations near 1, so that attention is peaked and no gate hides it."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            noise = torch.randn(weight.shape, generator=generator)
            if isinstance(module, torch.nn.Embedding):
                weight.copy_(noise / 2)
            elif weight.ndim > 1:
                is_stack = weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d)
                noise *= 2**0.5 if isinstance(module, torch.nn.Conv2d) else 1
                weight.copy_(noise / (max(weight.shape[1:]) if is_stack else weight[0].numel()) ** 0.5)
            else:
                weight.copy_(weight.nan_to_num().clamp(-2, 2) + noise / 8 + (name == "temp"))
    return model
