"""Composable Kernel's description of a kernel, and what it means here."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from dispatcher.errors import InputError, UnsupportedError
from dispatcher.fmha_utils.hardware import detect_gpu_arch, target_for
from dispatcher.ops import fmha
from dispatcher.ops.common.attention.config import AttentionConfig
from dispatcher.ops.fmha_bwd import FmhaBackwardConfig

MASKS = ("no", "top_left", "bottom_right")
BACKWARD = ("bwd", "bwd_dot_do_o", "bwd_dq_dk_dv", "bwd_convert_dq")
"""Each stage stands for the whole pass."""
FAMILIES = ("fwd", "fwd_splitkv", *BACKWARD)

_MASK_SYNONYMS = {0: "no", "no_mask": "no", 1: "top_left", "causal": "top_left", 2: "bottom_right"}
_FLAGS = ("lse", "dropout", "logits", "paged_kv", "sink", "deterministic", "dbias")
_SIGNATURE = (
    "family", "data_type", "mode", "vlayout", "hdim_q", "hdim_v", "mask", "bias", "qscale", "rope",
    "dropout_variant",
)  # fmt: skip
# For each field, the values that can run, and what is missing for any other.
_SUPPORT: dict[str, tuple[tuple[object, ...], str]] = {
    "family": (FAMILIES, "there is no such kernel"),
    "data_type": (("fp16", "bf16", "fp32"), "attention has no fp8 or other kernel"),
    "mode": (("batch", "group"), "there is no such mode"),
    "bias": (("no", "bias", "alibi"), "there is no such bias"),
    "qscale": (("no",), "attention has no quantized kernel"),
    "rope": (("none",), "RoPE is an op of its own, dispatcher.RopeConfig"),
    "dropout_variant": (
        ("", "no", "dropout_wg16", "dropout_wg32", "p"),
        "no kernel stores its random values",
    ),
}


def mask_name(argument: str, mask: Any) -> str:
    """One of `MASKS`, from its number or any of its names."""
    name = _MASK_SYNONYMS.get(mask, mask) if getattr(mask, "__hash__", None) else None
    if name not in MASKS:
        raise InputError(
            f"{argument} is {mask!r:.60}; expected 0 ('no'), 1 ('top_left' or 'causal') or 2 ('bottom_right')"
        )
    return str(name)


@dataclass
class FmhaKernelConfig:
    """Any values can be stored. Set-up fails, with the reason, for those that cannot run."""

    family: str = "fwd"
    data_type: str = "fp16"
    mode: str = "batch"
    vlayout: str = "r"
    hdim_q: int = 128
    hdim_v: int = 128
    gfx_arch: str = field(default_factory=detect_gpu_arch)

    mask: str = "no"
    bias: str = "no"
    qscale: str = "no"
    rope: str = "none"
    lse: bool = False
    dropout: bool = False
    logits: bool = False
    paged_kv: bool = False
    sink: bool = False

    # The queries and the keys of a block. We take the nearest tile that we have.
    tile_m0: int = 128
    tile_n0: int = 128
    # These tune Composable Kernel's kernels. They are kept, and steer nothing here.
    tile_k0: int = 32
    tile_n1: int = 128
    tile_k1: int = 32
    tile_k0max: int = 128
    wave_m0: int = 4
    wave_n0: int = 1
    wave_k0: int = 1
    wave_m1: int = 4
    wave_n1: int = 1
    wave_k1: int = 1
    wave_m2: int = 1
    wave_n2: int = 1
    wave_k2: int = 1
    warp_m0: int = 32
    warp_n0: int = 32
    warp_k0: int = 16
    warp_m1: int = 32
    warp_n1: int = 32
    warp_k1: int = 16
    warp_m2: int = 16
    warp_n2: int = 16
    warp_k2: int = 16
    pad_s: int = 1
    pad_sk: int = 1
    pad_d: int = 1
    pad_dv: int = 1
    pipeline: str = "qr_async"
    block_per_cu: int = -1
    num_wave_groups: int = 1
    tile_bwd6: int = 0
    tile_bwd7: int = 0
    tile_bwd8: int = 0
    tile_tag: str = ""
    use_trload: bool = False

    # These do steer the backward pass.
    deterministic: bool = False
    dbias: bool = False
    dropout_variant: str = ""

    @property
    def tile(self) -> tuple[int, ...]:
        """The `tile_*` sizes, in order; the last three only where the backward pass has them."""
        usual = (self.tile_m0, self.tile_n0, self.tile_k0, self.tile_n1, self.tile_k1, self.tile_k0max)
        longer = self.family == "bwd_dq_dk_dv" and self.tile_bwd6
        return (*usual, self.tile_bwd6, self.tile_bwd7, self.tile_bwd8) if longer else usual

    @property
    def wave(self) -> tuple[int, ...]:
        """The `wave_*` fields, in order."""
        return self._by_stage("wave")

    @property
    def warp(self) -> tuple[int, ...]:
        """The `warp_*` fields, in order."""
        return self._by_stage("warp")

    @property
    def padding(self) -> tuple[int, ...]:
        """The `pad_*` fields, in order."""
        return (self.pad_s, self.pad_sk, self.pad_d, self.pad_dv)

    @property
    def name(self) -> str:
        """A label made of the signature, pipeline, tile, first warp tile and padding."""
        sizes = f"h{self.hdim_q}" + (f"x{self.hdim_v}" if self.hdim_v != self.hdim_q else "")
        tuning = {"t": self.tile, "w": self.warp[:3], "pad": map(int, self.padding)}
        defaults = {"mask": "no", "bias": "no", "qscale": "no", "rope": "none", "block_per_cu": -1}
        defaults |= {"dropout_variant": "", "tile_tag": "", "use_trload": False}
        parts = [
            *("fmha", self.family, self.data_type, self.mode, sizes, f"v{self.vlayout}", self.pipeline),
            *(label + "x".join(map(str, values)) for label, values in tuning.items()),
            *(
                f"{name}={value}"
                for name, usual in defaults.items()
                if (value := getattr(self, name)) != usual
            ),
            *(flag for flag in _FLAGS if getattr(self, flag)),
        ]
        return "_".join(map(str, parts))

    def to_codegen_json(self) -> str:
        """A JSON object of `arch`, `signature` and `algorithm`."""
        algorithm = ("pipeline", "tile", "wave", "warp", "padding", "block_per_cu", "num_wave_groups")
        return json.dumps(
            {
                "arch": self.gfx_arch,
                "signature": {name: getattr(self, name) for name in (*_SIGNATURE, *_FLAGS)},
                "algorithm": {name: getattr(self, name) for name in (*algorithm, "use_trload")},
            }
        )

    def as_dispatcher_config(self) -> AttentionConfig:
        """The library's own config, which is how `setup_dispatcher` takes this one."""
        if self.logits:
            raise UnsupportedError(
                "logits is set, and this config has no field for the cap; use dispatcher.FmhaKernelConfig("
                "softcap=...), or setup_fmha_dispatcher and runner.run(..., logits_soft_cap=...)"
            )
        if self.bias in ("bias", "alibi") or self.sink:
            raise UnsupportedError(
                "bias or sink is set, and a dispatcher would run without it when a call gives no data; leave "
                "it out and pass bias=, alibi_slopes= or sinks= with each call, or use setup_fmha_dispatcher"
            )
        return translate(self)

    def _by_stage(self, prefix: str) -> tuple[int, ...]:
        return tuple(getattr(self, f"{prefix}_{axis}{stage}") for stage in range(3) for axis in "mnk")


def translate(config: FmhaKernelConfig, target: str | None = None) -> AttentionConfig:
    """Leaves out the features whose data arrives with each run."""
    for name, (allowed, lack) in _SUPPORT.items():
        if (value := getattr(config, name)) not in allowed:
            raise UnsupportedError(
                f"{name} is {value!r}, and {lack}; expected {' or '.join(map(repr, allowed))}"
            )
    fields = {name: getattr(config, name) for name in ("data_type", "hdim_q", "hdim_v", "vlayout", "lse")}
    fields |= {"mask": mask_name("mask", config.mask), "target": target or target_for(config.gfx_arch)}
    fields["dropout"] = config.dropout or config.dropout_variant not in ("", "no")
    if config.family not in BACKWARD:
        return fmha.FmhaKernelConfig.model_validate(fields)
    fields |= {"deterministic": config.deterministic, "bias_grad": config.dbias}
    return FmhaBackwardConfig.model_validate(fields)


@dataclass
class FmhaKernelSpec:
    """The short form of a config."""

    name: str
    hdim: int = 128
    pipeline: str = "qr_async"
    tile_m0: int = 128
    tile_n0: int = 128
    tile_k0: int = 32


def spec_to_config(spec: FmhaKernelSpec, dtype: str = "fp16", arch: str | None = None) -> FmhaKernelConfig:
    """Both head sizes are `spec.hdim`. `arch` defaults to the detected architecture."""
    sizes: dict[str, Any] = dict.fromkeys(("hdim_q", "hdim_v", "tile_n1", "tile_k0max"), spec.hdim)
    tuning = {name: getattr(spec, name) for name in ("pipeline", "tile_m0", "tile_n0", "tile_k0")}
    arch = detect_gpu_arch() if arch is None else arch
    return FmhaKernelConfig(data_type=dtype, gfx_arch=arch, tile_k1=spec.tile_k0, **sizes, **tuning)
