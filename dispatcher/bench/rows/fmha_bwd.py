"""The rows of attention's backward pass, all in bf16. It counts as 2.5 forward passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from dispatcher import FmhaBackwardConfig
from dispatcher.bench.row import Arguments, Ours, Peer, Row, Sweep
from dispatcher.bench.rows.fmha import ODD_PREFILL, Shape, both
from dispatcher.ops.fmha_bwd import tuning
from dispatcher.ops.fmha_bwd.variants.hopper import HopperVariant
from dispatcher.plugin import Architecture

TABLE = [
    *both(16, 16, 16, 1024, 128),
    *both(4, 16, 16, 4096, 128),
    *both(1, 16, 16, 16384, 128),
    *both(1, 32, 8, 8192, 128),
    *both(4, 32, 32, 4096, 64),
    *both(4, 8, 8, 4096, 256),
]
TUNING = [*both(16, 16, 16, 1024), *both(3, 20, 20, 3000)]


def rows() -> Iterator[Row]:
    for group, shapes in (("backward", TABLE), ("backward-odd", ODD_PREFILL)):
        yield from (_row(group, shape, _ours(shape), [_backward(shape.cudnn())]) for shape in shapes)
    for shape in TABLE:
        yield _row(
            "backward-portable", shape, replace(_ours(shape), variant="mma"), [_backward(shape.flash())]
        )
    for shape in TABLE:
        default = replace(_ours(shape), name="ours, default")
        yield _row("backward-deterministic", shape, _ours(shape, deterministic=True), [default])


def sweeps(arch: Architecture) -> Iterator[Sweep]:
    for hdim in tuning.SIZE_CLASSES if "wgmma" in arch.features else ():
        shapes = [replace(shape, hdim=hdim) for shape in TUNING]
        workloads = [_row("backward", shape, _ours(shape), []) for shape in shapes]
        if others := tuning.HOPPER.choices(arch, hdim=hdim, case="plain")[1:]:
            yield Sweep.of(tuning.HOPPER, arch, others, HopperVariant, workloads, hdim=hdim, case="plain")


def _row(group: str, shape: Shape, ours: Ours, peers: Sequence[Peer | Ours]) -> Row:
    def inputs() -> Arguments:
        forward = shape.inputs()
        out = _recorded(shape.flash(), **forward)
        results = {"o": out.detach(), "lse": out.grad_fn._saved_logsumexp}
        return {"dout": torch.randn_like(forward["q"])} | forward | results

    row = shape.row(group, peers, ours)
    return replace(row, inputs=inputs, flops=2.5 * row.flops)


def _ours(shape: Shape, **options: Any) -> Ours:
    mask = "causal" if shape.causal else "no"
    return Ours(FmhaBackwardConfig(data_type="bf16", hdim_q=shape.hdim, mask=mask, **options))


def _backward(forward: Peer) -> Peer:
    """Calls autograd's node itself: the engine would move it off the stream that is being captured."""

    def prepare(dout: Any, o: Any, lse: Any, **inputs: Any) -> Arguments:
        return {"dout": dout, "out": _recorded(forward, **inputs)}

    return Peer(forward.name, torch.no_grad()(lambda dout, out: out.grad_fn(dout)), prepare)


def _recorded(forward: Peer, **inputs: Any) -> Any:
    return forward.call(**{name: tensor.detach().requires_grad_() for name, tensor in inputs.items()})
