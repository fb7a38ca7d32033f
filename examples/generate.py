"""Generates text with SmolLM2, through our attention, RoPE and RMSNorm.

    pip install '.[transformers]'
    python examples/generate.py "What is the capital of France?"

The first run downloads 270 MB. With no GPU, the kernels run on the emulator.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import dispatcher.transformers

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
parser.add_argument("--check", action="store_true", help="hold each attention call against the reference")
options = parser.parse_args()

dispatcher.transformers.register(check="auto" if options.check else "off")
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.bfloat16, attn_implementation="dispatcher"
)
model = dispatcher.transformers.patch_model(model).to("cuda" if torch.cuda.is_available() else "cpu")

tokenizer = AutoTokenizer.from_pretrained(options.model)
chat = [{"role": "user", "content": options.prompt}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=options.tokens, do_sample=False, streamer=streamer)
