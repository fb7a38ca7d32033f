"""What a module in `dispatcher.bench.rows` is written with. Such a module may import PyTorch.

It has `rows() -> Iterable[Row]`:

    def rows():
        for m, n in SHAPES:
            yield Row(
                group="softmax",
                name=f"{m} x {n}",
                ours=Ours(ReduceConfig(data_type="bf16", function="softmax")),
                inputs=partial(_inputs, m, n),  # gives {"x": torch.randn(m, n, dtype=torch.bfloat16)}
                peers=[Peer("eager", _softmax), Peer("compiled", _softmax, compiled=True)],
                bytes=4 * m * n,
            )

An op with a table of tuning choices also has `sweeps(arch) -> Iterable[Sweep]`. `dispatcher tune` runs every
candidate of a sweep on each of its rows, and prints the winners by the columns of the table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from dispatcher.plugin import Architecture, OpConfig, Variant
from dispatcher.tuning.table import ChoiceT, Table, describe

Arguments: TypeAlias = dict[str, Any]
Clock: TypeAlias = Literal["device", "host", "compile"]


@dataclass(frozen=True)
class Ours:
    """A call of our hot path. Its timed output is checked, so a repeat in place must change nothing."""

    config: OpConfig
    variant: str | Variant[Any, Any] | None = None
    name: str = "ours"
    prepare: Callable[..., Arguments] | None = None
    """Turns the row's inputs, given by keyword, into this call's arguments. Not timed."""
    pack: str | None = None
    """The argument that goes through `.pack()` first. Not timed."""


@dataclass(frozen=True)
class Peer:
    """Another library's call. Import an optional library inside `call`: a failure is shown as its reason."""

    name: str
    call: Callable[..., Any]
    """Takes the arguments by keyword, and returns its outputs. It is captured in a graph."""
    prepare: Callable[..., Arguments] | None = None
    """Turns the row's inputs, given by keyword, into this call's arguments. Not timed."""
    compiled: bool = False
    """Runs `call` under `torch.compile`."""
    rival: bool = True
    """False: it is shown, but the ratio is not taken against it."""


@dataclass(frozen=True)
class DropIn(Peer):
    """Our kernels inside another library. It has no reference, so the first peer's outputs stand for one."""

    tolerance: float = 0.1
    """For each output, on the norm of the difference over that of the peer's."""


@dataclass(frozen=True)
class Row:
    """One workload. Its ratio is the time of the fastest peer over ours."""

    group: str
    """Rows of one group share a table and a geometric mean."""
    name: str
    ours: Ours | DropIn
    inputs: Callable[[], Arguments]
    """Our arguments by name. PyTorch is seeded and its default device set, so plain `torch.randn` will do."""
    peers: Sequence[Peer | Ours] = ()
    flops: float = 0
    """For a row that the matrix units bound: it is shown in TFLOP/s, against the matrix ceiling."""
    bytes: float = 0
    """For a row that memory bounds, read plus written: it is shown in GB/s, against the streaming ceiling."""
    clock: Clock = "device"
    """`host` times what a call costs the CPU, and `compile` the compiler on the call's kernels."""
    captured: bool = True
    """False: the calls are made as they are, in no graph, and on one set of inputs that exceeds the L2."""
    resized: Callable[..., Arguments] | None = None
    """For a `host` row whose every call has new sizes: given n from 1 and the inputs, the nth call's."""

    @property
    def contenders(self) -> tuple[Peer | Ours, ...]:
        return (self.ours, *self.peers)


def first_compile(row: Row) -> Row:
    """The row that times the compiler on this row's call."""
    name = f"{row.group}, {row.name}"
    return replace(row, group="first-compile", name=name, peers=(), flops=0, bytes=0, clock="compile")


@dataclass(frozen=True)
class Sweep:
    """One entry of an op's tuning table."""

    key: str
    candidates: Mapping[str, Variant[Any, Any]]
    """Each is a variant with its choice forced. It takes the place of `Row.ours.variant`."""
    rows: Sequence[Row]
    current: str
    """The candidate that the table holds now."""

    @staticmethod
    def of(
        table: Table[ChoiceT],
        arch: Architecture,
        others: Iterable[ChoiceT],
        force: Callable[[ChoiceT], Variant[Any, Any]],
        rows: Sequence[Row],
        /,
        **key: int | str,
    ) -> Sweep:
        """The table's choice for `key` against `others`."""
        current = table.choice(arch, **key)
        candidates = {describe(choice): force(choice) for choice in (current, *others)}
        title = " ".join([table.name, *(f"{name}={value}" for name, value in key.items())])
        return Sweep(title, candidates, rows, describe(current))
