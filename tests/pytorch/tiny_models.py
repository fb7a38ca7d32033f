"""Random models for the tests of `dispatcher.transformers`."""

import copy

import pytest
import torch
import transformers

from dispatcher.transformers import patch_model

# Weights this large make attention peaked, so that a wrong mask or position shows in the logits.
TINY = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SIZES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 1 / 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
}


def real_smollm2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            SMOLLM2, dtype=torch.bfloat16, attn_implementation="eager"
        )
        return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be had: {error}")


def random_model(family, device="cpu", **fields):
    config = transformers.AutoConfig.for_model(family, **TINY | fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager"
    )
    for name, weight in model.named_parameters():
        if "norm" in name or "sinks" in name:
            weight.add_(torch.randn_like(weight) / 4)
    return model.to(device).eval()


def on_our_kernels(model, patch=True):
    model = copy.deepcopy(model)
    model.set_attn_implementation("dispatcher")
    return patch_model(model) if patch else model


def left_padded(lengths, steps, device):
    """Tokens and their mask: prompts of these lengths, and `steps` tokens after each."""
    mask = torch.arange(max(lengths) + steps) >= max(lengths) - torch.tensor(lengths)[:, None]
    return (torch.randint(2, 300, mask.shape) * mask).to(device), mask.long().to(device)


def error_of(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
