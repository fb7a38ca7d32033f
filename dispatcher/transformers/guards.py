"""Refuses what would never reach our attention function: whole models, and keywords that a model drops.

transformers loads any model under any registered name, whether or not the model calls that function.
"""

from __future__ import annotations

import warnings
from functools import cache, wraps
from typing import Any, NoReturn

from transformers import PreTrainedModel

from dispatcher.errors import UnsupportedError
from dispatcher.transformers.families import NAME, is_ours, is_served, members_of, own_attention
from dispatcher.transformers.packed import watch_offsets

NO_WEIGHTS = (
    "output_attentions asks for the attention weights, which the kernels never form; "
    "use attn_implementation='eager'"
)


@cache
def watch_models() -> None:
    """transformers has no hook for a model's choice of attention, so this wraps three of its methods."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
    switch = PreTrainedModel.set_attn_implementation

    @wraps(choose)
    def get_correct_attn_implementation(model: Any, *arguments: Any, **options: Any) -> Any:
        chosen = choose(model, *arguments, **options)
        if chosen == NAME:
            _fill_tables(model)
        return chosen

    @wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if is_ours(model):
            _guard(model)

    @wraps(switch)
    def set_attn_implementation(
        model: Any, attn_implementation: Any, *arguments: Any, **options: Any
    ) -> None:
        before = model.config._attn_implementation
        switch(model, attn_implementation, *arguments, **options)
        # Where it cannot switch, transformers only logs that.
        if attn_implementation == NAME and own_attention(model) and not is_served(model):
            switch(model, before)
            _refuse(model)
        for part in reversed(list(model.modules())):
            if isinstance(part, PreTrainedModel) and is_ours(part):
                _guard(part)
        if is_served(model):
            _drop_refusals(model)

    for method in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(PreTrainedModel, method.__name__, method)


def _fill_tables(model: Any) -> None:
    """Some families look their attention's class up by the implementation's name, and know only their own."""
    for kind in type(model).__mro__:
        for name, table in members_of(kind.__module__).items():
            if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                table.setdefault(NAME, _refuse_class)


def _refuse_class(config: Any, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        f"models with a {type(config).__name__} have attention code of their own; "
        f"use attn_implementation='eager', or a dict that gives {NAME!r} to the other sub-configs only"
    )


def _guard(model: Any) -> None:
    """A part is finished before its whole, which may yet use our attention. So a refusal awaits a call."""
    own, hooks = own_attention(model), model._forward_pre_hooks.values()
    if not is_served(model):
        if own and _refuse_call not in hooks:
            model.register_forward_pre_hook(_refuse_call)
        return
    _drop_refusals(model)
    if _refuse_weights not in hooks:
        model.register_forward_pre_hook(_refuse_weights, with_kwargs=True)
        watch_offsets(model)
    if own:
        message = (
            f"transformers does not let {NAME!r} replace {', '.join(own)}; it serves the other attention"
        )
        warnings.warn(message, stacklevel=1)


def _drop_refusals(model: Any) -> None:
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _refuse_call]:
            del module._forward_pre_hooks[key]


def _refuse_call(model: Any, _arguments: Any) -> None:
    if is_ours(model) and not is_served(model):
        _refuse(model)


def _refuse(model: Any) -> NoReturn:
    raise UnsupportedError(
        f"models with a {type(model.config).__name__} have attention code of their own "
        f"({', '.join(own_attention(model))}), or do not pass the choice on to it; "
        "use attn_implementation='eager'"
    )


def _refuse_weights(model: Any, _arguments: Any, options: dict[str, Any]) -> None:
    asked = options.get("output_attentions")
    if (model.config.output_attentions if asked is None else asked) and is_ours(model):
        raise UnsupportedError(NO_WEIGHTS)
