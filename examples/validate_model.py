"""Do a model's attention, RoPE and norms give the same on another GPU?

    pip install '.[transformers,isa]'
    python examples/validate_model.py HuggingFaceTB/SmolLM2-135M-Instruct --target cuda --target isa:gfx942
    python examples/validate_model.py openai/whisper-tiny --folder whisper

It captures the calls of `generate`, validates them on each target, and compares the saved runs. With no model
named, it makes a tiny random one. For a GPU in another machine, copy the folder there and run:

    dispatcher validate whisper/suite.toml --save there.validation
    dispatcher compare whisper/isa-gfx942.validation there.validation
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers

import dispatcher
from dispatcher.transformers import patch_model
from dispatcher.validation import compare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", nargs="?", help="a model of Llama's kind or Whisper, by name or folder")
parser.add_argument("--folder", type=Path, default="calls", help="for the capture and the saved runs")
parser.add_argument("--target", action="append", help="default: this GPU or emu:sm_80, and isa:gfx942")
parser.add_argument("--tokens", type=int, default=4, help="how many to generate")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
own = "emu:sm_80" if device == "cpu" else "hip" if torch.version.hip else "cuda"
settings = {"dtype": torch.bfloat16, "attn_implementation": "dispatcher"}

if options.model is None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=99, hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model = patch_model(transformers.AutoModelForCausalLM.from_config(config, **settings))
    inputs = torch.randint(3, 99, (1, 20))
elif transformers.AutoConfig.from_pretrained(options.model).model_type == "whisper":
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(options.model, **settings)
    chirp = torch.sin(torch.linspace(0, 150, 48000) ** 2).numpy()
    listen = transformers.AutoFeatureExtractor.from_pretrained(options.model)
    inputs = listen(chirp, sampling_rate=16000, return_tensors="pt").input_features.to(model.dtype)
else:
    model = patch_model(transformers.AutoModelForCausalLM.from_pretrained(options.model, **settings))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids

with dispatcher.capture(options.folder) as calls:
    model.to(device).eval().generate(inputs.to(device), max_new_tokens=options.tokens, do_sample=False)
print(calls)

saved = []
for target in options.target or [own, "isa:gfx942"]:
    saved.append(options.folder / f"{target.replace(':', '-')}.validation")
    report = dispatcher.validate(calls.suite, target, require_all=True, save=saved[-1])
    print(f"{target}: {report.summary}")
if len(saved) > 1:
    report = compare(*saved, html=options.folder / "report.html")
    print(f"compared: {report.summary}")
sys.exit(not report.passed)
