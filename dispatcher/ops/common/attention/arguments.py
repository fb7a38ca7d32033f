"""Checks of an attention call that need no tensor's data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from dispatcher.errors import InputError
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.common.attention.mods import check_mod_tensors
from dispatcher.ops.common.attention.problem import FmhaProblem, PackedProblem
from dispatcher.ops.common.kv_scales import check_scales
from dispatcher.plugin import DATA_TYPES, Scalar, TensorSpec, expect_integer, expect_tensor

REQUIRED = ("q", "k", "v")
OPTIONAL = (
    "problem", "scale", "bias", "alibi_slopes", "sinks", "seqlens_k", "cu_seqlens_q", "cu_seqlens_k",
    "block_table", "max_seqlen_q", "max_seqlen_k", "num_splits", "dropout_p", "dropout_seed",
)  # fmt: skip
FOLDABLE = (1e-6, 1e6)
"""Beyond this range, dividing ALiBi's slopes by a scale or folding it into the exponent could overflow."""
SCALARS = {
    "scale": Scalar(steps=FOLDABLE),
    "dropout_p": Scalar(0, 1, host_only=True),
    "dropout_seed": Scalar(-(2**63), 2**64 - 1, integer=True),
}
INDEX = np.dtype(np.int32)
MAX_SPLITS = 65535

_Q_AXES = {"b": "B", "h": "Hq", "s": "Sq", "t": "tokens"}
_K_AXES = {"h": "Hk", "s": "Sk", "t": "tokens", "p": "pages"}


def infer_problem(config: AttentionConfig, arguments: Mapping[str, Any]) -> FmhaProblem:
    """The sizes of a valid call. Raises `InputError` for any other."""
    has_operands = len(arguments) > len(REQUIRED) + ("scale" in arguments)
    if has_operands or config.dropout:
        _check_combination(config, arguments)
        _check_dropout(config, arguments)
    problem = _measure(config, arguments)
    if problem.nhead_q % problem.nhead_k if problem.nhead_k else problem.nhead_q:
        raise InputError(
            f"q has {problem.nhead_q} heads and k has {problem.nhead_k}; "
            "expected a whole number of query heads for each KV head"
        )
    if has_operands:
        _check_operands(config, arguments, problem)
        check_scales(arguments, config.fp8_cache, problem.nhead_k)
    if "bias" in arguments:
        _check_bias(config, arguments, problem)
    check_mod_tensors(config, arguments, bool(arguments["q"].size and problem.seqlen_k))
    if "problem" in arguments:
        _hold_against(arguments["problem"], problem)
    if config.mask == "causal":
        _check_causal(arguments, problem)
    return problem


def ambiguous_causal(found: str) -> InputError:
    return InputError(
        f"mask is 'causal' and {found}, where libraries disagree on its meaning; expected equal lengths, or "
        "mask 'top_left' (key j <= query i) or 'bottom_right' (j <= i + Sk - Sq, for a KV cache)"
    )


def _check_combination(config: AttentionConfig, arguments: Mapping[str, Any]) -> None:
    given = arguments.keys()
    if "cu_seqlens_k" in given:
        if "cu_seqlens_q" not in given:
            raise InputError("cu_seqlens_k came without cu_seqlens_q; packed sequences need both")
        for other in ("seqlens_k", "block_table"):
            if other in given:
                raise InputError(
                    f"cu_seqlens_k and {other} both say where the keys are; expected one of them"
                )
    elif "cu_seqlens_q" in given and "block_table" not in given:
        raise InputError("cu_seqlens_q came alone; expected cu_seqlens_k or block_table with it")
    if "block_table" in given and "seqlens_k" not in given:
        raise InputError(
            "block_table came without seqlens_k; a paged cache needs the length of each sequence"
        )
    for name in ("cu_seqlens_k", "block_table"):
        if name in given and config.vlayout == "c":
            raise InputError(f"{name} came with vlayout 'c'; packed and paged V need vlayout 'r'")


def _check_dropout(config: AttentionConfig, arguments: Mapping[str, Any]) -> None:
    for name in ("dropout_p", "dropout_seed"):
        if name in arguments and not config.dropout:
            raise InputError(f"{name} came, and the config has no dropout; expected dropout=True there")
        if name not in arguments and config.dropout:
            raise InputError(f"{name} is missing; a config with dropout needs dropout_p and dropout_seed")
    if isinstance(arguments.get("dropout_seed"), TensorSpec):
        expect_tensor(arguments, "dropout_seed", (np.dtype(np.int64), np.dtype(np.uint64)))


def _sizes(
    config: AttentionConfig, arguments: Mapping[str, Any], name: str, order: str, known: dict[str, int]
) -> dict[str, int]:
    """The size of each axis of a tensor whose axes are in `order`. Some are `known`."""
    tensor = expect_tensor(arguments, name, config.dtype if name == "q" else config.kv_dtype)
    sizes = dict(zip(order, tensor.shape, strict=False))
    if len(tensor.shape) == len(order) and known.items() <= sizes.items():
        return sizes
    paged = {"s": "page size"} if "p" in order else {}
    wanted = (_Q_AXES if name == "q" else _K_AXES) | paged | known
    meanings = {"b": "batch", "p": "pages", "h": "heads", "t": "tokens", "s": "length"}
    meanings |= {"d": "hdim_v" if name == "v" else "hdim_q"} | paged
    fields = f"layout {config.layout!r}" + (f" and vlayout {config.vlayout!r}" if name == "v" else "")
    raise InputError(
        f"{name} has shape {tensor.shape}; expected [{', '.join(str(wanted[a]) for a in order)}], "
        f"which is [{', '.join(meanings[a] for a in order)}]" + (f" under {fields}" if "b" in order else "")
    )


def _measure(config: AttentionConfig, arguments: Mapping[str, Any]) -> FmhaProblem:
    packed, paged = "cu_seqlens_q" in arguments, "block_table" in arguments
    hdim_q, hdim_v = config.hdim_q, config.hdim_v
    q = _sizes(config, arguments, "q", "thd" if packed else config.layout, {"d": hdim_q})
    batch = _count_sequences(arguments, q["t"]) if packed else q["b"]

    k_order = "pshd" if paged else "thd" if packed else config.layout
    k = _sizes(
        config, arguments, "k", k_order, {"d": hdim_q} if packed or paged else {"b": batch, "d": hdim_q}
    )
    _sizes(config, arguments, "v", "bhds" if config.vlayout == "c" else k_order, {**k, "d": hdim_v})

    if "seqlens_k" in arguments:
        expect_tensor(arguments, "seqlens_k", INDEX, [batch])
    if paged:
        slots = expect_tensor(arguments, "block_table", INDEX, [batch, "pages per sequence"]).shape[1]
        if k["s"] == 0 or (k["p"] == 0 and batch * slots):
            raise InputError(f"k has {k['p']} pages of {k['s']} keys; block_table needs at least 1 page of 1")
        seqlen_k = slots * k["s"]
    elif packed:
        expect_tensor(arguments, "cu_seqlens_k", INDEX, [batch + 1])
        seqlen_k = k["t"]
    else:
        seqlen_k = k["s"]
    kind, seqlen_q = (PackedProblem, q["t"]) if packed else (FmhaProblem, q["s"])
    return kind.measured(
        batch=batch,
        nhead_q=q["h"],
        nhead_k=k["h"],
        seqlen_q=seqlen_q,
        seqlen_k=seqlen_k,
        hdim_q=hdim_q,
        hdim_v=hdim_v,
    )


def _count_sequences(arguments: Mapping[str, Any], tokens: int) -> int:
    (entries,) = expect_tensor(arguments, "cu_seqlens_q", INDEX, ["sequences + 1"]).shape
    least = 2 if tokens else 1
    if entries < least:
        raise InputError(f"cu_seqlens_q has {entries} entries; expected at least {least}, from 0 to {tokens}")
    return int(entries) - 1


def _check_operands(config: AttentionConfig, arguments: Mapping[str, Any], problem: FmhaProblem) -> None:
    floats = (DATA_TYPES["fp32"], config.dtype)
    if "num_splits" in arguments:
        expect_integer(arguments, "num_splits", 1, MAX_SPLITS)
    if "sinks" in arguments:
        expect_tensor(arguments, "sinks", floats, [problem.nhead_q])
    if "alibi_slopes" in arguments:
        shape = expect_tensor(arguments, "alibi_slopes", floats).shape
        if shape not in ((problem.nhead_q,), (problem.batch, problem.nhead_q)):
            wanted = f"[{problem.nhead_q}] or [{problem.batch}, {problem.nhead_q}]"
            raise InputError(f"alibi_slopes has shape {shape}; expected {wanted}: one for each query head")
    # Where the lengths are in tensors, `check_lengths` holds the hints against them.
    if "max_seqlen_q" in arguments:
        expect_integer(arguments, "max_seqlen_q", 0 if "cu_seqlens_q" in arguments else problem.seqlen_q)
    if "max_seqlen_k" in arguments:
        varies = "cu_seqlens_k" in arguments or "seqlens_k" in arguments
        expect_integer(arguments, "max_seqlen_k", 0 if varies else problem.seqlen_k)


def _check_bias(config: AttentionConfig, arguments: Mapping[str, Any], problem: FmhaProblem) -> None:
    shape = expect_tensor(arguments, "bias", (config.dtype, DATA_TYPES["fp32"], np.dtype(bool))).shape
    full = (problem.batch, problem.nhead_q, problem.seqlen_q, problem.seqlen_k)
    padded = (1,) * (4 - len(shape)) + shape
    fits = [got in (1, want) for got, want in zip(padded, full, strict=False)]
    wanted = ", ".join(map(str, full))
    if "cu_seqlens_q" in arguments:
        # Only `check_lengths` knows the longest sequence.
        fits[2:] = [got > 0 or want == 0 for got, want in zip(padded[2:], full[2:], strict=False)]
        wanted = f"{full[0]}, {full[1]}, longest Sq, longest Sk"
    if len(shape) > 4 or not all(fits):
        raise InputError(
            f"bias has shape {shape}; expected one that broadcasts to [B, Hq, Sq, Sk] = [{wanted}]"
        )


def _hold_against(stated: object, found: FmhaProblem) -> None:
    if not isinstance(stated, FmhaProblem):
        came = f"a tensor of shape {stated.shape}" if isinstance(stated, TensorSpec) else f"{stated!r:.60}"
        raise InputError(f"problem is {came}; expected an FmhaProblem (pass the other operands by name)")
    for name, size in asdict(found).items():
        if getattr(stated, name) != size:
            raise InputError(f"problem has {name} = {getattr(stated, name)}, and the tensors have {size}")


def _check_causal(arguments: Mapping[str, Any], problem: FmhaProblem) -> None:
    """Refuses the calls whose shapes alone show a sequence with Sq != Sk."""
    queries, keys = problem.seqlen_q, problem.seqlen_k
    if "cu_seqlens_q" in arguments:  # Any of its tokens may be spare.
        return
    if "seqlens_k" not in arguments:
        if queries != keys:
            raise ambiguous_causal(f"there are {queries} queries and {keys} keys")
    elif queries > keys:
        raise ambiguous_causal(f"there are {queries} queries and room for {keys} keys in a sequence")
