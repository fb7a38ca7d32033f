"""Inputs for any model, by the names of its arguments."""

import inspect

import torch

BATCH, TOKENS, FRAMES = 2, 12, 64


def setting(config, *names, default=None):
    """The first of these fields in the config, or in one of its parts."""
    parts = [getattr(config, name, None) for name in sorted(config.sub_configs, key=lambda n: "text" in n)]
    for each in (config, *filter(None, parts)):
        for name in names:
            if vars(each).get(name) is not None:
                return vars(each)[name]
    return default


def tokens(length=TOKENS):
    return torch.randint(5, 30, (BATCH, length))


def _first(value):
    return value[0] if isinstance(value, (list, tuple)) else value


def images(config):
    size = setting(config, "image_size", "img_size", default=64)
    size = size[-2:] if isinstance(size, (list, tuple)) else (size, size)
    return torch.randn(BATCH, setting(config, "num_channels", default=3), *size)


def _videos(config):
    frames = setting(config, "num_frames", "frames_per_clip", default=2)
    return torch.stack([images(config) for _ in range(frames)], 1)


def _patches(config):
    """Two images of 4 x 4 patches, as the towers of Qwen2-VL's kind take them."""
    patch = _first(setting(config, "patch_size", default=14))
    width = 3 * setting(config, "temporal_patch_size", default=1) * patch**2
    return [
        torch.randn(32, width),
        torch.randn(32, 2 * width),
        torch.randn(32, 3, patch, patch),
        torch.randn(1, 32, 3, patch, patch),
    ]


def _features(config):
    names = (
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "input_dim",
        "input_size",
    )
    bins = setting(config, *names, "feature_size", "input_feat_size", default=80)
    frames = 2 * min(setting(config, "max_source_positions", default=32), 1500)
    return [torch.randn(BATCH, bins, frames), torch.randn(BATCH, FRAMES, bins)]


def _choices(name, config):
    """Values that an argument of this name may want, the likeliest first."""
    width = setting(config, "hidden_size", "d_model", default=64)
    match name:
        case "input_ids":
            return [tokens()]
        case "decoder_input_ids":
            return [tokens(TOKENS - 3)]
        case "pixel_values":
            return [images(config), _videos(config)]
        case "pixel_values_videos":
            return [_videos(config)]
        case "input_features" | "audio_features":
            return _features(config)
        case "input_values":
            return [torch.randn(BATCH, 4000), torch.randn(BATCH, 1, 4000), *_features(config)]
        case "inputs_embeds" | "hidden_states" | "encoder_hidden_states" | "query_embeds":
            return [torch.randn(BATCH, TOKENS, width)]
    return []


def candidates(model, special=None):
    """Sets of inputs to try, the fullest first."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    if special:
        yield special(config)
        return
    names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if grid := next((name for name in names[:3] if "grid_thw" in name), None):
        for patches in _patches(config):
            yield {names[0]: patches, grid: torch.tensor([[1, 4, 4]] * 2)}
        return
    required = [name for name in names if parameters[name].default is inspect.Parameter.empty]
    if getattr(config, "add_cross_attention", False) and "encoder_hidden_states" in names:
        required.append("encoder_hidden_states")
    media = ("pixel_values", "input_features", "input_values", "pixel_values_videos")
    text = [name for name in ("input_ids", "decoder_input_ids") if name in names]
    for chosen in [[*text, name] for name in media if name in names] + [text, names[:1], ["inputs_embeds"]]:
        chosen = list(dict.fromkeys(required + chosen))
        choices = {name: _choices(name, config) for name in chosen}
        if "attention_mask" in required:
            choices["attention_mask"] = [None]
        if not chosen or not all(choices.values()) or not set(chosen) <= set(names):
            continue
        for index in range(max(map(len, choices.values()))):
            yield {name: values[min(index, len(values) - 1)] for name, values in choices.items()}


def ends_early(length):
    return (torch.arange(length) < torch.tensor([[length], [length - max(length // 6, 1)]])).long()


def padded(model, inputs):
    """The inputs with each likely set of masks. The second row ends early, so each query sees some key."""
    names = inspect.signature(model.forward).parameters
    masks = {}
    if "decoder_input_ids" in inputs and "decoder_attention_mask" in names:
        masks["decoder_attention_mask"] = ends_early(inputs["decoder_input_ids"].shape[1])
    if "pixel_mask" in names and "pixel_values" in inputs:
        height, width = inputs["pixel_values"].shape[-2:]
        masks["pixel_mask"] = ends_early(width)[:, None].expand(-1, height, -1)
    name = next(
        (each for each in ("attention_mask", "input_features_mask", "padding_mask") if each in names), None
    )
    main = inputs.get("input_ids", next((x for n, x in inputs.items() if "decoder" not in n), None))
    if name and isinstance(main, torch.Tensor) and main.shape[0] == BATCH:
        for length in [each for each in main.shape[1:3] if each > 3]:
            yield inputs | masks | {name: ends_early(length)}
    if masks:
        yield inputs | masks
