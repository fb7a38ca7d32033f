"""The GPU as the benchmark sees it, through PyTorch: graphs, events and the ceilings."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import torch

from dispatcher.errors import InputError, UnsupportedError

Replay = Callable[[], object]

_STREAM_ELEMENTS = 2**27
_MATRIX_SIZE = 8192


def infinity_cache_bytes(arch: str) -> int:
    """The cache behind an AMD GPU's L2, which no runtime reports: the largest of that generation's."""
    return 2**28 if arch.startswith(("gfx94", "gfx95")) else 2**27 if arch.startswith("gfx1") else 0


class Gpu:
    """Makes the target's device, and a stream that can be captured, current for the whole process."""

    def __init__(self, target: str | None) -> None:
        if not torch.cuda.is_available():
            raise UnsupportedError(
                f"timing needs a GPU, and PyTorch {torch.__version__} sees none. "
                "`dispatcher devices` says what this machine has."
            )
        backend = "hip" if torch.version.hip else "cuda"
        targets = [f"{backend}:{index}" for index in range(torch.cuda.device_count())]
        self.target = targets[0] if target in (None, backend) else target or ""
        if self.target not in targets:
            raise InputError(f"target is {target!r}; expected a GPU that PyTorch sees: {', '.join(targets)}")
        self.device = torch.device("cuda", targets.index(self.target))
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(torch.cuda.Stream())
        properties = torch.cuda.get_device_properties(self.device)
        self.l2_bytes: int = properties.L2_cache_size
        self.last_cache_bytes = max(
            self.l2_bytes, infinity_cache_bytes(getattr(properties, "gcnArchName", ""))
        )

    def versions(self) -> dict[str, str]:
        versions = {"torch": str(torch.__version__), "cudnn": str(torch.backends.cudnn.version())}
        for package in ("triton", "liger-kernel", "humming-kernels", "kernel-dispatcher"):
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return versions

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        """Gives back the pools of graphs that are gone, once they add up."""
        if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(self.device).total_memory / 4:
            torch.cuda.empty_cache()

    def capture(self, work: Callable[[], object]) -> Replay:
        # `torch.cuda.graph` would collect garbage and empty the allocator each time.
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Destroying an older graph would spoil the capture.
        try:
            graph.capture_begin()
            work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        finally:
            gc.enable()
        graph.capture_end()
        replay: Replay = graph.replay
        return replay

    def time(self, replays: Sequence[Replay]) -> list[float]:
        """The seconds of each. All are queued before any is awaited, so the device never idles."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]
        replays[-1]()
        events[0].record()
        for replay, event in zip(replays, events[1:], strict=True):
            replay()
            event.record()
        self.synchronize()
        return [events[index].elapsed_time(events[index + 1]) / 1e3 for index in range(len(replays))]

    def ceilings(self) -> tuple[float, float]:
        """GB/s of the fastest of three streaming kernels, and TFLOP/s of a large bf16 product."""
        a, b, c = torch.randn(3, max(_STREAM_ELEMENTS, self.last_cache_bytes), device=self.device)
        streams = [(1, a.sum), (2, partial(c.copy_, a)), (3, partial(torch.add, a, b, out=c))]
        gbps = max(tensors * a.nbytes / self._seconds(work) for tensors, work in streams) / 1e9
        a, b, c = torch.randn(3, _MATRIX_SIZE, _MATRIX_SIZE, device=self.device, dtype=torch.bfloat16)
        return gbps, 2 * _MATRIX_SIZE**3 / self._seconds(partial(torch.mm, a, b.T, out=c)) / 1e12

    def _seconds(self, work: Callable[[], Any]) -> float:
        work()
        calls = 4
        replay = self.capture(lambda: [work() for _ in range(calls)])
        return statistics.median(self.time([replay] * 7)) / calls
