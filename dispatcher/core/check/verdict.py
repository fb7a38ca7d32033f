"""What a check finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from dispatcher.core.check.diagnosis.findings import Diagnosis
from dispatcher.support.json_values import jsonable

_WEAK = (
    "in most of an output the error bound is as large as the output itself, or infinite, so wrong values "
    "would pass; on these inputs a kernel may overflow, underflow, divide by zero or cancel every digit"
)


@dataclass(frozen=True)
class Trend:
    """What the errors of many rows show together, though each alone may be within its bound."""

    output: str
    kind: Literal["noise", "gain", "bias"]
    size: float
    """The errors' root mean square over the most that rounding gives; the factor; or the mean error."""
    ratio: float
    """Over its threshold; above 1 the check fails."""

    def __str__(self) -> str:
        found = {
            "noise": f"has errors {self.size:.2f} times the most that rounding gives",
            "gain": f"is the reference times {self.size:.5f}",
            "bias": f"is off by {self.size:+.3g} on average",
        }
        return f"{self.output} {found[self.kind]}"


@dataclass(frozen=True)
class Check:
    """The verdict on the outputs of one call. The worst element is the furthest out for its own bound."""

    passed: bool
    """False if an element is out of bounds or the `trend` is, and also where the check is `inconclusive`."""
    max_abs: float
    """The largest error, the `unbounded` elements' included. NaN in place of a number is infinitely far."""
    max_ratio: float
    """The largest error over its bound; above 1 the check fails."""
    coverage: float
    """The share of the elements that were compared, from 0 to 1. The `unbounded` ones were not."""
    worst_output: str | None
    worst_index: tuple[int, ...] | None
    worst_value: float
    worst_expected: float
    worst_bound: float
    failures: int
    """How many of the compared elements are out of bounds."""
    mode: str = "full"
    seed: int | None = None
    """Of a sample; passing it as `seed=` draws the same one."""
    unbounded: int = 0
    """How many elements, of the whole output or of the sample, have a bound that any number would meet."""
    compared: int = 0
    """How many elements were held against a bound."""
    screened: float = 1.0
    """The share of the elements that were looked at, by the reference or by the op's screen on a GPU."""
    trend: Trend | None = None
    """The one nearest to its threshold, or furthest beyond. None if the op has no model of its rounding."""
    estimated: bool = False
    """The bound is an estimate, as a `@kernel`'s is, and no proven worst case."""
    diagnosis: Diagnosis | None = None
    """Of a failure: where, and likely why."""

    @property
    def inconclusive(self) -> bool:
        """Nothing is wrong, but in most of some output an error as large as that output would not show."""
        return not self.passed and not self.failures and not (self.trend and self.trend.ratio > 1)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return f"{self._verdict()}\n{self.diagnosis or ''}".rstrip()

    def _verdict(self) -> str:
        scope = f"{self.coverage:.2%} of the elements"
        if self.mode == "sample":
            scope += f", {self.screened:.2%} screened, seed {self.seed}"
        elif not self.unbounded:
            scope = "every element"
        if self.unbounded:
            scope += f"; {self.unbounded} have no finite bound, and were not compared"
        if self.estimated:
            scope += "; the bound is an estimate"
        if self.inconclusive:
            return f"inconclusive: {_WEAK}. Errors of up to {self.max_abs:.3g} went unjudged ({scope})"
        if self.passed:
            return f"passed: at most {self.max_ratio:.2f} of the bound, {self.max_abs:.3g} absolute ({scope})"
        if not self.failures:
            return f"failed across rows, though no element is out of bounds ({scope}): {self.trend}"
        worst = f"{self.worst_output}{list(self.worst_index or ())}"
        partly = "" if self.coverage == 1 else f" compared ({scope})"
        return (
            f"failed at {self.failures} of {self.compared} elements{partly}: {worst} is "
            f"{self.worst_value:.6g}; expected {self.worst_expected:.6g} within {self.worst_bound:.3g}"
            + ", an estimate"
            * self.estimated
        )

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, with None for NaN and the infinities."""
        return dict(jsonable(self))
