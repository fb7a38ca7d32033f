"""Holds the models of one family against `eager`.

The model runs in float32 and only our attention in float16, so that no fault hides in noise. The output of
each attention module counts, as well as the model's.
"""

import copy
import importlib
import inspect
import re
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers import AttentionInterface, Cache, PreTrainedModel

from dispatcher import InputError, UnsupportedError
from dispatcher.transformers import register
from tests.pytorch.sweep import inputs as make
from tests.pytorch.sweep.special import DEFAULTS, INPUTS
from tests.pytorch.sweep.tiny import randomize, tiny_config

MODELS = Path(transformers.__file__).parent / "models"
TOLERANCE = 0.02
_MOST_WEIGHTS = 40e6
_PREFERRED = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")


class Wrong(Exception):
    pass


class NotBuilt(Exception):
    pass


@dataclass
class Verdict:
    status: str = "not built"
    """Or "matched", "refused", "no attention" or "wrong"."""
    notes: list = field(default_factory=list)
    cases: list = field(default_factory=list)
    in_part: bool = False
    reached: list = field(default_factory=list)
    unreached: list = field(default_factory=list)


def families():
    return sorted({file.parent.name for file in MODELS.glob("*/modeling_*.py")} - {"auto"})


def judge(family):
    verdict, found = Verdict(), []
    try:
        models, routed = _classes(family)
    except ImportError as error:
        return Verdict(notes=[_brief(error)])
    for kind in models:
        # A further model of the family is tried only for attention that is still to be seen.
        wanted = routed - set(verdict.reached) if {"matched", "refused"} & set(found) else None
        if wanted is not None and not wanted:
            break
        try:
            with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                status = _judge_model(kind, wanted, verdict)
            verdict.in_part |= status == "matched" and any("'dispatcher'" in str(w.message) for w in caught)
        except (UnsupportedError, InputError) as error:
            status = "refused"
            verdict.notes.append(f"{kind.__name__}: {error}")
        except (NotBuilt, Wrong) as error:
            status = "wrong" if isinstance(error, Wrong) else "not built"
            verdict.notes.append(f"{kind.__name__} {status}: {error}")
        found.append(status)
        if status == "wrong" or (status == "no attention" and not routed):
            break
    # The refusal of a part, or its lack of attention, says nothing of a whole that was not built.
    if routed and (found[0] == "not built" or "refused" not in found):
        found = [each for each in found if each in ("wrong", "matched")]
    order = ("wrong", "matched", "refused", "no attention")
    verdict.status = next((each for each in order if each in found), "not built")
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


def _brief(error):
    if "-v" in __import__("sys").argv:
        __import__("traceback").print_exception(error, limit=-3)
    last = __import__("traceback").extract_tb(error.__traceback__)
    last = [f for f in last if "/models/" in f.filename and "transformers/models" in f.filename][-1:]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}" + "".join(
        f" @{f.name}: {f.line[:90]}" for f in last
    )


@contextmanager
def _blame(kind, what=""):
    """Our refusals pass. Any other error is this kind's."""
    try:
        yield
    except (UnsupportedError, Wrong, NotBuilt):
        raise
    except Exception as error:
        raise kind(f"{what}{_brief(error)}") from error


def _build(kind, config, implementation):
    torch.manual_seed(0)
    return kind._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def _judge_model(kind, wanted, verdict):
    with _blame(NotBuilt), torch.device("meta"):
        default = DEFAULTS.get(kind.__name__, kind.config_class)()
        try:
            config = tiny_config(default)
            outline = _build(kind, config, "eager")
        except Exception:
            # Without weights, the full size is enough to see that our attention has no part in it.
            config, outline = None, _build(kind, default, "eager")
            if _calls_interface(outline):
                raise
    names = {type(module).__name__ for module in outline.modules()}
    if wanted is not None and not wanted & names:
        return None
    with _blame(Wrong, "loading: "), torch.device("meta"):
        ours = _build(kind, config or default, "dispatcher")
    if not _calls_interface(outline):
        with suppress(NotBuilt), _blame(NotBuilt):
            ours()  # A refusal comes before any look at the inputs.
        if own := [name for name in names if re.search("att(entio)?n", name, re.I)]:
            raise Wrong(f"runs its own {own} without a word")
        return "no attention"
    if (count := sum(each.numel() for each in outline.parameters())) > _MOST_WEIGHTS:
        largest = max(outline.named_parameters(), key=lambda each: each[1].numel())
        raise NotBuilt(f"still has {count} weights, as in {largest[0]} {tuple(largest[1].shape)}")
    with _blame(NotBuilt):
        eager = randomize(_build(kind, config, "eager"))
    ours = randomize(_build(kind, config, "dispatcher"))
    return _Trial(eager, ours, verdict).run()


def _calls_interface(model):
    kinds = {type(module) for module in model.modules()}
    return any("ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(each.forward).__code__.co_names for each in kinds)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value.clone()] if value.is_floating_point() and value.numel() else []
    if isinstance(value, dict):
        value = [each for name, each in value.items() if "attentions" not in name]
    return [x for each in value for x in _tensors(each)] if isinstance(value, (list, tuple)) else []


def distance(got, expected):
    """The largest relative error of any tensor."""
    if [each.shape for each in got] != [each.shape for each in expected]:
        return torch.inf
    errors = [0.0]
    for a, b in zip(got, expected, strict=True):
        real = b.abs() < 1e4  # Some outputs hold masks.
        a, b = a[real].double(), b[real].double()
        errors.append(((a - b).norm() / (b.norm() + 1e-6)).nan_to_num(torch.inf).item())
    return max(errors)


class _Trial:
    def __init__(self, eager, ours, verdict):
        self.eager, self.ours, self.verdict = eager, ours, verdict
        self.name = type(ours).__name__
        self.arguments = inspect.signature(eager.forward).parameters
        self.called, self.sharpness = [], 1.0

    def run(self):
        register()
        self.attention = AttentionInterface()["dispatcher"]
        AttentionInterface.register("dispatcher", self.in_float16)
        try:
            return self.all_cases()
        finally:
            register()
            self.verdict.reached = sorted({*self.verdict.reached, *self.called})

    def in_float16(self, module, query, key, value, *rest, **options):
        self.called.append(type(module).__name__)
        if not self.is_half:
            tensors = (query * self.sharpness).half(), key.half(), value.half()
        else:
            tensors = query, key, value
        output, weights = self.attention(module, *tensors, *rest, **options)
        return output if self.is_half else output.to(value.dtype), weights

    is_half = False

    def outputs(self, model, inputs):
        seen = []
        hooks = [
            module.register_forward_hook(lambda _, __, output: seen.extend(_tensors(output)[:1]))
            for module in model.modules()
            if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names
        ]
        try:
            torch.manual_seed(0)
            output = model(**copy.deepcopy(inputs))
            if isinstance(output, tuple) and type(output) is tuple:
                output = _tensors(output)[:1]  # The rest may be attention weights.
            return _tensors(output) + seen
        finally:
            for hook in hooks:
                hook.remove()

    def first_that_runs(self, candidates):
        errors = []
        for inputs in candidates:
            try:
                expected = self.outputs(self.eager, inputs)
                if expected and not any(each.isnan().any() for each in expected):
                    return inputs, expected
                errors.append("eager gives NaN, or nothing")
            except Exception as error:
                errors.append(_brief(error))
        raise NotBuilt(
            " | ".join(list(dict.fromkeys(errors))[:3]) or f"no inputs for {list(self.arguments)[:6]}"
        )

    def hold(self, case, run, expected, tolerance=TOLERANCE):
        before = len(self.called)
        with _blame(Wrong, f"{case}: "):
            error = distance(run(), expected)
        if not error < tolerance:
            raise Wrong(
                f"{case}: off by {error:.3f} after {len(self.called) - before} calls of our attention"
            )
        self.verdict.cases = sorted({*self.verdict.cases, case})

    def all_cases(self):
        torch.manual_seed(0)
        with _blame(NotBuilt):
            inputs, expected = self.first_that_runs(make.candidates(self.eager, INPUTS.get(self.name)))
        self.hold("plain", lambda: self.outputs(self.ours, inputs), expected)
        if not self.called:
            raise NotBuilt("its inputs reach no attention")
        self.sharpness = 0.5
        if distance(self.outputs(self.ours, inputs), expected) < TOLERANCE:
            raise NotBuilt("a wrong scale of the scores does not show")
        self.sharpness = 1.0
        for case in (
            self.with_mask,
            self.with_cache,
            self.packed,
            self.with_weights,
            self.switched_in_float16,
        ):
            try:
                case(inputs)
            except NotBuilt:
                pass  # Not a case that `eager` has.
            except UnsupportedError as error:
                self.verdict.notes.append(f"{self.name} {case.__name__}: {error}")
        return "matched"

    def with_mask(self, inputs):
        inputs, expected = self.first_that_runs(make.padded(self.eager, inputs))
        self.hold("mask", lambda: self.outputs(self.ours, inputs), expected)

    def with_cache(self, inputs):
        """A prompt, three more tokens and one more, with and without padding on the left."""
        name = next((each for each in ("cache", "past_key_values") if each in self.arguments), None)
        prefix = "decoder_" if "decoder_input_ids" in inputs else ""
        if name is None or f"{prefix}input_ids" not in inputs:
            return
        tokens = inputs[f"{prefix}input_ids"]
        length = tokens.shape[1]

        def steps(model, padding):
            cache, results = None, []
            for start, end in ((0, length - 4), (length - 4, length - 1), (length - 1, length)):
                step = (inputs if prefix or not start else {}) | {f"{prefix}input_ids": tokens[:, start:end]}
                if padding:
                    step[f"{prefix}attention_mask"] = (torch.arange(end) >= torch.tensor([[0], [2]])).long()
                if "logits_to_keep" in self.arguments:
                    step["logits_to_keep"] = 2
                torch.manual_seed(0)
                output = model(**step, **{name: cache}, use_cache=True)
                (cache,) = [each for each in output.values() if isinstance(each, Cache)]
                results.append(_tensors(output)[0][:, -2:])
            return results

        for padding in (False, True):
            with _blame(NotBuilt):
                expected = steps(self.eager, padding)
            self.hold("cache", lambda padding=padding: steps(self.ours, padding), expected)

    def packed(self, inputs):
        """As transformers' `DataCollatorWithFlattening` hands it over."""
        if list(inputs) != ["input_ids"] or inputs["input_ids"].ndim != 2:
            return
        parts = [inputs["input_ids"][:1, :7], inputs["input_ids"][1:, :5]]

        def run(model, parts, **options):
            if "position_ids" in self.arguments:
                options["position_ids"] = torch.cat([torch.arange(each.shape[1]) for each in parts])[None]
            return _tensors(model(input_ids=torch.cat(parts, 1), **options))[0]

        offsets = torch.tensor([0, 7, 12], dtype=torch.int32)
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 7, "max_length_k": 7}
        options["seq_idx"] = torch.tensor([[0] * 7 + [1] * 5], dtype=torch.int32)
        with _blame(NotBuilt):
            expected = torch.cat([run(self.eager, [each]) for each in parts], 1)
            if run(self.eager, parts, **options).shape != expected.shape:
                return
        with suppress(Exception), self.kept_apart(options["seq_idx"][0]):
            apart = run(self.eager, parts, **options)
            # Positions that count on, or a recurrent layer, join sequences whatever the attention does.
            if distance([apart], [expected]) > TOLERANCE:
                self.verdict.notes.append(f"{self.name} joins packed sequences outside its attention")
                expected = apart
        self.hold("packed", lambda: [run(self.ours, parts, **options)], [expected])

    @contextmanager
    def kept_apart(self, sequence):
        """Has the model's own `eager` attention hide the keys of other sequences."""
        apart = torch.where(sequence[:, None] == sequence, 0.0, -torch.inf)[None, None]

        def attention(module, query, key, value, attention_mask, **options):
            mask = apart if attention_mask is None else attention_mask + apart
            return inspect.getmodule(module).eager_attention_forward(
                module, query, key, value, mask, **options
            )

        with patch.dict(AttentionInterface._global_mapping, eager=attention):
            yield

    def with_weights(self, inputs):
        def weights(model):
            output = model(**inputs, output_attentions=True)
            return [x for name, each in output.items() if "attentions" in name for x in _tensors(each)]

        with _blame(NotBuilt):
            expected = weights(self.eager)
        with suppress(UnsupportedError):
            self.hold("weights", lambda: weights(self.ours), expected)

    def switched_in_float16(self, inputs):
        """As users run it. Experts and top-k choices flip in float16, so this only shows that it runs."""
        half = {
            name: x.half() if torch.is_tensor(x) and x.is_floating_point() else x
            for name, x in inputs.items()
        }
        self.eager.half()
        with suppress(NotBuilt):
            half, _ = self.first_that_runs(make.padded(self.eager, half))
        half, _ = self.first_that_runs([half])
        self.is_half, before = True, len(self.called)
        with _blame(Wrong, "float16: "):
            self.eager.set_attn_implementation("dispatcher")
            got = self.outputs(self.eager, half)
        if len(self.called) == before or any(each.isnan().any() for each in got):
            raise Wrong("float16: set_attn_implementation leaves our attention out, or it gives NaN")
        self.verdict.cases = sorted({*self.verdict.cases, "float16"})
