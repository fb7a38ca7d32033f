"""`dispatcher run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import ConfigArgument, Json, Sizes, Targets, conclude, print_json, say
from dispatcher.errors import InputError
from dispatcher.support.files import check_destinations


def command(
    config: ConfigArgument,
    inputs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .safetensors or .npz file of the op's arguments. Default: random."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the first target's outputs to a .safetensors or .npz file."),
    ] = None,
    target: Targets = None,
    size: Sizes = None,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARGUMENT=NAME", help="Take an argument from the tensor of another name. Repeatable."
        ),
    ] = None,
    operands: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="ARGUMENT=VALUE", help="A scalar argument, as scale=0.1. Repeatable."),
    ] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Force one variant.")] = None,
    check: Annotated[str, typer.Option(metavar="MODE", help="auto, full, sample or off.")] = "auto",
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Of the random inputs (default 0) and of a sampled check."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run one config on random inputs or on a file, and check the result."""
    from dispatcher.cli import running
    from dispatcher.cli.arguments import read_config
    from dispatcher.cli.tensor_files import check_suffix, outputs_kind, write_tensors
    from dispatcher.core.call.dispatcher import Dispatcher
    from dispatcher.core.call.request import Request
    from dispatcher.core.check.compare import expect_mode

    loaded = read_config(config)
    check = check.strip().lower()
    expect_mode(check, seed)
    if output is not None:
        check_suffix(output)
    targets = running.choose_targets(loaded, config, target or ())
    dispatchers = [Dispatcher(loaded, name, variant) for name in targets]
    unused: list[str] = []
    if inputs is None:
        if tensor:
            raise InputError("--tensor names a tensor of the --inputs file, and there is none")
        arguments = running.random_arguments(loaded, size, operands, seed or 0, targets)
    else:
        if size:
            raise InputError("--size shapes random inputs; with --inputs the file's tensors have the sizes")
        arguments, unused = running.file_arguments(loaded, inputs, tensor, operands)
    if output is not None:
        call = Request(dispatchers[0].op, loaded, (), arguments, None).call
        check_destinations([(output, outputs_kind(call.outputs))], inputs=[inputs])
    if not as_json:
        running.say_arguments(dispatchers[0].op.title(loaded), arguments, unused)

    results = []
    for result in running.run_each(dispatchers, arguments, check, seed):
        results.append(result)
        if not as_json:
            running.say_result(result)
    passed = all(map(running.passed, results))
    unwritten = []
    if output is not None:
        try:
            write_tensors(output, results[0].outputs)
        except InputError as error:
            output, unwritten = None, [str(error)]
    if as_json:
        reports = [result.to_json() for result in results]
        verdict = None if check == "off" else passed
        found = {"op": loaded.op, "passed": verdict, "results": reports, "unused": unused, "output": output}
        print_json(found | ({"error": unwritten[0]} if unwritten else {}))
    elif output is not None:
        say(f"wrote {', '.join(results[0].outputs)} from {results[0].target} to {output}")
    conclude(not passed, unwritten)
