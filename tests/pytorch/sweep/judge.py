"""Builds the models of one family, and gives the verdict on it."""

import copy
import importlib
import inspect
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

from dispatcher import UnsupportedError
from tests.pytorch.sweep.special_configs import DEFAULTS, REFERENCES
from tests.pytorch.sweep.tiny import randomize, tiny_config
from tests.pytorch.sweep.trial import NotBuilt, Trial, Wrong, blame, brief

MODELS = Path(transformers.__file__).parent / "models"
_MOST_WEIGHTS = 40e6
_CROSSED = {"is_decoder": True, "add_cross_attention": True}
_PREFERRED = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")


@dataclass
class Verdict:
    status: str = "not built"
    """Or "matched", "refused", "no attention" or "wrong"."""
    notes: list = field(default_factory=list)
    cases: list = field(default_factory=list)
    in_part: bool = False
    """Whether transformers keeps some of its attention to itself."""
    reached: list = field(default_factory=list)
    unreached: list = field(default_factory=list)


def families():
    return sorted({file.parent.name for file in MODELS.glob("*/modeling_*.py")} - {"auto"})


def judge(family, trial=Trial):
    verdict, found = Verdict(), []
    try:
        models, routed = _classes(family)
    except ImportError as error:
        return Verdict(notes=[brief(error)])
    decoders = [kind for kind in models if hasattr(kind.config_class, "add_cross_attention")][:1]
    for kind, fields in [(kind, {}) for kind in models] + [(kind, _CROSSED) for kind in decoders]:
        # A further model of the family is tried only for attention that is still to be seen.
        wanted = routed - set(verdict.reached) if {"matched", "refused"} & set(found) else None
        if wanted is not None and not wanted:
            break
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                status = _judge_model(kind, fields, wanted, verdict, trial)
        except UnsupportedError as error:
            status = "refused"
            verdict.notes.append(f"{kind.__name__}: {error}")
        except (NotBuilt, Wrong) as error:
            status = "wrong" if isinstance(error, Wrong) else "not built"
            verdict.notes.append(f"{kind.__name__} {status}: {error}")
        found.append(status)
        if status == "wrong" or (status == "no attention" and not routed):
            break
    found = [each for each in found if each != "no attention" or not routed]
    if "wrong" in found or found[:1] != ["refused"]:
        # The refusal of a part says nothing of a whole that was not built.
        order = ("wrong", "matched", *(() if routed else ("refused", "no attention")))
        verdict.status = next((each for each in order if each in found), "not built")
    else:
        verdict.status = "refused"
    verdict.unreached = sorted(routed - set(verdict.reached))
    return verdict


def _classes(family):
    """Its models, the likeliest first, and the names of its classes that call the attention interface."""
    models, routed = [], set()
    for file in sorted((MODELS / family).glob("modeling_*.py")):
        module = importlib.import_module(f"transformers.models.{family}.{file.stem}")
        for text in re.split("^class ", file.read_text(), flags=re.M)[1:]:
            kind = getattr(module, re.match(r"\w+", text)[0])
            if issubclass(kind, PreTrainedModel) and "forward" in vars(kind):
                models.append(kind)
            elif "ALL_ATTENTION_FUNCTIONS" in re.split(r"^def ", text, flags=re.M)[0]:
                routed.add(kind.__name__)

    def rank(kind):
        ends = [kind.__name__.endswith(end) for end in _PREFERRED]
        return ends.index(True) if any(ends) else len(ends), "For" in kind.__name__, len(kind.__name__)

    return sorted(models, key=rank), routed


def _build(kind, config, implementation):
    torch.manual_seed(0)
    return kind._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def _judge_model(kind, fields, wanted, verdict, trial):
    with blame(NotBuilt), torch.device("meta"):
        default = kind.config_class(
            **copy.deepcopy(DEFAULTS.get(kind.config_class.__name__.removesuffix("Config"), {}))
        )
        try:
            config = tiny_config(default, **fields)
            outline = _build(kind, config, "eager")
        except Exception:
            # Without weights, the full size is enough to see that our attention has no part in it.
            config, outline = None, _build(kind, default, "eager")
            if _calls_interface(outline):
                raise
    names = {type(module).__name__ for module in outline.modules()}
    if wanted is not None and not wanted & names:
        return None
    with blame(Wrong, "loading: "), torch.device("meta"):
        ours = _build(kind, config or default, "dispatcher")
    if not _calls_interface(outline):
        with suppress(NotBuilt), blame(NotBuilt):
            ours()  # A refusal comes before any look at the inputs.
        if own := [name for name in names if re.search("att(entio)?n", name, re.I)]:
            raise Wrong(f"runs its own {own} without a word")
        return "no attention"
    if (count := sum(each.numel() for each in outline.parameters())) > _MOST_WEIGHTS:
        largest = max(outline.named_parameters(), key=lambda each: each[1].numel())
        raise NotBuilt(f"still has {count} weights, as in {largest[0]} {tuple(largest[1].shape)}")
    with blame(NotBuilt):
        eager = randomize(_build(kind, config, REFERENCES.get(kind.config_class.__name__, "eager")))
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours = randomize(_build(kind, config, "dispatcher"))
    is_in_part = any("'dispatcher'" in str(each.message) for each in caught)
    trial(eager, ours, verdict, is_in_part).run()
    verdict.in_part |= is_in_part
    return "matched"


def _calls_interface(model):
    kinds = {type(module) for module in model.modules()}
    return any("ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(each.forward).__code__.co_names for each in kinds)
