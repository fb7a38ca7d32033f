"""Turns a row's contenders into calls and their arguments."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from dispatcher import Packed, setup_dispatcher
from dispatcher.bench.gpu import Gpu
from dispatcher.bench.row import Arguments, Ours, Peer, Row
from dispatcher.core.call.request import Request
from dispatcher.core.call.routing import Router
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import Kernel, KernelDevice

_PRIVATE_BYTES = 2**33
"""Beyond this, the remaining candidates of a sweep share their inputs."""


class InputSets:
    """A row's inputs, as often as asked: the same values each time, in new memory."""

    def __init__(self, row: Row, gpu: Gpu) -> None:
        self._row, self._gpu = row, gpu
        self._drawn: list[Arguments] = []
        self._given_up = 0
        self._packings: dict[object, Packed] = {}

    def move(self) -> None:
        """Later sets lie at new addresses, so that a contender cannot hit what another left in the L2."""
        given_up = self._given_up + sum(map(tensor_bytes, self._drawn))
        if given_up <= _PRIVATE_BYTES:
            self._drawn, self._given_up = [], given_up

    def arguments(self, contender: Ours | Peer, index: int = 0) -> Arguments:
        with torch.device(self._gpu.device):
            while len(self._drawn) <= index:
                torch.manual_seed(0)
                self._drawn.append(self._row.inputs())
            if contender.prepare is None:
                return self._drawn[index]
            torch.manual_seed(1)
            return contender.prepare(**self._drawn[index])

    def packed(self, contender: Ours | Peer, arguments: Arguments) -> Arguments:
        """As `Dispatcher.pack` would, but a weight is rearranged once for all sets and candidates."""
        if isinstance(contender, Peer) or contender.pack is None:
            return arguments
        key = (contender.config, contender.prepare)
        if key not in self._packings:
            self._packings[key] = setup_dispatcher(contender.config, self._gpu.target).pack(
                arguments[contender.pack]
            )
        return arguments | {contender.pack: deepcopy(self._packings[key])}


def peer_call(peer: Peer) -> Callable[..., Any]:
    if not peer.compiled:
        return peer.call
    # Other processes fill the compiler's cache while they share the GPU, so their tuning must not be kept.
    options = {"autotune_local_cache": False}
    call: Callable[..., Any] = torch.compile(peer.call, fullgraph=True, dynamic=False, options=options)
    return call


def planned(ours: Ours, arguments: Arguments, device: KernelDevice) -> tuple[str, list[Kernel]]:
    """The variant that serves the call, and the kernels that it launches."""
    op = registry().op(ours.config.op)
    call, router = Request(op, ours.config, (), arguments, None).call, Router(op.name, ours.variant)
    variant, winners = router.choose(call, device.arch, device.target), router.winners(ours.config, device)
    name, plan = (winners and winners.plan(call, variant.name)) or (
        variant.name,
        variant.plan(call, device.arch),
    )
    return name, [launch.kernel for launch in plan.launches]


def on_device(value: Any, device: Any = None) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # PyTorch takes no bfloat16 from NumPy.
    raw = torch.tensor(np.ascontiguousarray(value).reshape(-1).view(np.uint8), device=device)
    return raw.view(getattr(torch, value.dtype.name)).view(value.shape)


def tensor_bytes(arguments: Arguments) -> int:
    models = [value for value in arguments.values() if isinstance(value, torch.nn.Module)]
    values = [*arguments.values(), *(weight for model in models for weight in model.parameters())]
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def tensors_of(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple | list) else [output]


def on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value
