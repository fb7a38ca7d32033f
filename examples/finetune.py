"""Fine-tunes SmolLM2 on a small text through our attention, RoPE and RMSNorm, beside PyTorch's `sdpa`.

    pip install '.[transformers]'
    python examples/finetune.py

The first run downloads 270 MB. With no GPU, the kernels run on the emulator, and a step takes some seconds.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

import dispatcher.transformers

TEXT = """The lighthouse on Skerry Point is painted green, and its keeper is a retired baker.
Every evening she climbs ninety-one steps, and winds the clockwork that turns the lens.
Ships know the light by its rhythm: two long flashes, a pause, and one short flash.
In fog she rings a bronze bell instead."""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file with one example on each line")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--batch", type=int, default=2, help="examples in each step")
parser.add_argument("--rate", type=float, default=1e-4, help="AdamW's learning rate")
parser.add_argument("--save", type=Path, help="a folder for the tuned model")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
text = options.text.read_text("utf-8-sig") if options.text else TEXT
lines = [line for line in map(str.strip, text.splitlines()) if line]
if not lines:
    parser.error(f"{options.text} has no text")
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # Llama's and GPT-2's have none.


def trainer(attention: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Float32 weights, with bfloat16 arithmetic under autocast."""
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype="float32", attn_implementation=attention
    )
    return model.to(device).train(), torch.optim.AdamW(model.parameters(), options.rate, fused=True)


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: BatchEncoding) -> float:
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    with torch.autocast(device, torch.bfloat16):
        loss = model(batch.input_ids, batch.attention_mask, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


ours, theirs = trainer("dispatcher"), trainer("sdpa")
dispatcher.transformers.patch_model(ours[0])

print("step  dispatcher    sdpa")
for number in range(options.steps):
    chosen = [lines[(number * options.batch + offset) % len(lines)] for offset in range(options.batch)]
    batch = tokenizer(chosen, padding=True, truncation=True, return_tensors="pt").to(device)
    print(f"{number + 1:4}  {step(*ours, batch):10.4f}  {step(*theirs, batch):6.4f}", flush=True)

if options.save:
    ours[0].save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)
