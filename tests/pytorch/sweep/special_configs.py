"""What the general rules of `tiny` do not get right, by the name of the config."""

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
_SERIES = {"context_length": 16, "feature_size": ...}
_FULL_AND_SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_ASSISTANT = {
    "text_config": _FULL_AND_SLIDING
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
}
_CODEC = {
    "encoder_hidden_size": 2,
    "quantization_dim": 128,
    "semantic_model_config": {"feature_projection_input_dim": 160},
}
_SAM = {"image_size": 64}
_SAM_VIDEO = {
    "memory_encoder_hidden_size": 128,
    "memory_attention_hidden_size": 128,
    "memory_fuser_embed_dim": 128,
    "mask_downsampler_embed_dim": 128,
    "vision_config": {"fpn_hidden_size": 128},
    "prompt_encoder_config": {"hidden_size": 128},
    "mask_decoder_config": {"hidden_size": 128},
    "image_size": 64,
    "memory_attention_rope_feat_sizes": [4, 4],
    "memory_attention_num_attention_heads": 1,
}
_SAM_FEATURES = {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
_DEPTH_PRO_PART = {"image_size": 32, "patch_size": 16}

# Fields that replace the shrunk ones. `...` leaves a field to the config, and a dict amends a sub-config.
FIELDS = {
    "AST": {"max_length": 48, "num_mel_bins": 32},
    "Bamba": _MAMBA | {"attn_layer_indices": [1]},
    "Chameleon": {"vocabulary_map": {"<image>": 3}},
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 4}},
    "DiffusionGemmaText": _GEMMA4 | {"num_experts": 4, "moe_intermediate_size": 64},
    "Dory": {
        "initializer_range": 1.0,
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
    "Autoformer": _SERIES,
    "Informer": _SERIES,
    "TimeSeriesTransformer": _SERIES,
    "Blt": {"num_hidden_layers": 2},
    "CohereAsrV2AlignmentHead": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "CohereCompassText": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "DeepseekOcr2Text": {"mlp_layer_types": ["dense", "sparse"]},
    "DepthPro": {
        "patch_size": 32,
        "intermediate_hook_ids": [1, 0],
        "image_model_config": _DEPTH_PRO_PART,
        "patch_model_config": _DEPTH_PRO_PART,
        "fov_model_config": _DEPTH_PRO_PART,
    },
    "EfficientLoFTR": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 4.0},
        "head_dim": ...,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "out_features": [16, 16, 32, 64],
        "stage_num_blocks": [1] * 4,
    },
    "Emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "Gemma3": {"mm_tokens_per_image": 4},
    "ShieldGemma2": {"mm_tokens_per_image": 4, "yes_token_index": 5, "no_token_index": 6},
    "Gemma4Assistant": _ASSISTANT,
    "Gemma4UnifiedAssistant": _ASSISTANT,
    "HunYuanVLText": {"head_dim": 16},
    "Kolibri1_1": _FULL_AND_SLIDING
    | {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "index_num_heads": 2,
        "kv_source_layers": ...,
        "mlp_only_layers": [0],
    },
    "Llama4Vision": {"intermediate_size": 256},
    "LwDetrViT": {"image_size": 128, "num_windows": 4},
    "MistralLarge4Text": {
        "kv_source_layers": ...,
        "no_rope_layers": ...,
        "indexer_types": ...,
        "layer_types": ...,
    },
    "MoonshineStreaming": {"num_key_value_heads": 4},
    "NeuCodec": _CODEC,
    "Xcodec2": _CODEC,
    "PPOCRV6MediumDet": {"intraclass_block_config": _OCR_BLOCKS},
    "Qwen4ExpText": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "Sam2HieraDet": {
        "hidden_size": 8,
        "image_size": [64, 64],
        "blocks_per_stage": [1, 1, 2, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "num_attention_heads_per_stage": [1, 1, 2, 4],
        "window_size_per_stage": [8, 4, 2, 2],
        "global_attention_blocks": [3],
    },
    "Sam2Vision": _SAM_FEATURES | {"backbone_channel_list": [64, 32, 16, 8]},
    "Sam2PromptEncoder": _SAM,
    "Sam2VideoPromptEncoder": _SAM,
    "Sam2Video": _SAM_VIDEO,
    "EdgeTamPromptEncoder": _SAM,
    "EdgeTamVision": _SAM_FEATURES,
    "Sam3Vision": _SAM_FEATURES,
    "Sam3ViT": {"window_size": 2, "global_attn_indexes": [1]},
    "Sam3TrackerVideo": _SAM_VIDEO | {"image_size": 56},
    "Sapiens2": {"num_key_value_heads_per_layer": [4, 2] * 2},
    "Step3p7Text": {"sliding_window": 6},
    "Swin": {
        "image_size": 64,
        "window_size": 2,
        "embed_dim": 16,
        "num_heads": [1, 2, 4, 8],
        "hidden_size": ...,
        "depths": [1, 1, 2, 1],
        "patch_size": 4,
    },
    "VideoPrismVision": {"image_size": 36},
    "Vivit": {"image_size": 32},
    "VJEPA2": {"crop_size": 64, "pred_num_attention_heads": 4},
    "SuperPoint": {"keypoint_decoder_dim": 65, "max_keypoints": 16},
    "Xcodec": {"codebook_dim": 128},
    "Dots3NoteAudio": {"downsample_hidden_size": 64, "conv_output_size": 1024},
    "MllamaVision": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "MllamaText": {"cross_attention_layers": [1]},
    "Phi4MultimodalAudio": {"nemo_final_size": ...},
    "LwDetr": {"projector_scale_factors": [1.0], "num_feature_levels": ..., "group_detr": 1},
    "EdgeTamVideo": _SAM_VIDEO
    | {
        "perceiver_resampler_attention_head_dim": 64,
        "memory_attention_rope_k_sizes": [2, 2],
        "perceiver_resampler_num_latents_2d": 4,
        "perceiver_resampler_num_latents": 4,
    },
    "EdgeTamVideoPromptEncoder": _SAM,
    "WeatherNext2": {
        "mesh_splits": 1,
        "grid_latitudes": 3,
        "grid_longitudes": 4,
        "num_grid_to_mesh_edges": 9,
        "attention_bandwidth": 14,
    },
    "Qwen2_5OmniDiT": {
        "block_size": 4,
        "look_ahead_layers": [0],
        "look_backward_layers": [1],
        "enc_channels": [16] * 4 + [48],
        "enc_attention_channels": 16,
    },
    "PerceptionLM": {"vision_config": {"model_args": {"embed_dim": 64}}},
    "EsmFold2AtomEncoder": {"num_spatial_rope_pairs_per_axis": 2, "num_uid_rope_pairs": 2},
    "EsmFold2": {
        "single_inputs_size": 64 + 67,
        "atom_feature_dim": ...,
        "num_loops": 0,
        "sliding_window": 16,
    },
    "Sam3Video": {
        "detector_config": {
            "vision_config": {"fpn_hidden_size": 128},
            **{
                f"{part}_config": {"hidden_size": 128}
                for part in ("geometry_encoder", "detr_encoder", "detr_decoder", "mask_decoder")
            },
        },
        "low_res_mask_size": 16,
    },
    "SwitchTransformers": {"num_experts": 1},
    "Mimi": {"upsample_groups": 64},
    "LightGlue": {"keypoint_detector_config": {"descriptor_decoder_dim": 64}},
    "Zaya": {"num_experts_per_tok": 1},
}

# Here `eager` is itself broken: it adds a boolean mask, inverts an additive one, gets none, or raises.
REFERENCES = {
    "GroundingDinoConfig": {"": "eager", "text_config": "sdpa", "backbone_config": "eager"},
    "MMGroundingDinoConfig": {"": "eager", "text_config": "sdpa", "backbone_config": "eager"},
    "KyutaiSpeechToTextConfig": "sdpa",
    "Nemotron3_5AsrConfig": "sdpa",
    "Qwen2_5OmniDiTConfig": "sdpa",
    "NemotronAsrStreamingConfig": "sdpa",
    "NemotronAsrStreamingEncoderConfig": "sdpa",
}

# Arguments without which a config cannot be made at all.
_BERT, _DECODER = (
    {"model_type": "bert"},
    {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
)
DEFAULTS = {
    "Rag": {"question_encoder": {"model_type": "dpr"}, "generator": {"model_type": "bart"}},
    "EncoderDecoder": {"encoder": _BERT, "decoder": _DECODER},
    "SpeechEncoderDecoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "VisionEncoderDecoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "Gemma4Assistant": _ASSISTANT,
    "Gemma4UnifiedAssistant": _ASSISTANT,
}
