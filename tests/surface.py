"""Lists the public surface, a fact a line. `python -m tests.surface` adds new facts to the stored listing."""

import inspect
import typing
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel

from dispatcher.cli.app import app
from dispatcher.core.contract import hookspecs
from dispatcher.core.plugins.registry import registry
from dispatcher.plugin import ARCHITECTURES

LISTING = Path(__file__).with_name("surface.txt")
MODULES = [
    "dispatcher",
    "dispatcher.errors",
    "dispatcher.plugin",
    "dispatcher.fmha_utils",
    "dispatcher.testing",
    "dispatcher.torch",
    "dispatcher.tracing",
    "dispatcher.transformers",
    "dispatcher.validation",
    "dispatcher_emu",
    "dispatcher_hip",
    "dispatcher_isa",
]
# Users receive these and never construct them, so the arguments of their constructors are free to change.
RECEIVED = {
    "Allocation", "Architecture", "Call", "CaseReport", "Check", "Comparison", "DeviceRecord", "Dispatcher",
    "ElementFunction", "Explanation", "FmhaRunner", "HeatMap", "Location", "Outcome", "Packed", "Report",
    "Result", "SanitizerError", "SanitizerReport", "SharedAccess",
}  # fmt: skip
FOREIGN = {"abc", "builtins", "enum", "pydantic", "torch", "typing"}
OPS = [
    {"op": "fmha", "hdim_q": 64},
    {"op": "rope", "hdim": 64},
    *({"op": "gemv", "weight_format": name} for name in ("int8", "q4_0")),
    *({"op": "reduce", "function": name} for name in ("softmax", "log_softmax", "rmsnorm", "layernorm")),
]


def exported(module_name):
    module = import_module(module_name)
    return {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}


def surface():
    facts = [*_commands("dispatcher", typer.main.get_command(app)), *_built_in()]
    seen = set()
    for module in MODULES:
        for path, value in exported(module).items():
            facts += [path] if id(value) in seen else describe(path, value)
            seen.add(id(value))
    return set(facts)


def describe(path, value):
    yield path
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and not typing.get_origin(value):
        yield from _members(path, value)
    elif inspect.isfunction(inspect.unwrap(value)):
        yield from _arguments(path, value)


def _arguments(path, function):
    """Moving an argument, or taking its default or its name away, breaks callers as removing it does."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path}({'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'})"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path}({position}: {parameter.name})"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{path}({parameter.name}=)"
        if parameter.default is not parameter.empty:
            yield f"{path}({parameter.name} is optional)"


def _members(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in FOREIGN]
    if issubclass(cls, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:-3])
    if issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            yield from [] if field.is_required() else [f"{path}({name} is optional)"]
            yield from (f"{path}.{name} = {choice!r}" for choice in _choices(field.annotation))
    elif cls.__name__ not in RECEIVED and any("__init__" in vars(base) for base in own):
        yield from _arguments(path, cls)
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in names:
        if name == "__call__" or not name.startswith(("_", "model_", "test_", "pytest")):
            member = getattr(cls, name, None)
            yield f"{path}.{name}"
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from _arguments(f"{path}.{name}", member)


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _commands(path, command):
    yield f"$ {path}"
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    yield from (f"$ {path} {flag}" for option in options for flag in (*option.opts, *option.secondary_opts))
    yield from (f"$ {path} <argument {index}>" for index in range(len(command.params) - len(options)))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{path} {name}", inner)


def _built_in():
    yield from (f"hook {name}" for name, it in vars(hookspecs).items() if hasattr(it, "dispatcher_spec"))
    yield from (f"architecture {name}" for name in ARCHITECTURES)
    yield from (f"backend {name}" for name in registry().backends)
    for fields in OPS:
        op, label = registry().op(fields["op"]), " ".join(v for v in fields.values() if isinstance(v, str))
        required, optional = op.parameters(op.config_type(**fields))
        yield from (f"op {label}({position}: {name})" for position, name in enumerate((*required, *optional)))
        yield from (f"op {label}({name} is optional)" for name in optional)
        yield from (f"op {op.name} variant {variant.name}" for variant in registry().variants(op.name))
        yield from (f"dispatcher.Result.{name}" for name in op.side_outputs)


if __name__ == "__main__":
    stored = set(LISTING.read_text().splitlines()) if LISTING.exists() else set()
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted(stored | surface())))
