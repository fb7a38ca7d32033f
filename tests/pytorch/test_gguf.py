"""`load_gguf`, on tiny random files. `make test-gguf` has real ones, and llama.cpp's opinion."""

import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_model
from transformers import AutoModelForCausalLM

from dispatcher import InputError, UnsupportedError
from dispatcher.ops.common.quantized.formats import GGUF_FORMATS
from dispatcher.torch import QuantizedEmbedding, QuantizedLinear
from dispatcher.transformers import load_gguf, patch_model
from tests.pytorch.gguf_files import FAMILIES, TYPES, matrices_of, tiny, with_rope
from tests.pytorch.tiny_models import error_of

TOKENS = torch.tensor([[5, 258, 17, 0, 99, 200]])
LIMIT = 0.02


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    contents, plain = tiny()
    return contents.write(tmp_path_factory.mktemp("gguf") / "whole.gguf"), plain


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_its_dequantized_model(family, one_device, tmp_path, capsys):
    contents, plain = tiny(family, **FAMILIES[family])
    model = load_gguf(contents.write(tmp_path / "tiny.gguf"), device=one_device)
    assert "Loading tiny.gguf: 100%" in capsys.readouterr().err
    assert (type(model), model.dtype, model.config._attn_implementation) == (
        type(plain),
        torch.bfloat16,
        "dispatcher",
    )
    assert not any(each.training for each in model.modules())
    assert {each.weight.dtype for each in matrices_of(model)} == {torch.uint8}
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
    assert model.generation_config.eos_token_id == [258, 257]
    assert error_of(logits(model), logits(plain)) < LIMIT


@pytest.mark.sweep
def test_every_type_in_one_file(one_device, tmp_path):
    types = ["f16", *GGUF_FORMATS, "bf16", "f32"]
    contents, plain = tiny(formats=types, num_hidden_layers=2)
    model = load_gguf(contents.write(tmp_path / "tiny.gguf"), device=one_device)
    matrices = matrices_of(model)
    assert [getattr(each, "weight_format", type(each)) for each in matrices] == [
        torch.nn.Embedding,
        *GGUF_FORMATS,
        *[torch.nn.Linear] * 2,
    ]
    assert error_of(logits(patch_model(model)), logits(plain)) < LIMIT


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3", "llama3.2"])
def test_scaled_rope_lasts_through_saving(kind, tmp_path):
    contents, plain = with_rope(kind)
    model = load_gguf(contents.write(tmp_path / "tiny.gguf"), torch.float32, "cpu")
    model.save_pretrained(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        each.set_attn_implementation("eager")
        assert error_of(logits(each), logits(plain)) < 1e-5
        torch.testing.assert_close(*(it.model.rotary_emb.inv_freq for it in (each, plain)), rtol=1e-5, atol=0)
    if kind == "llama3.2":
        assert model.config.rope_parameters == pytest.approx(plain.config.rope_parameters)


def test_a_model_built_around_it_draws_no_new_weights(tmp_path):
    path = tiny(formats=["f16", "q4_0"])[0].write(tmp_path / "tiny.gguf")
    model = load_gguf(path, device="cpu")
    model.init_weights()
    torch.testing.assert_close(model.state_dict(), load_gguf(path, device="cpu").state_dict(), rtol=0, atol=0)


def test_a_sliding_window_and_tied_floats(tmp_path):
    contents, plain = tiny("mistral", ["f16"], sliding_window=3, tie_word_embeddings=True)
    contents.metadata |= {"general.name": "Zephyr", "llama.attention.sliding_window": 3}
    model = load_gguf(contents.write(tmp_path / "tiny.gguf"), torch.float32, "cpu")
    model.set_attn_implementation("eager")
    assert error_of(logits(model), logits(plain)) < 1e-5


def test_split_files(whole, tmp_path):
    tiny()[0].write(tmp_path / "tiny.gguf", split_max_tensors=5, small_first_shard=True)
    parts, expected = sorted(tmp_path.iterdir()), load_gguf(whole[0], device="cpu").state_dict()
    assert len(parts) == 4
    for part in parts[::3]:
        torch.testing.assert_close(load_gguf(str(part), device="cpu").state_dict(), expected, rtol=0, atol=0)
    parts[2].rename(tmp_path / "alone.gguf")
    with pytest.raises(InputError, match=r"00003-of-00004\.gguf cannot be read: No such file"):
        load_gguf(parts[0])
    with pytest.raises(InputError, match="is one of 4 parts"):
        load_gguf(tmp_path / "alone.gguf")
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(InputError, match="is not the part that its name says: 3 of 4"):
        load_gguf(parts[0])


def test_parts_of_two_splits_do_not_pass_for_tied_embeddings(tmp_path):
    contents = tiny()[0]
    contents.write(tmp_path / "untied.gguf", split_max_tensors=7)
    del contents.tensors["output.weight"]
    contents.write(tmp_path / "tied.gguf", split_max_tensors=7)
    last = (tmp_path / "tied-00002-of-00002.gguf").replace(tmp_path / "untied-00002-of-00002.gguf")
    with pytest.raises(InputError, match="lack or repeat a tensor"):
        load_gguf(last)


def test_a_file_cut_anywhere_is_called_truncated(whole, tmp_path):
    data, start = whole[0].read_bytes(), gguf.GGUFReader(whole[0]).data_offset
    for size in (*range(4, 100, 7), *range(100, start, 97), start, len(data) // 2, len(data) - 32):
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(InputError, match=f"cut.gguf is truncated: it has {size:,} bytes"):
            load_gguf(tmp_path / "cut.gguf")


def after(data, word, skipped, new):
    at = data.index(word) + len(word) + skipped
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda data: b"", InputError, "is empty"),
        (lambda data: b"<!DOCTYPE html>", InputError, "is not a GGUF file$"),
        (lambda data: b"version https://git-lfs", InputError, "Git LFS pointer"),
        (lambda data: after(data, b"GGUF", 0, b"\x09"), InputError, "version 9"),
        (lambda data: after(data, b"GGUF", 0, b"\0\0\0\3"), UnsupportedError, "big-endian"),
        (lambda data: after(data, b"ggml.tokens", 8, struct.pack("<Q", 2**60)), InputError, "truncated"),
        (lambda data: after(data, b"general.name", 0, b"\x63"), InputError, "damaged"),
        (
            lambda data: after(data, b"ffn_up.weight", 20, b"\xc8"),
            UnsupportedError,
            "ffn_up.weight .* type 200",
        ),
    ],
)
def test_a_damaged_file(edit, error, message, whole, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(edit(whole[0].read_bytes()))
    with pytest.raises(error, match=message):
        load_gguf(tmp_path / "bad.gguf")


@pytest.fixture(scope="module")
def usual():
    return tiny()[0]


VECTOR = (np.ones(256, np.float32), TYPES.F32)


@pytest.mark.parametrize(
    ("part", "change", "error", "message"),
    [
        ("architecture", "gemma3", UnsupportedError, "family 'gemma3'; expected llama"),
        ("metadata", {"general.type": "adapter"}, UnsupportedError, "'adapter'"),
        ("metadata", {"llama.expert_count": 8}, UnsupportedError, "expert_count is 8"),
        ("metadata", {"llama.rope.dimension_count": 32}, UnsupportedError, "dimension_count is 32"),
        ("metadata", {"llama.rope.scaling.type": "longrope"}, UnsupportedError, "longrope"),
        ("metadata", {"llama.block_count": None}, InputError, "block_count is missing"),
        ("metadata", {"llama.block_count": 2**31}, InputError, "12 tensors, for 2147483648 layers"),
        ("metadata", {"llama.attention.head_count_kv": [2]}, InputError, "expected a positive int"),
        ("metadata", {"llama.feed_forward_length": 512}, InputError, "ffn_gate.weight has shape"),
        ("tensors", {"blk.0.ffn_up.weight": None}, InputError, "no tensor blk.0.ffn_up.weight"),
        ("tensors", {"rope_freqs.weight": VECTOR}, InputError, "rope_freqs.weight is not 32 positive"),
        ("tensors", {"blk.0.attn_q_norm.weight": VECTOR}, UnsupportedError, "no place for .*attn_q_norm"),
        (
            "tensors",
            {"blk.0.ffn_up.weight": (np.zeros((256, 74), np.uint8), TYPES.IQ2_XS)},
            UnsupportedError,
            "blk.0.ffn_up.weight is of type iq2_xs",
        ),
    ],
)
def test_a_model_that_we_would_get_wrong(part, change, error, message, usual, tmp_path, monkeypatch):
    if isinstance(change, dict):
        change = {key: value for key, value in (getattr(usual, part) | change).items() if value is not None}
    monkeypatch.setattr(usual, part, change)
    with pytest.raises(error, match=message):
        load_gguf(usual.write(tmp_path / "bad.gguf"))


def test_an_unknown_setting_is_named(usual, tmp_path, monkeypatch):
    monkeypatch.setitem(usual.metadata, "llama.logit_scale", 2.0)
    with pytest.warns(UserWarning, match="without regard to logit_scale"):
        load_gguf(usual.write(tmp_path / "odd.gguf"), device="cpu")


@pytest.mark.sweep
def test_generates_compiles_and_saves(one_device, tmp_path):
    contents, plain = tiny("qwen2", **FAMILIES["qwen2"])
    path = contents.write(tmp_path / "tiny.gguf")
    model = patch_model(load_gguf(path, device=one_device))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(TOKENS[:, 2:].to(one_device), **options)
    assert error_of(torch.cat(made.logits).cpu(), logits(plain, made.sequences)[0, -4:-1]) < LIMIT
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert error_of(logits(compiled), logits(plain)) < LIMIT

    model.model.norm.weight.detach().neg_()
    model.save_pretrained(tmp_path / "saved")
    torch.save(model, tmp_path / "pickled")
    again = patch_model(load_gguf(path, device=one_device))
    load_model(again, tmp_path / "saved" / "model.safetensors")
    for each in (again, torch.load(tmp_path / "pickled", weights_only=False)):
        assert isinstance(each.get_input_embeddings(), QuantizedEmbedding)
        assert torch.equal(logits(each), logits(model))


@pytest.mark.sweep
def test_lora_gets_the_gradients_that_it_gets_over_floats(one_device, tmp_path):
    peft = pytest.importorskip("peft")
    contents, plain = tiny()
    gradients = []
    for base in (load_gguf(contents.write(tmp_path / "tiny.gguf"), device=one_device), plain):
        base.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        tokens = TOKENS.to(base.device)
        model.train()(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([each.grad.cpu().flatten() for each in model.parameters() if each.requires_grad])
        )
        assert isinstance(base.model.layers[0].mlp.up_proj.base_layer, QuantizedLinear) == (base is not plain)
    assert error_of(*gradients) < 2 * LIMIT


@pytest.mark.sweep
def test_the_example_takes_a_file(whole):
    example = Path(__file__).parents[2] / "examples" / "generate.py"
    command = [sys.executable, example, "Hello", "--model", whole[0], "--tokens", "2"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr
