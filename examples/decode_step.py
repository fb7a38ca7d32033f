"""A decode step over a paged fp8 cache, captured once and replayed as sequences come and go.

The step is two calls, whose tensors never change shape or address. Between replays the server only rewrites
their contents. With no GPU there is no graph, and the emulator runs the same calls.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dispatcher import FmhaKernelConfig, KvAppendConfig, setup_dispatcher

SLOTS, PAGES, PAGE_SIZE, MAX_PAGES = 3, 10, 16, 4
HEADS, KV_HEADS, HDIM = 8, 2, 64
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

types = {"data_type": "bf16", "kv_data_type": "fp8"}
append = setup_dispatcher(KvAppendConfig(hdim=HDIM, style="half", **types))
attend = setup_dispatcher(FmhaKernelConfig(hdim_q=HDIM, mask="bottom_right", **types))
caches = torch.zeros(2, PAGES, PAGE_SIZE, KV_HEADS, HDIM).to(torch.float8_e4m3fn).unbind()
scales = {"k_scale": 0.02, "v_scale": 0.02}


def new_tokens(count: int) -> Tensor:
    """Stands in for a model's fused projection."""
    return torch.randn(count, HEADS + 2 * KV_HEADS, HDIM, dtype=torch.bfloat16)


def split(qkv: Tensor) -> tuple[Tensor, ...]:
    return qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)


@dataclass
class Sequence:
    length: int
    final_length: int
    pages: list[int]


def tables_of(sequences: list[Sequence], counts: list[int]) -> dict[str, Tensor]:
    """Each sequence has so many new tokens, which its length includes. An idle slot has none."""
    tables = {
        "cu_seqlens_q": [sum(counts[:slot]) for slot in range(len(counts) + 1)],
        "seqlens_k": [each.length for each in sequences],
        "block_table": [each.pages + [-1] * (MAX_PAGES - len(each.pages)) for each in sequences],
    }
    return {name: torch.tensor(table, dtype=torch.int32) for name, table in tables.items()}


def grow(sequence: Sequence, count: int) -> None:
    sequence.length += count
    while len(sequence.pages) * PAGE_SIZE < sequence.length:
        sequence.pages.append(free_pages.pop())


def step() -> tuple[Tensor, Tensor]:
    q, *_ = append(*split(qkv), *caches, **tables, **scales)
    return q, attend(q, *caches, **tables, **scales)


IDLE = Sequence(0, 0, [])
slots, free_pages = [IDLE] * SLOTS, list(range(PAGES))
qkv, tables = new_tokens(SLOTS), tables_of(slots, [0] * SLOTS)
step()  # Compiles the kernels, which a capture cannot.
graph = torch.cuda.CUDAGraph() if qkv.is_cuda else None
if graph:
    with torch.cuda.graph(graph):
        q, out = step()

# The length of each prompt, and the tokens to generate after it.
waiting = [(30, 4), (5, 2), (15, 3), (40, 2), (1, 3)]
while waiting or any(each is not IDLE for each in slots):
    if waiting and IDLE in slots:  # A prompt has its own shape, so it stays outside the graph.
        prompt, generated = waiting.pop(0)
        sequence = slots[slots.index(IDLE)] = Sequence(0, prompt + generated, [])
        grow(sequence, prompt)
        own = tables_of([sequence], [prompt]) | scales
        attend(*append(*split(new_tokens(prompt)), *caches, **own), **own)

    counts = [int(each is not IDLE) for each in slots]
    for sequence, count in zip(slots, counts, strict=True):
        grow(sequence, count)
    qkv.copy_(new_tokens(SLOTS))
    for name, table in tables_of(slots, counts).items():
        tables[name].copy_(table)
    if graph:
        graph.replay()
    else:
        q, out = step()

    check = attend.verify(out, q, *caches, **tables, **scales)
    print(f"lengths {tables['seqlens_k'].tolist()}: {check}")
    assert check.passed
    for slot, sequence in enumerate(slots):
        if sequence.length == sequence.final_length:
            free_pages += sequence.pages
            slots[slot] = IDLE
