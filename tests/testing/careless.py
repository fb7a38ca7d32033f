"""Backends that are right but for one option, which they ignore.

They are derived from the ops' configs and parameters, and not from the suite. So a new field, value or
operand brings a new backend, and that must fail.
"""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dispatcher import setup_dispatcher
from dispatcher.core.plugins.registry import registry
from dispatcher.ops.common.quantized.formats import FORMATS
from dispatcher.plugin import DATA_TYPES, Backend, BackendStatus, LibraryDevice
from dispatcher.testing.trials import choices

ATTENTION = ("fmha", "fmha_bwd")
OPS = (*ATTENTION, "rope", "kv_append", "gemv", "dequantize", "reduce", "reduce_bwd")
HARMLESS = {
    # Hints and checks, which change no result.
    *(f"{op}-{name}" for op in ATTENTION for name in ("problem", "max_seqlen_q", "max_seqlen_k")),
    *("fmha-num_splits", "fmha_bwd-lse=False as True", "fmha_bwd-lse=True as False"),
    # Only runs that are compared with each other can tell.
    *("fmha_bwd-deterministic=False as True", "fmha_bwd-deterministic=True as False"),
    # "causal" is for equal lengths alone, where it is both of the other diagonals.
    *(f"{op}-mask=causal as {other}" for op in ATTENTION for other in ("top_left", "bottom_right")),
    *(f"{op}-mask={other} as causal" for op in ATTENTION for other in ("no", "top_left", "bottom_right")),
    "reduce_bwd-bias",  # No gradient depends on it.
    # A wider type is no less right.
    *(f"{op}-data_type={kind} as fp32" for op in OPS for kind in ("fp16", "bf16")),
    # The library decides which outputs it takes, and where they go.
    *("fmha-lse=False as True", "rope-inplace", "kv_append-inplace"),
    *("fmha_bwd-bias_grad=False as True", "fmha_bwd-sinks_grad=False as True"),
}


@dataclass
class Job:
    """What the backend takes a call to be."""

    config: dict[str, Any]
    inputs: dict[str, Any]
    output_type: Any = np.float64


@dataclass(frozen=True)
class Neglect:
    op: str
    option: str
    concerns: Any
    """Whether a `Job` has the option."""
    apply: Any

    def __str__(self):
        return f"{self.op}-{self.option}"


def _resized(tensor, order, into):
    """The same memory, taken for another order of axes."""
    return tensor.reshape([tensor.shape[order.index(axis)] for axis in into])


def _take_value_as(field, other, job):
    config, inputs = job.config, job.inputs
    if field == "data_type":
        for name, x in inputs.items():
            if isinstance(x, np.ndarray) and x.dtype == DATA_TYPES[config[field]]:
                inputs[name] = x.astype(DATA_TYPES[other]).astype(x.dtype)
        if config["op"] == "dequantize":  # It has no floats but its output.
            job.output_type = DATA_TYPES[other]
        return
    if field == "kv_data_type":
        for name in inputs.keys() & ({"k_cache", "v_cache"} if "k_cache" in inputs else {"k", "v"}):
            inputs[name] = inputs[name].astype(DATA_TYPES[other or config["data_type"]])
        job.inputs = {name: x for name, x in inputs.items() if not name.endswith("_scale")}
    elif field == "rope" and not other:
        inputs["positions"] = np.zeros(inputs["k"].shape[config["layout"].index("s") - 4], np.int32)
        return
    elif field == "layout" and config["op"] == "kv_append":
        for name in inputs.keys() & {"q", "k", "v", *["k_cache", "v_cache"] * ("block_table" not in inputs)}:
            if inputs[name].ndim == 4:
                inputs[name] = _resized(inputs[name], config[field], other)
    elif field == "layout":
        for name in inputs.keys() & {"q", "k", "o", "dout", *["v"] * (config.get("vlayout") != "c")}:
            if inputs[name].ndim == 4 and (name == "q" or "block_table" not in inputs):
                inputs[name] = _resized(inputs[name], config[field], other)
    elif field == "vlayout" and not inputs.keys() & {"cu_seqlens_q", "block_table"}:
        orders = {"r": config["layout"], "c": "bhds"}
        inputs["v"] = _resized(inputs["v"], orders[config[field]], orders[other])
    elif field == "weight_format" and "indices" in inputs:
        inputs["weight"] = np.resize(inputs["weight"], (len(inputs["weight"]), FORMATS[other].row_bytes(512)))
    elif field == "weight_format":
        length = inputs["x"].shape[-1] // 256 * 256
        shape, x = (len(inputs["weight"]), FORMATS[other].row_bytes(length)), inputs["x"][..., :length]
        weight = np.resize(inputs["weight"], shape).view(np.uint8)
        job.inputs = {"weight": weight, "x": x.astype(DATA_TYPES[config["data_type"]])}
    elif field == "function":
        vectors = {"weight": 1.0, "bias": 0.0, "residual": 1.0} | inputs
        wanted = {"rmsnorm": "weight", "add_rmsnorm": "residual weight", "layernorm": "weight bias"}
        job.inputs = {name: vectors[name] for name in ("x", *wanted.get(other, "").split())}
        if config["op"] == "reduce_bwd":
            seeds = ("grad_output0", "grad_output1") if other == "add_rmsnorm" else ("grad_output",)
            job.inputs |= dict.fromkeys(seeds, inputs.get("grad_output", inputs.get("grad_output0")))
        config.pop("wanted", None)
    elif field == "dropout":
        job.inputs = {name: x for name, x in inputs.items() if not name.startswith("dropout_")}
        job.inputs |= {"dropout_p": 0.1, "dropout_seed": 0} if other else {}
    elif field == "mask" and other == "no":
        config.update(window_left=None, window_right=None)
    elif field == "vlayout":
        return
    config[field] = other


def _reset(field, default, job):
    config, inputs = job.config, job.inputs
    if field == "hdim_q":  # The rest of its part is in the tensors' shapes.
        inputs.setdefault("scale", default**-0.5)
    elif field == "hdim_v" and "v_cache" in inputs:
        config[field] = None
        inputs |= {
            name: inputs[name].take(range(config["hdim"]), -1, mode="wrap") for name in ("v", "v_cache")
        }
    elif field == "hdim_v":
        config[field] = config["hdim_q"]
        axis = 2 if config["vlayout"] == "c" else -1
        inputs["v"] = inputs["v"].take(range(config[field]), axis, mode="wrap")
        for name in inputs.keys() & {"o", "dout"}:
            inputs[name] = inputs[name].take(range(config[field]), -1, mode="wrap")
    elif field == "hdim":
        config["base"] **= config[field] / default
    elif field == "function":
        _take_value_as(field, "softmax", job)
    else:
        config[field] = default


def _drop(name, required, job):
    inputs = job.inputs
    if name == "cu_seqlens_q" and "k_cache" in inputs:  # Any other guess would leave the cache.
        inputs[name] = np.minimum(inputs[name], inputs[name][1])
    elif name.startswith("cu_seqlens"):
        inputs[name] = np.linspace(0, inputs[name][-1], len(inputs[name])).astype(np.int32)
    elif name == "block_table":
        inputs[name] = np.arange(inputs[name].size, dtype=np.int32).reshape(inputs[name].shape)
    elif name.startswith("dropout_"):
        inputs[name] = 0
    elif name in ("cos", "sin"):
        del inputs["cos"], inputs["sin"]
    elif name == "seqlens_k" and "block_table" in inputs:
        return
    elif required or name in ("q", "k", "v", "k_cache", "v_cache"):
        inputs[name] = np.full_like(inputs[name], name != "bias")
    else:
        del inputs[name]
        if name == "seqlens_k":  # They would take its place.
            inputs.pop("positions", None)
        if job.config.get(f"{name}_grad"):
            job.config[f"{name}_grad"] = False


def _first_only(name, job):
    job.inputs[name] = np.broadcast_to(job.inputs[name][:1], job.inputs[name].shape)


def _as_dense(name, job):
    """It reads consecutive elements. They are kept valid, or it would fail for that alone."""
    view = job.inputs[name]
    memory = np.lib.stride_tricks.as_strided(view[::-1], (view.size,), (view.itemsize,))
    values = (
        np.clip(memory, 0 if name == "block_table" else view.min(), view.max())
        .astype(view.dtype)
        .reshape(view.shape)
    )
    job.inputs[name] = np.sort(values) * (view > 0) if name.startswith("cu_") else values


def _signed(name, job):
    job.inputs[name] = job.inputs[name].view(np.int8)


def _bool_as_additive(job):
    job.inputs["bias"] = job.inputs["bias"].astype(np.float32)


def _one_head_of_k(job):
    axis = 2 if job.config["layout"] == "bshd" or "block_table" in job.inputs else 1
    job.inputs["k"] = job.inputs["k"].take([0] * job.inputs["k"].shape[axis], axis)


def _tensor(name, test):
    return lambda job: isinstance(x := job.inputs.get(name), np.ndarray) and test(x)


def _field(name, test):
    return lambda job: test(job.config[name])


def _neglects_of(name):
    op = registry().op(name)
    new, enumerated = partial(Neglect, name), choices(op)
    for field, values in enumerated.items():
        # Of many values, each is taken for the next alone.
        ring = itertools.pairwise([*values, values[0]])
        for value, other in itertools.permutations(values, 2) if len(values) < 8 else ring:
            concerns = _field(field, lambda found, value=value: found == value)
            yield new(f"{field}={value} as {other}", concerns, partial(_take_value_as, field, other))
    for field, info in op.config_type.model_fields.items():
        if field not in ("op", "target", *enumerated):
            concerns = _field(field, lambda found, info=info: found != info.default)
            yield new(field, concerns, partial(_reset, field, info.default))
    operands = {}
    for values in itertools.product(*enumerated.values()):
        with suppress(ValueError):  # Some values do not go together.
            required, optional = op.parameters(op.config_type(**dict(zip(enumerated, values, strict=True))))
            operands |= dict.fromkeys(required, True) | dict.fromkeys(optional, False)
    for operand, required in operands.items():
        concerns = partial(lambda operand, job: operand in job.inputs, operand)
        yield new(operand, concerns, partial(_drop, operand, required))


def _finer_neglects():
    """Of an operand's form, or of an option beside another."""
    yield Neglect("reduce", "a function", _field("function", callable), partial(_reset, "function", None))
    for norm in ("rmsnorm", "layernorm"):
        concerns = _field("function", lambda found, norm=norm: found == norm)
        yield Neglect("reduce", f"eps of {norm}", concerns, partial(_drop, "eps", False))
    yield Neglect("fmha", "bool bias", _tensor("bias", lambda x: x.dtype == bool), _bool_as_additive)
    yield Neglect("fmha", "heads of k", _tensor("k", lambda x: x.ndim == 4), _one_head_of_k)
    for name in ("weight", "x"):
        concerns = _tensor(name, lambda x: x.dtype == np.uint8)
        int8 = partial(
            lambda concerns, job: job.config["weight_format"] == "int8" and concerns(job), concerns
        )
        yield Neglect("gemv", f"uint8 {name}", int8, partial(_signed, name))
    by_row = {
        "fmha": {"alibi_slopes": 2},
        "rope": {"positions": 2},
        "gemv": {"x": 2, "weight_scale": 1, "weight_zero_point": 1, "input_scale": 1, "input_zero_point": 1},
    }
    for op, names in by_row.items():
        for name, axes in names.items():
            concerns = _tensor(name, lambda x, axes=axes: x.ndim == axes)
            yield Neglect(op, f"rows of {name}", concerns, partial(_first_only, name))


def _neglects_of_strides():
    tensors = {
        "fmha": "q k v bias alibi_slopes sinks seqlens_k cu_seqlens_q cu_seqlens_k block_table",
        "fmha_bwd": "dout q k v o lse dlse bias sinks cu_seqlens_q cu_seqlens_k",
        "rope": "q k positions inv_freq cos sin",
        "kv_append": "q k v k_cache v_cache inv_freq cos sin",
        "gemv": "weight x weight_scale weight_zero_point input_scale input_zero_point",
        "dequantize": "weight indices",
        "reduce": "x residual weight bias",
    }
    for op, names in tensors.items():
        for name in names.split():
            concerns = _tensor(name, lambda x: not x.flags.c_contiguous and x.strides[0] < 0)
            yield Neglect(op, f"strides of {name}", concerns, partial(_as_dense, name))


def neglects():
    return [*itertools.chain(*map(_neglects_of, OPS)), *_finer_neglects(), *_neglects_of_strides()]


class CarelessDevice(LibraryDevice):
    """Gives the reference's answer to the call as it understands it."""

    name = "a careless library"

    def __init__(self, spec, neglect=None, refusal=lambda op, call: None):
        self.target, self.neglect, self._refusal = f"careless:{spec}", neglect, refusal

    def refusal(self, op, call):
        return self._refusal(op, call)

    def execute(self, op, call, inputs):
        job = Job(dict(call.config), dict(inputs))
        with np.errstate(all="ignore"):
            if self.neglect and self.neglect.op == op and self.neglect.concerns(job):
                job.inputs.pop("problem", None)
                self.neglect.apply(job)
            answers = setup_dispatcher(job.config).reference(**job.inputs)
            answers = [*(answers if isinstance(answers, tuple) else [answers]), *[np.zeros(1)] * 3]
            answers = [answer.astype(job.output_type) for answer in answers]
            pairs = zip(call.outputs.items(), answers, strict=False)
            return {name: np.resize(x, spec.shape).astype(spec.dtype) for (name, spec), x in pairs}, 1.0


class CarelessBackend(Backend):
    name = "careless"

    def __init__(self):
        self.devices = {}

    def add(self, neglect=None, **arguments):
        spec = str(len(self.devices))
        self.devices[spec] = CarelessDevice(spec, neglect, **arguments)
        return self.devices[spec]

    def status(self):
        return BackendStatus(list(self.devices.values()))

    def device(self, spec):
        return self.devices[spec]
