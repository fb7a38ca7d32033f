"""What the general rules of `tiny` and `inputs` do not get right, by the name of a config or a model."""

import torch

from tests.pytorch.sweep.inputs import BATCH

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_GEMMA4 = {"global_head_dim": 32}
_OCR_BLOCKS = {
    "reduce_channel": [1, 1, 0],
    "return_channel": [1, 1, 0],
    **{
        f"{shape}_{size}": [kernel, [1, 1], [each // 2 for each in kernel]]
        for size, side in (("longratio", 7), ("midratio", 5), ("shortratio", 3))
        for shape, kernel in (
            ("vertical_long_to_small_conv", [side, 1]),
            ("horizontal_small_to_long_conv", [1, side]),
            ("symmetric_conv_long", [side, side]),
        )
    },
}

# Fields that replace the shrunk ones. `...` leaves a field to the config, and a dict amends a sub-config.
FIELDS = {
    "ASTConfig"[:-6]: {"max_length": 48, "num_mel_bins": 32},
    "Bamba": _MAMBA | {"attn_layer_indices": [1]},
    "Chameleon": {"vocabulary_map": {"<image>": 3}},
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 4}},
    "DiffusionGemmaText": _GEMMA4 | {"num_experts": 4, "moe_intermediate_size": 64},
    "Dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": ...,
    },
    "Dots1": {"n_shared_experts": 1},
    "EmbeddingGemma2Text": _GEMMA4,
    "Esm": {"pad_token_id": 1},
    "FalconH1": _MAMBA | {"mamba_d_ssm": 128},
    "FunAsrNano": {"adaptor_config": {"intermediate_size": 16}},
    "Gemma3nText": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 64,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "Gemma4Text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "kv_sharing_modes": ...,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "Gemma4UnifiedText": _GEMMA4,
    "GraniteMoeHybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "HrmText": {"num_layers_per_stack": ..., "num_hidden_layers": 1},
    "HunYuanDenseV1": {"head_dim": 16},
    "HunYuanMoEV1": {"head_dim": 16, "num_experts": 4},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "LayoutLMv3": {"coordinate_size": 12, "shape_size": 8},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "Ministral": {"head_dim": 16},
    "Moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "Nemotron": {"num_key_value_heads": 2},
    "PPOCRV5ServerDet": {"intraclass_block_config": _OCR_BLOCKS},
    "RecurrentGemma": {"num_hidden_layers": 3},
    "VitMatte": {"fusion_hidden_sizes": [8] * 4, "convstream_hidden_sizes": [8] * 3},
    "Xmod": {"default_language": "en_XX"},
    "Zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
    "Zamba2": {
        "num_hidden_layers": 2,
        "layers_block_type": ["mamba", "hybrid"],
        "hybrid_layer_ids": ...,
        "mamba_headdim": 32,
        "attention_head_dim": 32,
        "attention_hidden_size": 128,
    },
}

# Where a model's config has no default that works.
DEFAULTS = {}


def _series(config):
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": torch.randn(BATCH, past),
        "past_time_features": torch.randn(BATCH, past, 0),
        "past_observed_mask": torch.ones(BATCH, past),
        "future_values": torch.randn(BATCH, config.prediction_length),
        "future_time_features": torch.randn(BATCH, config.prediction_length, 0),
    }


INPUTS = {
    "ASTModel": lambda _: {"input_values": torch.randn(BATCH, 48, 32)},
    "InformerModel": _series,
    "TimeSeriesTransformerModel": _series,
}
for name in ("Informer", "TimeSeriesTransformer", "Autoformer"):
    FIELDS[name] = {"context_length": 16, "feature_size": ...}
FIELDS["Autoformer"]["context_length"] = 16
