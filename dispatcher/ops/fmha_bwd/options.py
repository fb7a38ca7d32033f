"""The options of the backward pass, each on inputs where ignoring it shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dispatcher.ops.common.attention import options as forward
from dispatcher.ops.fmha_bwd.sizes import BackwardSizes
from dispatcher.plugin import Option


def _applies(sizes: Mapping[str, Any]) -> bool:
    return all(name in BackwardSizes.model_fields for name in sizes)


TYPICAL_SIZES = tuple(filter(_applies, forward.TYPICAL_SIZES))


def options() -> Iterator[Option]:
    yield from (option for option in forward.options() if _applies(option.sizes))
    yield Option("dlse", sizes={"dlse": True})
    for name, index in (("queries", (slice(None), slice(1), slice(1))), ("sequences and heads", (0, 0))):
        yield Option(
            f"bias_grad, summed over {name}",
            {"bias_grad": True},
            operands=lambda given, index=index: {"bias": given["bias"][index]},  # type: ignore[misc]
        )
