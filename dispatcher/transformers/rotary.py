"""Recognises RoPE, and runs it.

The model still makes its cosines and sines, once for all layers, so any scaling of them is its own. Our
kernel takes them as tables, where the layers call `apply_rotary_pos_emb`.
"""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from dispatcher import RopeConfig
from dispatcher.torch.custom_op import define_composite
from dispatcher.torch.dispatchers import shared_dispatcher
from dispatcher.torch.fmha import target_of
from dispatcher.torch.graph_ops import call
from dispatcher.transformers.lazy import can_be_lazy, lazy, plain, recipe_of
from dispatcher.transformers.probing import attempt, data_type, is_close, random, stand_in

_FUNCTION = "apply_rotary_pos_emb"
# How a table may hold each pair's angle: in both halves of a row, twice in turn, or once.
_COLUMNS = ("halves", "neighbours", "once")


@dataclass(frozen=True)
class Rotation:
    """What a rotary module and the `apply_rotary_pos_emb` of its file compute together."""

    file: str
    tensors: int
    """Most such functions take Q and K, and some one of them."""
    style: str
    columns: str
    is_partial: bool = False
    """Whether the columns of a head that is wider than the tables are passed on."""
    promotes: bool = False
    """Whether wider tables widen the output."""
    axes: tuple[int | None, ...] = ()
    """The values of `unsqueeze_dim` that name the heads' axis. None is the default."""

    def install(self) -> dict[str, Any]:
        _route(sys.modules[self.file])
        return {}

    def run(self, _module: Any, original: Any, x: Any, position_ids: Any, *rest: Any, **options: Any) -> Any:
        cos, sin = original(x, position_ids, *rest, **options)
        if position_ids.ndim != 2 or cos.requires_grad or not can_be_lazy(cos.device):
            return cos, sin
        batch, tokens, _ = cos.shape
        rows = None if batch == 1 else torch.arange(batch * tokens, device=cos.device).view(batch, tokens)
        tables = _Tables(self, self.pairs(cos).flatten(0, 1), self.pairs(sin).flatten(0, 1), rows, tokens)
        kind = (cos.shape, cos.dtype, cos.device)
        return lazy((tables, "cos"), lambda: cos, *kind), lazy((tables, "sin"), lambda: sin, *kind)

    def pairs(self, table: Any) -> Any:
        """One column for each pair."""
        if self.columns == "halves":
            return table[..., : table.shape[-1] // 2]
        return table[..., ::2] if self.columns == "neighbours" else table

    def expected(self, x: Any, tables: Any, heads_axis: int) -> Any:
        cos, sin = (self.pairs(each).unsqueeze(heads_axis) for each in tables)
        pairs, y = cos.shape[-1], x.clone()
        if self.style == "half":
            first, second = slice(pairs), slice(pairs, 2 * pairs)
        else:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., second] * cos + x[..., first] * sin
        return y


@dataclass(frozen=True)
class _Tables:
    rotation: Rotation
    cos: Any
    sin: Any
    rows: Any
    """Of the tables, for each token. None where all sequences share them."""
    tokens: int

    def fit(self, tensors: tuple[Any, ...], axis: int | None) -> bool:
        q, width = tensors[0], 2 * self.cos.shape[1]
        ranks = [each.ndim for each in tensors]
        if axis not in self.rotation.axes or ranks != [4] * self.rotation.tensors:
            return False
        batch = q.shape[0] if self.rows is None else self.rows.shape[0]
        hdim = max(q.shape[3], width) if self.rotation.is_partial else width
        wanted, along = (batch, self.tokens, hdim, q.dtype), 1 if axis == 2 else 2
        return all((x.shape[0], x.shape[along], x.shape[3], x.dtype) == wanted for x in tensors)

    def turn(self, tensors: tuple[Any, ...], axis: int | None) -> Any:
        dtype, cos, sin = tensors[0].dtype, self.cos, self.sin
        if dtype != cos.dtype:
            dtype = torch.promote_types(dtype, cos.dtype) if self.rotation.promotes else dtype
            tensors, cos, sin = tuple(each.to(dtype) for each in tensors), cos.float(), sin.float()
        # Dynamo could not trace the making of a dispatcher.
        body = _OP if torch.compiler.is_dynamo_compiling() else _turn
        turned = body(
            list(tensors), cos, sin, self.rows, self.rotation.style, "bshd" if axis == 2 else "bhsd"
        )
        return tuple(turned) if len(turned) == 2 else turned[0]


def rotation_in(module: Any) -> Rotation | None:
    modeling, takes = sys.modules[type(module).__module__], inspect.signature(type(module).forward).parameters
    if (
        "position_ids" not in takes
        or module._parameters
        or _author(modeling) not in (modeling.__name__, __name__)
    ):
        return None
    x, positions = random(2, 3, 8), torch.tensor([[1, 2, 5], [7, 3, 4]], device="cpu")
    kinds = [(each,) for each in getattr(module, "layer_types", ())] if "layer_type" in takes else [()]
    tables = [attempt(type(module).forward, stand_in(module), x, positions, *kind) for kind in kinds]
    found = {attempt(_rotation_of, modeling, each) for each in tables}
    return found.pop() if len(found) == 1 else None


def _rotation_of(modeling: Any, tables: Any) -> Rotation | None:
    def turned(rotation: Rotation, x: Any, axis: int | None = None) -> Any:
        tensors, options = (x, -x)[: rotation.tensors], {"unsqueeze_dim": axis} if axis else {}
        got = attempt(modeling.apply_rotary_pos_emb, *tensors, *tables, **options)
        return got if isinstance(got, tuple) else (got,)

    def head(rotation: Rotation, spare: int = 0) -> Any:
        return random(2, 3, 3, 2 * rotation.pairs(tables[0]).shape[-1] + spare) - 0.5

    def matches(rotation: Rotation, axis: int | None = None, spare: int = 0) -> bool:
        x = head(rotation, spare)
        got, y = turned(rotation, x, axis), rotation.expected(x, tables, axis or 1)
        return len(got) == rotation.tensors and all(map(is_close, got, (y, -y)))

    for count, style, columns in product((2, 1), ("half", "interleaved"), _COLUMNS):
        if matches(rotation := Rotation(modeling.__name__, count, style, columns)):
            return replace(
                rotation,
                is_partial=matches(rotation, spare=6),
                promotes=turned(rotation, head(rotation).bfloat16())[0].dtype == torch.float32,
                axes=tuple(axis for axis in (None, 1, 2) if matches(rotation, axis)),
            )
    return None


def _place_of(modeling: Any) -> tuple[Any, str]:
    """The package `kernels` makes a module of the function, and needs that to stay where it is."""
    function = getattr(modeling, _FUNCTION, None)
    return (function, "forward") if isinstance(function, torch.nn.Module) else (modeling, _FUNCTION)


def _author(modeling: Any) -> str | None:
    """The name of the file that the function is from, by now."""
    owner, name = _place_of(modeling)
    if owner is not modeling and name not in vars(owner):
        return str(modeling.__name__)
    return getattr(getattr(owner, name, None), "__globals__", {}).get("__name__")


def _route(modeling: Any) -> None:
    """The attention layers call a function of their file. It keeps its work for unpatched models."""
    if _author(modeling) != (file := modeling.__name__):
        return
    original = getattr(*_place_of(modeling))

    def apply_rotary_pos_emb(*arguments: Any, **options: Any) -> Any:
        tensors, recipes = arguments[:-2], [recipe_of(each) for each in arguments[-2:]]
        axis = options.get("unsqueeze_dim")
        if tensors and recipes[0] and recipes[1] and len(options) == (axis is not None):
            (tables, first), (others, second) = recipes
            is_pair = tables is others and (first, second) == ("cos", "sin") and tables.rotation.file == file
            if is_pair and tables.fit(tensors, axis):
                return tables.turn(tensors, axis)
        return original(*map(plain, arguments), **{name: plain(each) for name, each in options.items()})

    vars(apply_rotary_pos_emb).update(vars(original))
    setattr(*_place_of(modeling), apply_rotary_pos_emb)


def _turn(tensors: list[Any], cos: Any, sin: Any, rows: Any, style: str, layout: str) -> list[Any]:
    q = tensors[0]
    fields = {"hdim": int(q.shape[3]), "rotary_dim": 2 * int(cos.shape[1]), "style": style, "layout": layout}
    rope = shared_dispatcher(RopeConfig, target_of(q), data_type=data_type(q.dtype), **fields)
    arguments = dict(zip("qk", tensors, strict=False), cos=cos, sin=sin)
    return call(rope, arguments if rows is None else arguments | {"positions": rows})


_OP = define_composite(
    "transformers_rope(Tensor[] tensors, Tensor cos, Tensor sin, Tensor? rows, str style, str layout) "
    "-> Tensor[]",
    _turn,
)
