"""Steers our attention to the tile that is nearest to one of Composable Kernel's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias

from dispatcher import Dispatcher, Explanation, setup_dispatcher
from dispatcher.core.contract.steering import Choice, SteeredVariant, can_launch
from dispatcher.plugin import Architecture, Call, Kernel, Offer, OpConfig, Plan, Variant, expect_integer

Tile: TypeAlias = tuple[int, int]
"""Queries and keys."""


def wanted_tile(rows: Any, keys: Any) -> Tile:
    given = {"tile_m0": rows, "tile_n0": keys}
    return expect_integer(given, "tile_m0", 1, 2**31), expect_integer(given, "tile_n0", 1, 2**31)


def near_tile(config: OpConfig, tile: Tile) -> Dispatcher:
    dispatcher = setup_dispatcher(config)
    dispatcher._router.steer(partial(_Nearest, tile))
    return dispatcher


def tile_of(explanation: Explanation) -> Tile | None:
    """Where a call has prompts and decoding, that of the prompts. None where no kernel of ours runs."""
    words = str(explanation.notes.get("tile", "")).split()
    return (int(words[0]), int(words[2])) if words else None


class _Nearest(Variant[Any, Any]):
    """Of the tiles that the tables have for such a call, the nearest that fits in shared memory."""

    def __init__(self, tile: Tile, variant: Variant[Any, Any]) -> None:
        self.op, self.name, self.takes_scalars = variant.op, variant.name, variant.takes_scalars
        self._tile, self._variant = tile, variant

    def refusal(self, call: Call[Any, Any], arch: Architecture) -> str | None:
        return self._variant.refusal(call, arch)

    def rank(self, call: Call[Any, Any], arch: Architecture) -> float:
        return self._variant.rank(call, arch)

    def plan(self, call: Call[Any, Any], arch: Architecture) -> Plan:
        return call.for_any_sizes(self._steered, arch).plan(call, arch)

    def kernels(self, call: Call[Any, Any], arch: Architecture) -> Iterable[Kernel]:
        return call.for_any_sizes(self._steered, arch).kernels(call, arch)

    def _steered(self, call: Call[Any, Any], arch: Architecture) -> Variant[Any, Any]:
        offers: list[Offer] = []
        picks: dict[str, Choice] = {}
        if list(SteeredVariant(self._variant, offers.append).kernels(call, arch)):
            for offer in offers:
                for choice in sorted([*offer.usual, *offer.near], key=self._distance):
                    trial = self._taking({**picks, offer.name: choice})
                    if (kernels := list(trial.kernels(call, arch))) and can_launch(kernels, arch):
                        picks[offer.name] = choice
                        break
        return self._taking(picks)

    def _taking(self, picks: dict[str, Choice]) -> Variant[Any, Any]:
        return SteeredVariant(self._variant, lambda offer: picks.get(offer.name))

    def _distance(self, choice: Choice) -> float:
        rows, keys = self._tile
        return round(abs(math.log(choice["rows"] / rows)) + abs(math.log(choice["keys"] / keys)), 9)
