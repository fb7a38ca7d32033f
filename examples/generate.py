"""Generates text with SmolLM2 or a GGUF file, through our attention, RoPE and RMSNorm.

    pip install '.[transformers]'
    python examples/generate.py "What is the capital of France?"
    python examples/generate.py --model Qwen3-8B-Q4_K_M.gguf "And of Peru?"

The first run downloads 270 MB. With no GPU, the kernels run on the emulator.
"""

import argparse
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import dispatcher.transformers

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, a folder or a .gguf file"
)
parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
parser.add_argument("--check", action="store_true", help="hold each attention call against the reference")
options = parser.parse_args()
if options.prompt.lower().endswith(".gguf"):
    parser.error(f"the first argument is the prompt; give a file as --model {options.prompt}")

dispatcher.transformers.register(check="auto" if options.check else "off")
device = "cuda" if torch.cuda.is_available() else "cpu"
if options.model.lower().endswith(".gguf"):
    path = Path(options.model).expanduser()
    model = dispatcher.transformers.load_gguf(path, device=device)
    first_part = re.sub(r"-\d{5}-of-", "-00001-of-", path.name)  # It holds the vocabulary.
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=first_part)
else:
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, attn_implementation="dispatcher"
    ).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
dispatcher.transformers.patch_model(model)

if tokenizer.chat_template:
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
else:
    inputs = tokenizer(options.prompt, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
