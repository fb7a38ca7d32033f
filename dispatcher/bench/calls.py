"""Turns a row's contenders into calls and their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dispatcher import setup_dispatcher
from dispatcher.bench.compiling import kernel_device
from dispatcher.bench.gpu import Gpu
from dispatcher.bench.row import Arguments, Ours, Peer, Row
from dispatcher.core.registry import registry
from dispatcher.core.request import Request
from dispatcher.core.routing import route
from dispatcher.plugin import Kernel


def make_inputs(row: Row, gpu: Gpu) -> Arguments:
    """The same values each time, in new memory."""
    torch.manual_seed(0)
    with torch.device(gpu.device):
        return row.inputs()


def prepared(contender: Ours | Peer, inputs: Arguments, gpu: Gpu) -> Arguments:
    if contender.prepare is None:
        return inputs
    torch.manual_seed(1)
    with torch.device(gpu.device):
        return contender.prepare(**inputs)


def peer_call(peer: Peer) -> Callable[..., Any]:
    if not peer.compiled:
        return peer.call
    # Other processes fill the compiler's cache while they share the GPU, so their tuning must not be kept.
    options = {"autotune_local_cache": False}
    call: Callable[..., Any] = torch.compile(peer.call, fullgraph=True, dynamic=False, options=options)
    return call


class OurCall:
    def __init__(self, ours: Ours, gpu: Gpu) -> None:
        self.dispatcher = setup_dispatcher(ours.config, target=gpu.target, variant=ours.variant)
        self._pack, self._variant, self._arch = ours.pack, ours.variant, kernel_device(gpu.target).arch

    def packed(self, arguments: Arguments) -> Arguments:
        if self._pack is None:
            return arguments
        return arguments | {self._pack: self.dispatcher.pack(arguments[self._pack])}

    def route(self, arguments: Arguments) -> tuple[str, list[Kernel]]:
        """The variant that serves the call, and the kernels that it launches."""
        op, arch = self.dispatcher.op, self._arch
        call = Request(op, self.dispatcher.config, (), arguments, None).call
        variants = registry().variants(op.name)
        forced = next((each for each in variants if each.name == self._variant), self._variant)
        assert not isinstance(forced, str)
        variant = route(variants, forced, call, arch).require(op.name, arch.name)
        return variant.name, [launch.kernel for launch in variant.plan(call, arch).launches]


def tensors_of(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple | list) else [output]


def on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(on_host, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value
