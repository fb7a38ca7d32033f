"""Planted faults, each of which the default check must catch every time.

A trial gives a dispatcher, its inputs, and one wrong output for each seed.
"""

import os
import time
from functools import partial

import numpy as np

from dispatcher import setup_dispatcher
from tests.check.attention import normal, tiled, with_a_key_of_zeros
from tests.ops.fmha.inputs import on_cpu, sample
from tests.support import on_target, to_host

_LARGE = {"op": "fmha", "data_type": "bf16", "hdim_q": 128}
_SHAPE = (4, 32, 4096, 128)
_LARGEST_OF_OTHERS = {
    "RoPE": ({"op": "rope", "style": "half"}, {"batch": 4, "seqlen": 4096, "nhead_q": 32, "nhead_k": 8}),
    "GEMV": ({"op": "gemv", "weight_format": "q4_0"}, {"n": 28672, "k": 8192}),
    "softmax": ({"op": "reduce", "function": "softmax"}, {"rows": 1000, "length": 151936}),
    "rmsnorm": ({"op": "reduce", "function": "rmsnorm"}, {"rows": 8192, "length": 16384}),
}


def _spoiled(output, seed, rows, swapped):
    """A copy with that many consecutive rows zeroed, or swapped with the next as many."""
    wrong = output.clone() if hasattr(output, "clone") else output.copy()
    pieces = wrong.reshape(-1, rows * (output.shape[-1] if output.ndim > 1 else 1))
    at = int(np.random.default_rng(seed).integers(len(pieces) - 1))
    if swapped:
        pieces[[at, at + 1]] = pieces[[at + 1, at]]
    else:
        pieces[at] = 0
    return wrong


def large_attention(rows, swapped, gpu, seeds):
    import torch

    torch.manual_seed(0)
    inputs = {name: torch.randn(_SHAPE, dtype=torch.bfloat16, device="cuda") for name in "qkv"}
    fmha = setup_dispatcher(_LARGE, gpu)
    out = fmha(**inputs)
    assert fmha.verify(out, **inputs).passed
    for seed in seeds:
        yield fmha, inputs, _spoiled(out, seed, rows, swapped)


def large_attention_with_no_gpu(seeds):
    """All heads hold one head's numbers, since a CPU takes minutes to compute 128 different ones."""
    fmha = setup_dispatcher(_LARGE, "emu")
    head = normal(0, fmha.config.dtype, 1, *_SHAPE[2:3] * 2)
    inputs = {name: np.broadcast_to(x, _SHAPE).copy() for name, x in head.items()}
    out = np.broadcast_to(tiled(**head), _SHAPE)
    for seed in seeds:
        yield fmha, inputs, _spoiled(out, seed, _SHAPE[2], False)


def times_102(length, seeds):
    for seed in seeds:
        fmha = on_cpu(data_type="bf16")
        inputs = normal(seed, fmha.config.dtype, 1, length, length)
        yield fmha, inputs, (tiled(**inputs).astype(np.float32) * 1.02).astype(fmha.config.dtype)


def sums_in_16_bits(length, seeds):
    """In their mildest form: only the output's, and rounded only once for each tile of 128 keys."""
    for seed in seeds:
        inputs, causal = normal(seed, np.float16, 2**12 // length, length, length), seed % 4 in (1, 2)
        fmha = on_cpu(mask="causal" if causal else "no")
        yield fmha, inputs, tiled(**inputs, sums=np.float16, causal=causal)


def lost_tile(keys, seeds):
    """A single row of decoding, which gives the check the least to go by."""
    for seed in seeds:
        fmha = on_cpu(data_type=["bf16", "fp16"][seed % 2])
        inputs = normal(seed, fmha.config.dtype, 1, 1, keys)
        yield fmha, inputs, tiled(**inputs, skipped=np.random.default_rng(seed).integers(keys // 128))


def key_past_the_end(queries, seeds):
    for seed in seeds:
        fmha, keys = on_cpu(data_type="bf16"), [65, 4097, 1500, 65 + seed * 997 % 4032][seed % 4]
        inputs = sample(fmha.config, seed, batch=1, nhead_q=1, seqlen_q=queries, seqlen_k=keys)
        yield fmha, inputs, tiled(**with_a_key_of_zeros(inputs))


def long_gemv(length, factor, seeds):
    for seed in seeds:
        name = ["q4_0", "q4_1", "q8_0", "q4_k", "q6_k", "int8"][seed % 6]
        gemv = setup_dispatcher({"op": "gemv", "weight_format": name, "data_type": "bf16"}, "emu")
        sizes = {"n": 2**23 // length // 2, "k": length} | ({"x_type": "float"} if name == "int8" else {})
        inputs = gemv.op.sample_inputs(gemv.config, np.random.default_rng(seed), **sizes)
        yield gemv, inputs, (gemv.reference(**inputs) * factor).astype(inputs["x"].dtype)


def one_row(name, gpu, seeds):
    config, sizes = _LARGEST_OF_OTHERS[name]
    op = setup_dispatcher(config | {"data_type": "bf16"}, gpu)
    inputs = op.op.sample_inputs(op.config, np.random.default_rng(0), **sizes)
    inputs = {key: on_target(value, gpu) for key, value in inputs.items()}
    result = op.run(**inputs)
    assert result.check.screened == 1
    first, *others = result.outputs.values()
    first = to_host(first)
    for seed in seeds:
        yield op, inputs, (_spoiled(first, seed, 1, seed % 2), *others)


def caught(trial, seeds):
    """For each seed: whether the check failed, by how many times its threshold, and its seconds."""
    results = []
    for dispatcher, inputs, wrong in trial(seeds):
        start = time.perf_counter()
        check = dispatcher.verify(wrong, **inputs)
        ratio = max(check.max_ratio, check.trend.ratio if check.trend else 0)
        results.append((not (check.passed or check.inconclusive), ratio, time.perf_counter() - start))
    return results


def trials(gpu):
    on_gpu = {
        f"one {piece} {'swapped' if swapped else 'zeroed'}": partial(large_attention, rows, swapped, gpu)
        for piece, rows in (("head", 4096), ("tile", 128), ("row", 1))
        for swapped in (False, True)
    } | {f"one wrong row of {name}": partial(one_row, name, gpu) for name in _LARGEST_OF_OTHERS}
    return (on_gpu if gpu else {}) | {
        "one head zeroed, no GPU": large_attention_with_no_gpu,
        **{f"times 1.02, S {s}": partial(times_102, s) for s in (1024, 4096)},
        **{f"sums in 16 bits, S {s}": partial(sums_in_16_bits, s) for s in (1024, 4096)},
        **{f"tile left out of {keys}": partial(lost_tile, keys) for keys in (32768, 131072)},
        "key past the end, decode": partial(key_past_the_end, 1),
        "key past the end, prefill": partial(key_past_the_end, 200),
        "GEMV zeros, K 2^20": partial(long_gemv, 2**20, 0),
        "GEMV times 1.02, K 131072": partial(long_gemv, 2**17, 1.02),
    }


def report(pool, options):
    chosen = trials(options.gpu)
    halves = [range(first, options.tries, 2) for first in (0, 1)]
    pending = {
        name: [pool.submit(caught, trial, seeds) for seeds in halves] for name, trial in chosen.items()
    }
    print(f"\n{'Planted fault':30} caught  least ratio  most seconds, on {os.cpu_count()} busy cores")
    complete = True
    for name, futures in pending.items():
        found, ratios, seconds = zip(*(each for future in futures for each in future.result()), strict=True)
        print(f"{name:30} {sum(found):3}/{len(found)} {min(ratios):12.3g} {max(seconds):13.2f}", flush=True)
        complete &= all(found)
    for name in sorted(chosen.keys() & {"one row zeroed", "one head zeroed, no GPU"}):
        seconds = [each[2] for each in pool.submit(caught, chosen[name], range(3)).result()]
        print(f"{name}, on an idle machine: {max(seconds):.2f} s")
    return complete
