"""`make test-gguf`: real files from llama.cpp's quantizer, and llama.cpp's own answers.

It needs llama.cpp's programs on the PATH, and downloads SmolLM2. The files are kept in .toolchains/.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dispatcher.torch import QuantizedEmbedding, QuantizedLinear
from dispatcher.transformers import load_gguf
from tests.pytorch.gguf_files import FAMILIES, TYPES, Contents, matrices_of, tiny, with_rope
from tests.pytorch.tiny_models import error_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parents[2] / ".toolchains" / "smollm2"
MIXES = ["Q4_K_M", "Q5_K_M", "Q3_K_M", "Q2_K", "IQ4_XS", "Q8_0"]
PROMPT, NEW_TOKENS = "The capital of France is", 4


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def write_smollm2(path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    words, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.get_added_vocab()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    metadata = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": words,
        "token_type": [3 if word in special else 1 for word in words],
        "merges": [" ".join(pair) for pair in merges],
        "add_bos_token": False,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    weights = {
        name: (each.half().numpy(), TYPES.F16) if each.ndim == 2 else (each.float().numpy(), TYPES.F32)
        for name, each in model.requires_grad_(False).named_parameters()
    }
    Contents(model.config, weights, metadata | {"tokenizer.chat_template": tokenizer.chat_template}).write(
        path
    )


def smollm2(mix):
    path = FOLDER / f"{mix}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        write_smollm2(unfinished) if mix == "F16" else run(
            "llama-quantize", smollm2("F16"), unfinished, mix, 1
        )
        unfinished.rename(path)
    return path


def their_logits(path, prompt, folder):
    run("llama-debug", "-m", path, "-p", prompt, "-t", 1, "--save-logits", "--logits-output-dir", folder)
    return torch.from_numpy(np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32))


@pytest.fixture
def where(device_of):
    return "cuda" if torch.cuda.is_available() else device_of("emu:gfx942")


@pytest.mark.parametrize("mix", MIXES)
@torch.no_grad()
def test_smollm2(mix, where):
    path, tokenizer = smollm2(mix), AutoTokenizer.from_pretrained(MODEL)
    model = load_gguf(path, torch.float16, where)
    matrices = matrices_of(model)
    assert [type(each) for each in matrices] == [QuantizedEmbedding] + [QuantizedLinear] * 211

    prompt = tokenizer(PROMPT, return_tensors="pt").to(where)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**prompt, max_new_tokens=NEW_TOKENS, **options)
    tokens = ours.sequences.cpu()
    answer = tokenizer.decode(tokens[0])
    assert answer + "\n" == run("llama-simple", "-m", path, "-n", NEW_TOKENS, PROMPT)

    plain = AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file=path.name, dtype=torch.float32)
    assert {each.dtype for each in plain.parameters()} == {torch.float32}
    error = error_of(torch.cat(ours.logits).cpu(), plain(tokens[:, :-1]).logits[0, -NEW_TOKENS:])
    print(f"\n{mix}: {sorted({each.weight_format for each in matrices})}, error {error:.1e}, {answer!r}")
    assert error < 0.01


@pytest.mark.parametrize("case", [*FAMILIES, "linear", "yarn", "llama3", "llama3.2"])
@torch.no_grad()
def test_metadata_means_what_it_means_to_llama_cpp(case, where, tmp_path):
    """In float32, where llama.cpp does not quantize its activations."""
    contents, _ = tiny(case, ["f32"], **FAMILIES[case]) if case in FAMILIES else with_rope(case)
    path, prompt = contents.write(tmp_path / "tiny.gguf"), "Each of these bytes is one token."
    ours = load_gguf(path, torch.float32, where)(torch.tensor([list(prompt.encode())], device=where))
    assert error_of(ours.logits[0, -1].cpu(), their_logits(path, prompt, tmp_path)) < 0.005


def test_its_split_files(tmp_path):
    whole = tiny()[0].write(tmp_path / "whole.gguf")
    run("llama-gguf-split", "--split-max-tensors", 5, "--no-tensor-first-split", whole, tmp_path / "split")
    first = min(tmp_path.glob("split-*"))
    run("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    for path in (first, tmp_path / "merged.gguf"):
        torch.testing.assert_close(load_gguf(path).state_dict(), load_gguf(whole).state_dict())
