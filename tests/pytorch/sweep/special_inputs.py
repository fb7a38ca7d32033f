"""Inputs that the names of a model's arguments do not give away, by the name of the model."""

import sys

import torch
import transformers
from torch import ones, randn, tensor, zeros

from tests.pytorch.sweep.inputs import BATCH, TOKENS, ends_early, images, tokens


def _series(config):
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": randn(BATCH, past),
        "past_time_features": randn(BATCH, past, 0),
        "past_observed_mask": ones(BATCH, past),
        "future_values": randn(BATCH, config.prediction_length),
        "future_time_features": randn(BATCH, config.prediction_length, 0),
    }


def _robot(config):
    ids = tokens()
    ids = torch.cat([torch.full((BATCH, 16), config.vlm_config.image_token_id), ids], 1)
    return {
        "input_ids": ids,
        "pixel_values": images(config.vlm_config)[:, None],
        "pixel_attention_mask": ones(BATCH, 1, dtype=torch.bool),
        "attention_mask": torch.ones_like(ids),
        "noise": randn(BATCH, config.chunk_size, config.max_action_dim),
        "timestep": torch.rand(BATCH),
    }


def _assistant(config):
    text = config.text_config
    shared = {
        "sliding_attention": randn(2, BATCH, 2, TOKENS, 16),
        "full_attention": randn(2, BATCH, 2, TOKENS, 32),
    }
    return {
        "inputs_embeds": randn(BATCH, 1, 2 * config.backbone_hidden_size),
        "position_ids": tensor([[TOKENS]] * BATCH),
        "attention_mask": ends_early(TOKENS),
        "shared_kv_states": {kind: tuple(shared[kind]) for kind in text.layer_types},
    }


def _tracking(config):
    """A click on the first of two frames. The model is asked for both."""
    module = sys.modules[type(config).__module__.replace("configuration_", "modeling_")]
    size = config.image_size
    kind = getattr(module, type(config).__name__.replace("Config", "InferenceSession"))
    session = kind(video=randn(2, 3, size, size), video_height=size, video_width=size, dtype=torch.float32)
    click = {"point_coords": ones(1, 1, 1, 2), "point_labels": ones(1, 1, 1, dtype=torch.int32)}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    return {"inference_session": session, "frame_idx": 0, "then": {"frame_idx": 1}}


def _prompted_video(config):
    size = config.detector_config.vision_config.backbone_config.image_size
    session = transformers.Sam3VideoInferenceSession(randn(2, 3, size, size), size, size, dtype=torch.float32)
    prompt = session.add_prompt("cat")
    session.prompt_input_ids[prompt], session.prompt_attention_masks[prompt] = (
        tokens()[:1],
        ends_early(TOKENS)[1:],
    )
    return {"inference_session": session, "frame_idx": 0}


def _protein(_):
    """Four residues of eight atoms each."""
    residues, atoms = torch.arange(4)[None], torch.arange(32)[None] // 8
    atom_inputs = transformers.models.esmfold2.modeling_esmfold2.EsmFold2AtomInputs(
        randn(1, 32, 3),
        zeros(1, 32),
        ends_early(32)[1:].bool(),
        torch.randint(9, (1, 32)),
        torch.randint(9, (1, 32, 4)),
        atoms,
        atoms,
    )
    return (
        dict.fromkeys(("token_index", "residue_index", "res_type"), residues)
        | dict.fromkeys(("asym_id", "sym_id", "entity_id", "mol_type"), 0 * residues)
        | {"token_bonds": zeros(1, 4, 4, 1), "attention_mask": residues >= 0, "atom_inputs": atom_inputs}
    )


def _audio(*shape, frames):
    return lambda config: {"input_features": randn(BATCH, *shape), "input_features_mask": ends_early(frames)}


def _flat_patches(width):
    places = torch.stack([torch.arange(16) // 4, torch.arange(16) % 4], -1).expand(BATCH, -1, -1)
    return torch.cat([places + 1, randn(BATCH, 16, width)], -1)


def _strip_of_patches(config):
    return {
        "pixel_values": randn(1, 3, config.patch_size, 32 * config.patch_size),
        "target_sizes": tensor([[4, 4]] * 2),
        "use_vit_merger": False,
    }


def _chunks_of_audio(config):
    return {"input_features": randn(config.num_mel_bins, 100), "feature_lens": tensor([60, 40])}


def _codec(_):
    return {"input_values": randn(BATCH, 1, 8 * 320), "input_features": randn(BATCH, 8, 160)}


def _pairs(_):
    """In blocks, so that pooling leaves the places unlike."""
    return {
        "pixel_values": torch.kron(8 * randn(1, 2, 1, 2, 2), ones(1, 1, 3, 32, 32)) + randn(1, 2, 3, 64, 64)
    }


def _line_of_text(_):
    return {"pixel_values": randn(BATCH, 3, 96, 128)}


def _molmo(config):
    return {"pixel_values": randn(BATCH, config.num_position_embeddings, 3 * config.patch_size**2)}


INPUTS = {
    "ASTModel": lambda _: {"input_values": randn(BATCH, 48, 32)},
    "AudioFlamingo3Encoder": _audio(128, 64, frames=64),
    "DepthProModel": lambda _: {"pixel_values": randn(1, 3, 128, 128)},
    "DiffusionGemmaModel": lambda _: {"input_ids": tokens()},
    "Dots3NoteAudioModel": lambda c: {
        "input_features": randn(BATCH, 128, 64),
        "chunk_sample_lengths": tensor([10240, 8000]),
    },
    "DeepseekOcr2VisionEncoder": lambda _: {"inputs_embeds": randn(BATCH, TOKENS, 64), "num_patches": 6},
    "Blip2QFormerModel": lambda _: {
        "query_embeds": randn(BATCH, TOKENS, 64),
        "encoder_hidden_states": randn(BATCH, 5, 64),
    },
    "EdgeTamVideoModel": _tracking,
    "WeatherNext2Model": lambda c: {
        "grid_features": randn(1, c.num_grid_input_channels - 3, 3, 4),
        "global_features": randn(1, c.num_mesh_input_channels - 3),
        "noise": randn(1, c.noise_channels),
        "attention_mask": torch.rand(3, 1, 14, 42) < 0.7,
    },
    "Qwen2_5OmniToken2WavDiTModel": lambda c: {
        "hidden_states": randn(1, 24, c.mel_dim),
        "condition_vector": randn(1, 24, c.mel_dim),
        "speaker_embedding": randn(1, 24, c.enc_emb_dim),
        "quantized_code": tokens()[:1],
        "time_step": torch.rand(1),
        "apply_cfg": False,
    },
    "EsmFold2Model": _protein,
    "Sam3VideoModel": _prompted_video,
    "EdgeTamModel": lambda _: {
        "image_embeddings": [randn(1, 8, 16, 16), randn(1, 16, 8, 8), randn(1, 64, 4, 4)]
    },
    "EfficientLoFTRModel": _pairs,
    "Florence2VisionBackbone": lambda _: {"hidden_states": randn(1, 3, 64, 64)},
    "FunAsrNanoEncoder": lambda c: _audio(TOKENS, c.input_size, frames=TOKENS)(c),
    "Gemma4AssistantForCausalLM": _assistant,
    "Gemma4UnifiedAssistantForCausalLM": _assistant,
    "Gemma4VisionModel": lambda c: {
        "pixel_values": torch.rand(BATCH, 36, 3 * c.patch_size**2),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).expand(BATCH, -1, -1),
    },
    "GraniteSpeech5Encoder": lambda _: {"input_features": randn(BATCH, 64, 320)},
    "IdeficsModel": lambda c: {
        "input_ids": tokens(),
        "pixel_values": images(c)[:, None],
        "image_attention_mask": ones(BATCH, TOKENS, 1),
    },
    "Idefics2PerceiverResampler": lambda _: {
        "context": randn(BATCH, TOKENS, 64),
        "attention_mask": ends_early(TOKENS),
    },
    "InformerModel": _series,
    "JevForDecision": lambda _: {
        "input_ids": tokens()[:1],
        "marks": tensor([[5]]),
        "num_options": tensor([[2]]),
        "question_type_ids": tensor([[0]]),
    },
    "Kosmos2_5VisionModel": lambda c: {"flattened_patches": _flat_patches(c.patch_embed_hidden_size)},
    "LightGlueForKeypointMatching": _pairs,
    "LiquidCodecModel": _audio(1923, 48, frames=48),
    "MiniCPMOcrVisionModel": _strip_of_patches,
    "MiniCPMV4_6VisionModel": _strip_of_patches,
    "MiniCPMV4_7VisionModel": _strip_of_patches,
    "MllamaVisionModel": lambda c: {
        "pixel_values": randn(1, 1, 4, 3, c.image_size, c.image_size),
        "aspect_ratio_ids": tensor([[2]]),
        "aspect_ratio_mask": tensor([[[1, 1, 0, 0]]]),
    },
    "MllamaForCausalLM": lambda _: {"input_ids": tokens(), "cross_attention_states": randn(BATCH, 5, 64)},
    # In transformers 5.17, `eager` is causal only if it is given a mask.
    "MoshiForCausalLM": lambda _: {"input_ids": tokens(), "attention_mask": ones(BATCH, TOKENS).long()},
    "Molmo2VisionModel": _molmo,
    "Molmo3VisionModel": _molmo,
    "MuseGlimmerAssistantModel": lambda c: {
        "noise_embeds": randn(BATCH, 4, 64),
        "context_hidden_states": randn(BATCH, 8, 64 * len(c.target_layer_ids)),
    },
    "Nemotron3_5AsrForRNNT": lambda c: {
        "input_features": randn(BATCH, 128, c.encoder_config.num_mel_bins),
        "decoder_input_ids": tokens(),
        "prompt_ids": tensor([1, 2]),
    },
    "NemotronAsrStreamingEncoder": lambda c: {"input_features": randn(BATCH, 128, c.num_mel_bins)},
    "NeuCodecModel": _codec,
    "OneFormerModel": lambda c: {"pixel_values": images(c), "task_inputs": tokens(c.task_seq_len)},
    "PatchTSTModel": lambda c: {"past_values": randn(BATCH, c.context_length, c.num_input_channels)},
    "Phi4MultimodalAudioModel": lambda c: {"hidden_states": randn(BATCH, 64, c.input_size), "mask": None},
    "PI0ForConditionalGeneration": lambda c: _robot(c) | {"state": randn(BATCH, c.max_state_dim)},
    "PI05ForConditionalGeneration": _robot,
    "Pix2StructForConditionalGeneration": lambda c: {
        "flattened_patches": _flat_patches(c.vision_config.patch_embed_hidden_size),
        "decoder_input_ids": tokens(),
    },
    "PPDocLayoutV2ReadingOrder": lambda _: {
        "boxes": torch.randint(0, 99, (BATCH, TOKENS, 4)).cumsum(-1),
        "labels": zeros(BATCH, TOKENS, dtype=torch.long),
        "mask": ends_early(TOKENS).bool(),
    },
    "PPOCRV5MobileRecForTextRecognition": _line_of_text,
    "PPOCRV6SmallRecEncoderWithSVTR": lambda _: {"hidden_states": randn(BATCH, 384, 1, TOKENS)},
    "Qwen2_5OmniAudioEncoder": _chunks_of_audio,
    "Qwen3OmniMoeAudioEncoder": _chunks_of_audio,
    "Qwen3ASREncoder": lambda c: _audio(c.num_mel_bins, 2 * c.n_window, frames=2 * c.n_window)(c),
    "RagModel": lambda c: {
        "context_input_ids": tokens().repeat(c.n_docs, 1),
        "context_attention_mask": ends_early(TOKENS).repeat(c.n_docs, 1),
        "doc_scores": randn(BATCH, c.n_docs),
        "decoder_input_ids": tokens(),
    },
    "Sam2VideoModel": _tracking,
    "Sam3TrackerVideoModel": _tracking,
    "TimesFmModel": lambda _: {
        "past_values": randn(BATCH, 256),
        "past_values_padding": zeros(BATCH, 256),
        "freq": zeros(BATCH, 1, dtype=torch.long),
    },
    "TimesFm2_5Model": lambda _: {"past_values": randn(BATCH, 256)},
    "TimeSeriesTransformerModel": _series,
    "UdopForConditionalGeneration": lambda c: {
        "input_ids": tokens(),
        "bbox": torch.rand(BATCH, TOKENS, 4),
        "pixel_values": images(c),
        "decoder_input_ids": tokens(),
    },
    "VideoLlama3VisionModel": lambda c: {
        "pixel_values": randn(32, 3 * c.patch_size**2),
        "grid_thw": tensor([[1, 4, 4]] * 2),
        "merge_sizes": tensor([2, 2]),
    },
    "VoxtralRealtimeTextModel": lambda _: {"input_ids": tokens(), "t_cond": randn(1, 64)},
    "XcodecModel": lambda _: {"input_values": randn(BATCH, 1, 3200)},
    "Xcodec2Model": _codec,
}
