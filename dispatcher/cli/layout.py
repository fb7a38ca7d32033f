"""`dispatcher layout`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.cli.common import SVG, Json, console, print_json, say, show
from dispatcher.errors import InputError
from dispatcher.hardware.architectures import get_architecture
from dispatcher.support.files import is_stream, whole_file
from dispatcher.support.spelling import fold


def command(
    name: Annotated[str, typer.Argument(metavar="ARCH", help="Such as gfx942, gfx1100 or sm_80.")],
    shape: Annotated[
        str | None, typer.Option(metavar="MxNxK", help="Only this instruction, such as 16x16x16.")
    ] = None,
    lane: Annotated[int, typer.Option(metavar="N", help="The lane to mark.")] = 0,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw into this file instead of the terminal.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw which lane holds which element of A, B and C, plain and with A and B swapped."""
    from dispatcher.cli.lane_pictures import as_svg, as_text, heading
    from dispatcher.hardware.lanes import instructions

    arch = get_architecture(name)
    known = instructions(arch)
    chosen = [instruction for instruction in known if shape is None or fold(shape) == instruction.shape]
    if not chosen:
        shapes = ", ".join(instruction.shape for instruction in known)
        raise InputError(f"--shape: no kernel uses {shape!r} on {arch.name}; expected one of: {shapes}")
    if not 0 <= lane < arch.wave_size:
        raise InputError(f"--lane is {lane}; expected 0 to {arch.wave_size - 1} on {arch.name}")
    if svg is not None:
        if svg.suffix.lower() not in ("", ".svg"):
            raise InputError(f"--svg is {svg}, but the picture is an SVG; expected a name that ends in .svg")
        with whole_file(svg, SVG) as file:
            file.write(as_svg(chosen, lane, arch.name).encode())
    if as_json:
        layouts = [
            {"instruction": instruction.name, "form": form, "c_is_next_a": product.chains}
            | {letter: operand.lanes for letter, operand in product.operands.items()}
            for instruction in chosen
            for form, product in instruction.forms.items()
        ]
        print_json({"arch": arch.name, "wave_size": arch.wave_size, "layouts": layouts, "svg": svg})
    elif svg is not None:
        say(f"Wrote {svg}", stderr=is_stream(svg))  # Not into the picture.
    else:
        say(f"{arch.name}: C[i][j] += A[i][k] * B[k][j]. Each number is the lane that holds the element.")
        for instruction in chosen:
            for form, product in instruction.forms.items():
                say(f"\n{heading(instruction, form)}", "bold")
                for line in as_text(product, lane, console().width):
                    show(line, soft_wrap=True)
