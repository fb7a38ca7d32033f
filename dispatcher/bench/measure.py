"""Times the contenders of one row in turn, and checks what ours wrote while it was timed.

The input sets are copies of one random draw at different addresses, which is all that the L2 can tell apart.
So an output with the same bits as a checked one needs no reference of its own.
"""

from __future__ import annotations

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from dispatcher import Dispatcher, setup_dispatcher
from dispatcher.bench.calls import InputSets, on_host, peer_call, planned, tensor_bytes, tensors_of
from dispatcher.bench.compiling import compile_seconds, kernel_device
from dispatcher.bench.gpu import Gpu, Replay
from dispatcher.bench.results import BenchMachine, RowResult, Timing, reason
from dispatcher.bench.row import Arguments, DropIn, Ours, Peer, Row
from dispatcher.core.contract.dtypes import element_type
from dispatcher.core.tensors.torch_tensors import numpy_dtype
from dispatcher.errors import UnsupportedError
from dispatcher.support.workers import WorkerLostError

L2_MULTIPLE, STREAMING_L2_MULTIPLE = 4, 32
"""What the input sets total. Loads that leave the cache first let some lines stay for good."""
MIN_ROUNDS, MAX_ROUNDS, LONG_ROUNDS = 7, 101, 11
_MAX_SETS = 1024
_GRAPH_SECONDS = 1e-3
_LAUNCH_SECONDS = 4e-6
_HOST_CALLS = 100
_NEW_SHAPES = 600
"""More than a dispatcher remembers, so that each is new whenever it comes round."""

Watch = Callable[[str | None, bool], None]
"""Is told whose work comes next (None: everyone's), and whether that is only a wait for the device."""


@dataclass
class _Runner:
    contender: Ours | Peer
    timing: Timing
    dispatcher: Dispatcher | None = None
    unpacked: Arguments = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    sets: list[Arguments] = field(default_factory=list)
    calls: int = 1
    replay: Replay = tuple


class Measurement:
    def __init__(self, row: Row, gpu: Gpu, machine: BenchMachine, watch: Watch) -> None:
        self._row, self._gpu, self._machine, self._watch = row, gpu, machine, watch
        self._inputs = InputSets(row, gpu)

    def run(self, seconds: float, excluded: Mapping[str, str]) -> RowResult:
        """`excluded` gives the reason for each contender that must not run."""
        row = self._row
        result = blank_result(row, excluded)
        if any(isinstance(peer, Peer) and peer.compiled for peer in row.peers):
            torch.compiler.reset()  # It allows a function only a few shapes.
        runners = [_Runner(*pair) for pair in zip(row.contenders, result.timings, strict=True)]
        for runner in _alive(runners):
            with self._guard(runner):
                self._set_up(runner)
        self._watch(None, False)
        if _alive(runners) and row.clock != "compile":
            self._time(_alive(runners), seconds)
        self._watch(None, False)
        self._check([runner for runner in _alive(runners) if runner.dispatcher])
        if isinstance(row.ours, DropIn) and runners[0].timing.problem is None:
            _compare(runners[0], runners[1], row.ours.tolerance)
        return result

    @contextmanager
    def _guard(self, runner: _Runner) -> Iterator[None]:
        """Turns a contender's failure into its reason, as long as the device still works."""
        self._watch(runner.timing.name, False)
        try:
            yield
        except Exception as error:
            runner.timing.problem = reason(error)
            runner.timing.unsupported = isinstance(error, UnsupportedError)
            try:
                torch.randn(1, device=self._gpu.device)
                self._gpu.synchronize()
            except Exception:
                raise WorkerLostError(runner.timing.problem) from error

    def _set_up(self, runner: _Runner) -> None:
        contender, gpu, inputs = runner.contender, self._gpu, self._inputs
        inputs.move()
        runner.unpacked = inputs.arguments(contender)
        sets = runner.sets = [inputs.packed(contender, runner.unpacked)]
        call: Callable[..., Any]
        if isinstance(contender, Ours):
            call = runner.dispatcher = setup_dispatcher(contender.config, gpu.target, contender.variant)
            runner.timing.variant, kernels = planned(contender, sets[0], kernel_device(gpu.target))
        else:
            call = peer_call(contender)
        outputs = runner.outputs = [call(**sets[0])]
        self._await(runner)

        if self._row.clock == "compile":
            runner.timing.microseconds = compile_seconds(gpu.target, kernels) * 1e6
            return
        if self._row.resized and contender is self._row.ours:  # The last call's output is the one to check.
            sets[:0] = [self._row.resized(n, **sets[0]) for n in range(1, _NEW_SHAPES)]
            runner.calls = _NEW_SHAPES
        elif self._row.clock == "host":
            runner.calls = _HOST_CALLS
        elif self._row.captured:
            count = set_count(gpu, tensor_bytes(runner.unpacked), bool(self._row.flops))
            sets += [
                inputs.packed(contender, inputs.arguments(contender, index)) for index in range(1, count)
            ]
            outputs += [None] * (count - 1)
            runner.calls = count * math.ceil(_GRAPH_SECONDS / (count * self._floor_seconds()))

        def work() -> None:
            for index in range(runner.calls):
                outputs[index % len(outputs)] = call(**sets[index % len(sets)])

        runner.replay = gpu.capture(work) if self._row.captured and self._row.clock != "host" else work
        runner.replay()
        self._await(runner)
        if runner.dispatcher:
            for output in outputs:
                for tensor in tensors_of(output):
                    tensor.untyped_storage().fill_(element_type(numpy_dtype("out", tensor.dtype)).poison)

    def _await(self, runner: _Runner) -> None:
        self._watch(runner.timing.name, True)
        self._gpu.synchronize()
        self._watch(runner.timing.name, False)

    def _floor_seconds(self) -> float:
        row, machine = self._row, self._machine
        return max(
            row.flops / machine.matrix_tflops / 1e12, row.bytes / machine.stream_gbps / 1e9, _LAUNCH_SECONDS
        )

    def _time(self, runners: list[_Runner], seconds: float) -> None:
        clock = self._host_time if self._row.clock == "host" else self._gpu.time
        samples = samples_in_turns(clock, [each.replay for each in runners], seconds, bool(self._row.flops))
        for runner, own in zip(runners, samples, strict=True):
            low, median, high = statistics.quantiles(own, n=4)
            runner.timing.microseconds = median / runner.calls * 1e6
            runner.timing.spread = (high - low) / median

    def _host_time(self, replays: list[Replay]) -> list[float]:
        samples = []
        for replay in replays:
            start = time.perf_counter()
            replay()
            samples.append(time.perf_counter() - start)
            self._gpu.synchronize()
        return samples

    def _check(self, runners: list[_Runner]) -> None:
        """References run side by side, on one host copy of the inputs for each way to prepare them."""
        hosted: dict[object, Arguments] = {}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pending = []
            for runner in runners:
                assert runner.dispatcher
                if runner.contender.prepare not in hosted:
                    hosted[runner.contender.prepare] = on_host(runner.unpacked)
                first, *others = runner.outputs
                for output in [first, *(other for other in others if not _same(other, first))]:
                    verify, inputs = runner.dispatcher.verify, hosted[runner.contender.prepare]
                    pending.append(
                        (runner.timing, pool.submit(verify, on_host(output), check="sample", **inputs))
                    )
        for timing, future in pending:
            if (error := future.exception()) is not None:
                timing.microseconds, timing.problem = None, f"not checked: {reason(error)}"
            elif (check := future.result()).passed:
                timing.error_over_bound = max(timing.error_over_bound or 0.0, check.max_ratio)
            else:
                timing.microseconds = None
                timing.problem = f"the check is {check}" if check.inconclusive else f"the check {check}"


def set_count(gpu: Gpu, nbytes: int, compute_bound: bool) -> int:
    """How many sets of inputs of that size rotate beyond every cache."""
    multiple = L2_MULTIPLE if compute_bound else STREAMING_L2_MULTIPLE
    total = max(multiple * gpu.l2_bytes, L2_MULTIPLE * gpu.last_cache_bytes)
    return min(math.ceil(total / nbytes), _MAX_SETS)


def samples_in_turns(
    clock: Callable[[list[Replay]], list[float]], replays: Sequence[Replay], seconds: float, sustained: bool
) -> list[list[float]]:
    """For each, its seconds in every round."""
    count, first = len(replays), clock(list(replays))
    if sustained:
        # The matrix units throttle the card. In short turns one contender's power draw would set the
        # other's clock.
        rounds, repeats = LONG_ROUNDS, [math.ceil(seconds / each) for each in first]
    else:
        rounds, repeats = min(max(int(seconds * count / sum(first)), MIN_ROUNDS), MAX_ROUNDS), [1] * count
    # Each round has its own order, so nobody keeps a neighbour or a phase of the card's throttling.
    shuffler = random.Random(0)
    turns = [index for _ in range(rounds) for index in shuffler.sample(range(count), count)]
    times = iter(clock([replays[index] for index in turns for _ in range(repeats[index])]))
    samples: list[list[float]] = [[] for _ in replays]
    for index in turns:
        samples[index].append(statistics.fmean(islice(times, repeats[index])))
    return samples


def blank_result(row: Row, problems: Mapping[str, str]) -> RowResult:
    timings = [
        Timing(
            each.name,
            isinstance(each, Ours | DropIn),
            getattr(each, "rival", True),
            problem=problems.get(each.name),
        )
        for each in row.contenders
    ]
    return RowResult(row.group, row.name, row.clock, row.flops, row.bytes, timings)


def _compare(ours: _Runner, peer: _Runner, tolerance: float) -> None:
    if peer.timing.problem is not None:
        ours.timing.microseconds, ours.timing.problem = None, f"not checked: {peer.timing.name} did not run"
        return
    pairs = zip(tensors_of(ours.outputs[0]), tensors_of(peer.outputs[0]), strict=True)
    error = torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max().item()
    if error <= tolerance:
        ours.timing.error_over_bound = error / tolerance
    else:
        ours.timing.microseconds, ours.timing.problem = (
            None,
            f"differs from {peer.timing.name} by {error:.0%}",
        )


def _alive(runners: list[_Runner]) -> list[_Runner]:
    return [runner for runner in runners if runner.timing.problem is None]


def _same(output: Any, other: Any) -> bool:
    """By their bytes, since a cache keeps its poison wherever it is not written."""
    pairs = zip(tensors_of(output), tensors_of(other), strict=True)
    return all(torch.equal(*(each.flatten().view(torch.uint8) for each in pair)) for pair in pairs)
