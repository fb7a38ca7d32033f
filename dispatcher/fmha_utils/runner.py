"""Runs one config on NumPy arrays, under the library's own check."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from dispatcher import Check, Dispatcher, Result
from dispatcher.core.contract.lenient import summary
from dispatcher.errors import DispatcherError, InputError, MismatchError
from dispatcher.fmha_utils.config import FmhaKernelConfig, mask_name, translate
from dispatcher.fmha_utils.tiles import Tile, near_tile, tile_of, wanted_tile
from dispatcher.ops import fmha
from dispatcher.ops.common.attention.arguments import OPTIONAL
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.plugin import Array, DType, is_float, nearest

FAILURES = (DispatcherError, ValidationError)

_OPERANDS = tuple(name for name in OPTIONAL if name != "problem")
_DROPOUT = {"dropout_p": 0.2, "dropout_seed": 1}
"""What Composable Kernel's runner always takes."""
_FLOAT32 = np.dtype(np.float32)
_WINDOW = ("window_left", "window_right")
_BIASES = {0: "no", 1: "bias", 2: "alibi"}


def reason(error: Exception) -> str:
    return summary(error) if isinstance(error, ValidationError) else str(error)


@dataclass
class FmhaResult:
    """On an emulator, `time_ms` and `tflops` are NaN."""

    success: bool
    output: Array | tuple[Array, ...] | None = None
    time_ms: float = 0.0
    tflops: float = 0.0
    error: str = ""
    lse: Array | None = None
    check: Check | None = None
    """The library's verdict on the output."""
    dbias: Array | None = None
    tile: tuple[int, int] | None = None
    """The queries and keys of the tile that ran: ours that is nearest to `tile_m0` and `tile_n0`."""


class FmhaRunner:
    """What a successful set-up gives."""

    def __init__(
        self, config: FmhaKernelConfig, target: str | None, kernel_count: int, library_path: str
    ) -> None:
        self.kernel_count = kernel_count
        self.library_path = library_path
        self.target = target
        self._config = replace(config)
        self._dispatchers: dict[tuple[AttentionConfig, Tile], Dispatcher] = {}

    def run(
        self,
        Q: Array,
        K: Array,
        V: Array,
        prob: fmha.FmhaProblem,
        mask_type: int | str | None = None,
        bias_type: int | None = None,
        has_lse: int = 0,
        has_dropout: int = 0,
        has_logits: int = 0,
        has_sink: int = 0,
        **options: Any,
    ) -> FmhaResult:
        """Casts Q, K and V to the config's type, runs and checks. docs/fmha-utils.md lists the options."""
        flags = {"lse": has_lse, "dropout": has_dropout, "logits": has_logits, "sink": has_sink}
        return self._run("fwd", {"Q": Q, "K": K, "V": V}, prob, mask_type, bias_type, flags, options)

    def run_bwd(
        self,
        Q: Array,
        K: Array,
        V: Array,
        out: Array,
        LSE: Array,
        dO: Array,
        prob: fmha.FmhaProblem,
        data_type: str | None = None,
        mask_type: int | str | None = None,
        bias_type: int | None = None,
        has_dropout: int = 0,
        has_dbias: int = 0,
        is_deterministic: int = 0,
        is_group_mode: int | None = None,
        is_store_randval: int = 0,
        tile_n0: int | None = None,
        **options: Any,
    ) -> FmhaResult:
        """As `run`, and the output is (dQ, dK, dV). `tile_n0` takes the place of the config's."""
        tensors = {"dO": dO, "Q": Q, "K": K, "V": V, "out": out, "LSE": LSE}
        flags = {"dropout": has_dropout, "dbias": has_dbias, "deterministic": is_deterministic}
        options |= {
            "data_type": data_type,
            "is_group_mode": is_group_mode,
            "is_store_randval": is_store_randval,
            "tile_n0": tile_n0,
        }
        return self._run("bwd", tensors, prob, mask_type, bias_type, flags, options)

    def _run(
        self,
        family: str,
        tensors: dict[str, Array],
        prob: fmha.FmhaProblem,
        mask_type: int | str | None,
        bias_type: int | None,
        flags: dict[str, Any],
        options: dict[str, Any],
    ) -> FmhaResult:
        config, tile = self._config, None
        keys = options.pop("tile_n0") if family == "bwd" else None
        try:
            wanted = wanted_tile(config.tile_m0, config.tile_n0 if keys is None else keys)
            asked = replace(
                config,
                family=family,
                mask=_agreed("mask", mask_name("mask", config.mask), _mask_of(mask_type)),
                bias=_agreed("bias", config.bias, _bias_of(bias_type)),
            )
            vars(asked).update({name: True for name, flag in flags.items() if flag})
            fields, operands = _read_options(asked, options)
            native = translate(asked, self.target).model_copy(update=fields)
            if (native, wanted) not in self._dispatchers:
                self._dispatchers[native, wanted] = near_tile(native, wanted)
            dispatcher = self._dispatchers[native, wanted]
            cast = [
                _cast(name, x, _FLOAT32 if name == "LSE" else native.dtype) for name, x in tensors.items()
            ]
            operands = (_DROPOUT if native.dropout else {}) | operands
            tile = tile_of(dispatcher.explain(*cast, problem=prob, **operands))
            return _report(dispatcher.run(*cast, problem=prob, **operands), "", tile)
        except MismatchError as error:
            return _report(error.result, str(error), tile)
        except FAILURES as error:
            return FmhaResult(False, error=reason(error))

    def cleanup(self) -> None:
        """Forgets what earlier runs planned. No device memory outlives a run, and the runner stays usable."""
        self._dispatchers.clear()


def _mask_of(mask_type: int | str | None) -> str | None:
    return None if mask_type is None else mask_name("mask_type", mask_type)


def _bias_of(bias_type: int | None) -> str | None:
    if bias_type is not None and not (np.isscalar(bias_type) and bias_type in _BIASES):
        raise InputError(f"bias_type is {bias_type!r:.60}; expected 0 (none), 1 (element-wise) or 2 (ALiBi)")
    return None if bias_type is None else _BIASES[bias_type]


def _agreed(field: str, configured: str, given: str | None) -> str:
    if given is not None and configured not in ("no", given):
        raise InputError(
            f"{field}_type means {given!r} and the config's {field} is {configured!r}; expected one"
        )
    return configured if given is None else given


def _read_options(asked: FmhaKernelConfig, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the library's config that this run sets, and its operands."""
    # These can only repeat what is settled.
    settled: dict[str, tuple[object, ...]] = {
        "data_type": (asked.data_type,),
        "is_v_rowmajor": (int(asked.vlayout == "r"),),
        "is_group_mode": (int(asked.mode == "group"),),
        "api_family": ("fwd", "splitkv") if asked.family == "fwd" else ("bwd",),
        "perm": (1,),
        "has_skip": (0,),
        "is_store_randval": (0,),
    }
    known = (*settled, *_WINDOW, "logits_soft_cap", *_OPERANDS)
    given = {name: value for name, value in options.items() if value is not None}
    if np.array_equal(given.get("logits_soft_cap", 0), 0):  # How scripts say that there is no cap.
        given.pop("logits_soft_cap", None)
    for name, value in given.items():
        if name not in known:
            raise InputError(f"run has no argument {name!r}{nearest(name, known)}")
        if name in settled and not (np.isscalar(value) and value in settled[name]):
            wanted = " or ".join(map(repr, settled[name]))
            raise InputError(f"{name} is {value!r:.60}; expected {wanted} with this config")
    needs = {
        "bias": (asked.bias == "bias", "an element-wise bias"),
        "alibi_slopes": (asked.bias == "alibi", "ALiBi"),
        "logits_soft_cap": (asked.logits, "a soft cap on the logits"),
        "sinks": (asked.sink, "a sink"),
        "block_table": (asked.paged_kv, "paged KV"),
        "cu_seqlens_q": (asked.mode == "group", "group mode"),
    }
    for name, (needed, feature) in needs.items():
        if needed and name not in given:
            raise InputError(f"{feature} is asked for, and its data is missing; expected the argument {name}")
    fields = {"softcap": given.get("logits_soft_cap")}
    fields |= {name: given[name] for name in _WINDOW if not np.array_equal(given.get(name, -1), -1)}
    return fields, {name: given[name] for name in _OPERANDS if name in given}


def _cast(name: str, array: Array, dtype: DType) -> Array:
    if not isinstance(array, np.ndarray) or not (is_float(array.dtype) or array.dtype.kind in "iu"):
        came = f"an array of {array.dtype}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        raise InputError(f"{name} is {came}; expected a NumPy array of real numbers")
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast is not array and (overflows := np.isinf(cast) & np.isfinite(array)).any():
        raise InputError(f"{name} holds {array[overflows][0]}; expected values within the range of {dtype}")
    return cast


def _report(result: Result, error: str, tile: Tile | None) -> FmhaResult:
    found = {name: x if x.dtype == np.float16 else x.astype(_FLOAT32) for name, x in result.outputs.items()}
    output = found["out"] if "out" in found else (found["dq"], found["dk"], found["dv"])
    lse, dbias = found.get("lse"), found.get("dbias")
    return FmhaResult(not error, output, result.time_ms, result.tflops, error, lse, result.check, dbias, tile)
