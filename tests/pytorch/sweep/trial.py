"""Holds one model against `eager`.

The model runs in float32 and only our attention in float16, so that no fault hides in noise. The output of
each attention module counts, as well as the model's.
"""

import copy
import inspect
import re
import traceback
from contextlib import contextmanager, suppress
from itertools import islice

import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, Cache

from dispatcher import InputError, UnsupportedError
from dispatcher.transformers import register
from tests.pytorch.sweep import inputs as make
from tests.pytorch.sweep.special_inputs import INPUTS

TOLERANCE = 0.02


class Wrong(Exception):
    pass


class NotBuilt(Exception):
    pass


def brief(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}: {' '.join(str(error).split())[:200]}"


@contextmanager
def blame(kind, what=""):
    """Our refusals pass. Any other error is this kind's."""
    try:
        yield
    except (UnsupportedError, Wrong, NotBuilt):
        raise
    except Exception as error:
        raise kind(f"{what}{brief(error)}") from error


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


class _Softmaxes(TorchFunctionMode):
    """Notes the functions and classes that are named for attention, and that have PyTorch compute it."""

    def __init__(self):
        super().__init__()
        self.callers = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if re.search("softmax|attention", getattr(func, "__name__", "")):
            names = [
                each.f_code.co_qualname for each, _ in islice(traceback.walk_stack(inspect.currentframe()), 4)
            ]
            self.callers.update(name for name in names if "attention" in name.lower())
        return func(*args, **kwargs or {})


class Trial:
    def __init__(self, eager, ours, verdict, is_in_part):
        self.eager, self.ours, self.verdict, self.is_in_part = eager, ours, verdict, is_in_part
        self.name = type(ours).__name__
        self.arguments = inspect.signature(eager.forward).parameters
        self.called, self.sharpness, self.is_half = [], 1.0, False

    def run(self):
        register()
        self.attention = AttentionInterface()["dispatcher"]
        AttentionInterface.register("dispatcher", self.in_float16)
        try:
            self.all_cases()
        finally:
            register()
            self.verdict.reached = sorted({*self.verdict.reached, *self.called})

    def in_float16(self, module, query, key, value, *rest, **options):
        self.called.append(type(module).__name__)
        if self.is_half:
            return self.attention(module, query, key, value, *rest, **options)
        tensors = (query * self.sharpness).half(), key.half(), value.half()
        return self.attention(module, *tensors, *rest, **options)[0].to(value.dtype), None

    def outputs(self, model, inputs):
        seen = []
        hooks = [
            module.register_forward_hook(lambda _, __, output: seen.extend(_tensors(output)[:1]))
            for module in model.modules()
            if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names
        ]
        try:
            torch.manual_seed(0)
            inputs = copy.deepcopy(inputs)
            then = inputs.pop("then", None)  # What changes in a second call.
            output = model(**inputs)
            output = model(**inputs | then) if then else output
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
                errors.append(brief(error))
        raise NotBuilt(
            " | ".join(list(dict.fromkeys(errors))[:3]) or f"no inputs for {list(self.arguments)[:6]}"
        )

    def hold(self, case, run, expected):
        before = len(self.called)
        with blame(Wrong, f"{case}: "):
            error = distance(run(), expected)
        if not error < TOLERANCE:
            raise Wrong(
                f"{case}: off by {error:.3f} after {len(self.called) - before} calls of our attention"
            )
        self.verdict.cases = sorted({*self.verdict.cases, case})

    def all_cases(self):
        torch.manual_seed(0)
        with blame(NotBuilt):
            inputs, expected = self.first_that_runs(make.candidates(self.eager, INPUTS.get(self.name)))
        with _Softmaxes() as softmaxes:
            self.hold("plain", lambda: self.outputs(self.ours, inputs), expected)
        own = {name.partition(".")[0] for name in softmaxes.callers} - set(self.called)
        if own and not (self.called and self.is_in_part):
            raise Wrong(f"{sorted(own)} run attention of their own without a word")
        if not self.called:
            raise NotBuilt("its inputs reach no attention")
        for self.sharpness in (0.5, 8.0):
            if distance(self.outputs(self.ours, inputs), expected) > TOLERANCE:
                break
        else:
            raise NotBuilt("a wrong scale of the scores does not show")
        self.sharpness = 1.0
        for case in self.cases():
            try:
                case(inputs)
            except NotBuilt:
                pass  # Not a case that `eager` has.
            except UnsupportedError as error:
                self.verdict.notes.append(f"{self.name} {case.__name__}: {error}")

    def cases(self):
        return self.with_mask, self.with_cache, self.packed, self.with_weights, self.switched_in_float16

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
                if padding or f"{prefix}attention_mask" in inputs:
                    step[f"{prefix}attention_mask"] = (
                        torch.arange(end) >= torch.tensor([[0], [padding]])
                    ).long()
                if "logits_to_keep" in self.arguments:
                    step["logits_to_keep"] = 2
                torch.manual_seed(0)
                output = model(**step, **{name: cache}, use_cache=True)
                (cache,) = [each for each in output.values() if isinstance(each, Cache)]
                results.append(_tensors(output)[0][:, -2:])
            return results

        for padding in (0, 2):
            with blame(NotBuilt):
                expected = steps(self.eager, padding)
            self.hold("cache", lambda padding=padding: steps(self.ours, padding), expected)

    def packed(self, inputs):
        """By offsets alone, and with the positions that transformers' `DataCollatorWithFlattening` adds."""
        if list(inputs) != ["input_ids"] or inputs["input_ids"].ndim != 2:
            return
        parts = [inputs["input_ids"][:1, :7], inputs["input_ids"][1:, :5]]
        offsets = dict.fromkeys(
            ("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 7, 12], dtype=torch.int32)
        )

        def run(model, parts, has_positions, **options):
            if has_positions:
                options["position_ids"] = torch.cat([torch.arange(each.shape[1]) for each in parts])[None]
            try:
                return _tensors(model(input_ids=torch.cat(parts, 1), **options))[0]
            except InputError as error:
                raise (UnsupportedError(error) if "position_ids" in str(error) else error) from None

        for has_positions in (True, False):
            with blame(NotBuilt):
                expected = torch.cat([run(self.eager, [each], has_positions) for each in parts], 1)
                if run(self.eager, parts, has_positions, **offsets).shape != expected.shape:
                    return
            self.hold("packed", lambda p=has_positions: [run(self.ours, parts, p, **offsets)], [expected])

    def with_weights(self, inputs):
        def weights(model):
            output = model(**copy.deepcopy(inputs), output_attentions=True)
            return [x for name, each in output.items() if "attentions" in name for x in _tensors(each)]

        with blame(NotBuilt):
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
        with blame(Wrong, "float16: "):
            self.eager.set_attn_implementation("dispatcher")
            try:
                got = self.outputs(self.eager, half)
            except InputError as error:  # A model that insists on float32 there.
                raise (UnsupportedError(error) if "torch.autocast" in str(error) else error) from None
        if len(self.called) == before or any(each.isnan().any() for each in got):
            raise Wrong("float16: set_attn_implementation leaves our attention out, or it gives NaN")
        self.verdict.cases = sorted({*self.verdict.cases, "float16"})
