"""What an op and its variants provide. They know no runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from dispatcher.core.contract.config import OpConfig
from dispatcher.core.contract.dtypes import Array, DType, cpp_type
from dispatcher.core.contract.gradient import Gradient
from dispatcher.core.contract.kernel import Kernel
from dispatcher.core.contract.mistake import Axis, Mistake
from dispatcher.core.contract.option import Option
from dispatcher.core.contract.plan import Plan
from dispatcher.core.contract.scalars import Computed, Scalar
from dispatcher.core.contract.sizes import Sizes
from dispatcher.core.contract.spec import TensorSpec
from dispatcher.core.contract.work import Work
from dispatcher.errors import UnsupportedError
from dispatcher.hardware.architecture import Architecture

T = TypeVar("T")
ConfigT = TypeVar("ConfigT", bound=OpConfig)
ProblemT = TypeVar("ProblemT")
ConfigT_co = TypeVar("ConfigT_co", bound=OpConfig, covariant=True)


@dataclass(slots=True, unsafe_hash=True)
class Output:
    """An output that a call will have."""

    shape: tuple[int, ...]
    dtype: DType
    in_place: str | None = None
    """The argument that this output overwrites. For `torch.compile`, `Op.overwrites` must say so too."""


@dataclass(slots=True)
class Call(Generic[ConfigT_co, ProblemT]):
    """One valid call, without its data."""

    config: ConfigT_co
    problem: ProblemT
    arguments: Mapping[str, Any]
    """By name: a `TensorSpec` for each tensor, and other values as given. Those that were None are absent."""
    outputs: Mapping[str, TensorSpec]
    scalars: tuple[str, ...] = ()
    """The arguments that are `Op.scalars`: each a Python number, or a tensor of no axes on the device."""
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def for_any_sizes(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(self, *arguments)`, or what it gave for an earlier call that differs in sizes alone.

        Sizes are extents, strides and operands that are an `int`. Only by `arguments` may it depend on
        those, or on a scalar's value between two steps.
        """
        try:
            known: T = self._memo[function, arguments]
        except KeyError:
            known = self._memo[function, arguments] = function(self, *arguments)
        return known

    def computed(self, function: Callable[[Mapping[str, Any]], Any]) -> Any:
        """A kernel's argument that is `function(arguments)`, with the numbers of each later call in them."""
        arguments = self.arguments
        names = self.scalars and tuple(
            [name for name in self.scalars if type(arguments[name]) is not TensorSpec]
        )
        return (
            Computed(names, lambda numbers: function({**arguments, **numbers}))
            if names
            else function(arguments)
        )

    def scalar(self, name: str, kind: str = "f32", default: float | None = None) -> tuple[str, Any]:
        """The type and the argument of a param that hands a scalar to `kd::read_scalar`, wherever it is."""
        value = self.arguments.get(name, default)
        if isinstance(value, TensorSpec):
            return f"const {cpp_type(value.dtype)}*", value
        return kind, self.computed(lambda arguments: arguments.get(name, default))


@dataclass(frozen=True)
class Rounding:
    """What honest rounding does to some results on these very inputs, which is far less than the worst case.

    The figures are absolute, and hold before each result's one rounding to `dtype`.
    """

    dtype: DType
    noise: Array | float
    """The standard deviation, at the most, of the errors that are independent and as often up as down."""
    drift: Array | float = 0.0
    """The bound on all other errors."""
    shared: Array | float = 0.0
    """How much of the noise may be the same in every row, as where all rows round the same few numbers."""


@dataclass(frozen=True)
class Expected:
    """A part of the reference: `output[index]` must be within `bound` of `value`, both float64.

    An infinite bound on a finite value passes any number, and the element counts as not compared.
    """

    output: str
    index: tuple[Any, ...]
    value: Array
    bound: Array
    may_overflow: Array | bool = False
    """Where a correct kernel may overflow or divide by zero. With an infinite bound, NaN passes there too."""
    _: KW_ONLY
    estimated: bool = False
    """The bound is no proven worst case, and the verdict says so."""
    rounding: Rounding | None = None
    """With it, errors must also be as small as is likely: one by one, and taken together across rows."""
    scale: float = 0.0
    """An error below this is small even beside a value near zero, as that of a logarithm is."""


@dataclass(frozen=True)
class Sample:
    """Asks the reference for some whole rows: the first, the last, tile edges, and random ones."""

    rng: np.random.Generator
    suspects: Mapping[str, Array]
    """For each output, [n, ndim] indices that hold NaN or infinity, or that the screen has nominated. Their
    rows must be included."""
    screened: bool = False
    """Whether a screen has looked at every row. If not, the sample should reach every batch and head."""
    only_suspects: bool = False
    """No other rows are needed, though they do no harm."""

    def rows(self, count: int, random: int = 32, include: Iterable[int] = ()) -> Array:
        """Such a choice among `count` rows, sorted."""
        edges = [edge + side for edge in (16, 32, 64, 128, 192, 256) for side in (-1, 0)]
        last_edges = [(count - 1) // tile * tile + side for tile in (64, 128, 192) for side in (-1, 0)]
        drawn = self.rng.integers(0, max(count, 1), random)
        rows = np.unique(np.array([0, count - 1, *edges, *last_edges, *drawn, *include], dtype=np.int64))
        chosen: Array = rows[(rows >= 0) & (rows < count)]
        return chosen


@dataclass(frozen=True)
class Screen:
    """A plain kernel that computes a call again, and tells how far each row of the given outputs is off."""

    plan: Plan
    """It reads the call's arguments and outputs, and writes only `distances` and scratch memory."""
    distances: Mapping[str, TensorSpec]
    """For each output, a dense float32 buffer of a new name, shaped as the axes that number its rows. Rows
    with the largest values are judged by the reference; 0 clears a row, and one left unwritten is unseen."""


class Op(ABC, Generic[ConfigT, ProblemT]):
    """An operation: its config, its arguments, and its float64 reference with an error bound."""

    name: str
    config_type: type[ConfigT]
    side_outputs: tuple[str, ...] = ()
    """Outputs that a `Result` offers under their own name, and leaves out of `output`."""
    typical_sizes: Sequence[Mapping[str, Any]] = ({},)
    """The sizes that `options` are tried on: one for each kind of call that a backend may serve alone."""
    autocast_operands: tuple[str, ...] = ()
    """Optional arguments that `torch.autocast` casts, as it does the required ones with the most axes."""
    untrusted: bool = False
    """`run` then turns the emulator's sanitizer on, and sees that it writes all outputs and no input."""

    def title(self, config: ConfigT) -> str:
        """What messages call it."""
        return self.name

    @abstractmethod
    def parameters(self, config: ConfigT) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the required arguments and of the optional ones, in positional order."""

    def scalars(self, config: ConfigT) -> Mapping[str, Scalar]:
        """The arguments that may change with no new plan. The core checks them, and `problem` and `outputs`
        may not depend on their values."""
        return {}

    @abstractmethod
    def problem(self, config: ConfigT, arguments: Mapping[str, Any]) -> ProblemT:
        """Checks the arguments, as `Call.arguments` holds them, and gives the sizes. Raises `InputError`."""

    @abstractmethod
    def outputs(self, config: ConfigT, problem: ProblemT) -> Mapping[str, Output]:
        """In the order in which they are returned. An output may not have an argument's name."""

    @abstractmethod
    def work(self, call: Call[ConfigT, ProblemT]) -> Work:
        """The counts of the call, judged by its shapes. The core derives its refusals from them."""

    @abstractmethod
    def expected(
        self, call: Call[ConfigT, ProblemT], inputs: Mapping[str, Any], sample: Sample | None
    ) -> Iterable[Expected]:
        """The reference, in parts of modest size: all of every output, or the sample.

        `inputs` are the arguments with NumPy arrays for tensors. The bound is a worst case, which no correct
        kernel exceeds. A diagnosis may call it from several threads at once.
        """

    @abstractmethod
    def sample_inputs(self, config: ConfigT, rng: np.random.Generator, **sizes: Any) -> dict[str, Any]:
        """Arguments made to expose faults: a small typical call, changed by `sizes`.

        The same generator state gives the same bytes on every machine. An unknown size is an `InputError`.
        """

    def sizes_type(self, config: ConfigT) -> type[Sizes] | None:
        """The model of the `sizes` that `sample_inputs` takes. With None, only drawing finds a wrong one."""
        return None

    def options(self) -> Iterable[Option]:
        """What the conformance suite tries, beside each value of the config's enumerated fields."""
        return ()

    def sample_work(self, config: ConfigT, rng: np.random.Generator, **sizes: Any) -> Work | None:
        """The work of that sample call, from its outline. `bytes` is the size of its tensors."""
        model = self.sizes_type(config)
        outline = model.read(config, sizes).outline(config, rng) if model else None
        if not outline:
            return None
        arguments = TensorSpec.in_place_of_arrays(outline)
        problem = self.problem(config, arguments)
        outputs = self.outputs(config, problem)
        specs = {name: TensorSpec.dense(name, output.shape, output.dtype) for name, output in outputs.items()}
        nbytes = sum(each.nbytes for each in (arguments | specs).values() if isinstance(each, TensorSpec))
        return replace(self.work_of_values(Call(config, problem, arguments, specs), outline), bytes=nbytes)

    def screen(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> Screen | None:
        """What looks at every row on a GPU, where the reference takes only a sample. An op needs none.

        An argument that the call overwrites has its old values, no weight is packed, and an output may be
        float32 or float64 in place of its own type.
        """
        return None

    def work_of_values(self, call: Call[ConfigT, ProblemT], inputs: Mapping[str, Any]) -> Work:
        """Like `work`, for an op whose work depends on lengths that are held in tensors."""
        return self.work(call)

    def check_values(self, call: Call[ConfigT, ProblemT], inputs: Mapping[str, Any]) -> None:
        """Raises `InputError` for indices or lengths outside their tables. The hot path skips this for device
        tensors, so kernels must stay in bounds regardless. A tensor is fetched when it is looked up."""
        return

    def axes(self, call: Call[ConfigT, ProblemT]) -> Mapping[str, Sequence[Axis]]:
        """For any outputs, what a failure calls their axes. An empty name leaves one to its number."""
        return {}

    def mistakes(self, call: Call[ConfigT, ProblemT], inputs: Mapping[str, Any]) -> Iterable[Mistake]:
        """The usual ones for such a call, the likeliest first. A failure names those that it matches."""
        return ()

    def hint(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> str | None:
        """What to look at when this call has failed on `arch`. It is shown as a note, and not as a cause."""
        return None

    def tuning_sizes(self, call: Call[ConfigT, ProblemT]) -> Mapping[str, int | str]:
        """Which calls share a winner of `dispatcher tune`: those whose numbers here round up to the same
        powers of two, and whose strings are equal. By default, the integers in `call.problem`."""
        return dict(_integers(call.problem))

    def symbolic_outputs(self, config: ConfigT, arguments: Mapping[str, Any]) -> Mapping[str, Output]:
        """The outputs while a graph is traced, when sizes may be symbols that act like integers.

        Override it where `problem` needs real integers, which would tie the graph to one size.
        """
        return self.outputs(config, self.problem(config, arguments))

    def overwrites(self, config: ConfigT, given: Collection[str]) -> tuple[str | None, ...]:
        """Each output's `in_place`, or nothing where all are None. A graph must know before it has shapes.

        `given` names the arguments that are neither None nor False. `torch.compile` traces this method.
        """
        return ()

    def gradient(
        self, config: ConfigT, given: Collection[str], wanted: Collection[str], deterministic: bool
    ) -> Gradient | None:
        """How to get the gradients of the `wanted` arguments, of a call with the `given` ones.

        A wanted one that the answer does not give is an error for the caller. With `deterministic`, every
        run must give the same bits.
        """
        return None

    def pack(self, config: ConfigT, weight: Array, arch: Architecture) -> tuple[Array, Hashable]:
        """A weight rearranged for the kernels, and its tag, which is then its `TensorSpec.packing`.

        Users store both, for any GPU: make the tag one word with a version, and have `problem` hold the
        tensor against it.
        """
        raise UnsupportedError(f"{self.name} has no weights to pack")

    def plan_packing(
        self, config: ConfigT, weight: TensorSpec, arch: Architecture
    ) -> tuple[Plan, TensorSpec] | None:
        """What makes the same bytes as `pack` on a GPU, and the dense tensor that it writes, with the tag as
        its `packing`. With None, the weight goes by way of the host."""
        return None

    def unpack(self, config: ConfigT, packed: Array, tag: Any) -> Array:
        """The weight that `pack` was given, for the reference."""
        raise UnsupportedError(f"{self.name} cannot unpack a weight, so it cannot check a call with one")


def _integers(value: Any, name: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(value, int):
        yield name, int(value)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _integers(each, f"{name}.{key}".lstrip("."))
    else:
        for key in getattr(value, "__dataclass_fields__", ()):
            yield from _integers(getattr(value, key), key)


class Variant(ABC, Generic[ConfigT, ProblemT]):
    """One way to run an op. Of those that do not refuse a call, the highest rank runs it."""

    op: str
    name: str
    takes_scalars: bool = False
    """It uses the values of `Op.scalars` only through `Call.scalar` and `Call.computed`, or by their steps.
    Otherwise each new number is planned anew, and it gets no call that has a scalar on the device."""

    @abstractmethod
    def refusal(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> str | None:
        """Why it cannot serve this call on `arch`, or None if it can."""

    def rank(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> float:
        """Higher is faster. Equal ranks go by name."""
        return 0

    @abstractmethod
    def plan(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> Plan:
        """Not asked where every output is empty."""

    def kernels(self, call: Call[ConfigT, ProblemT], arch: Architecture) -> Iterable[Kernel]:
        """Every kernel that it may launch for calls that differ from this one in their sizes alone.

        Asked even where it refuses this very call. Override it where sizes choose among kernels.
        """
        if self.refusal(call, arch) is not None or not any(output.size for output in call.outputs.values()):
            return ()
        return [launch.kernel for launch in self.plan(call, arch).launches]
