"""The file that `dispatcher run` writes its outputs to."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from dispatcher.core.contract.dtypes import Array
from dispatcher.core.tensors.files import EXPECTED, TensorFile
from dispatcher.errors import InputError
from dispatcher.support.files import Kind, whole_file

_MARK = "dispatcher run"


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(f"cannot tell the format of {path} from its name; {EXPECTED}")


def outputs_kind(names: Collection[str]) -> Kind:
    """A checkpoint has the same format, so the file must be from `run`, or hold just these tensors."""

    def recognises(path: Path) -> bool:
        try:
            file = TensorFile(path)
        except InputError:
            return False
        return file.metadata.get("written_by") == _MARK or set(file.names) == set(names)

    return Kind("an earlier output of `dispatcher run`", recognises)


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with whole_file(path, outputs_kind(tensors)) as file:
        if path.suffix.lower() == ".npz":
            np.savez(buffer := io.BytesIO(), **dense)  # type: ignore[arg-type]
            with zipfile.ZipFile(buffer, "a") as archive:
                archive.comment = _MARK.encode()
            file.write(buffer.getbuffer())
        else:
            file.write(safetensors.numpy.save(dense, {"written_by": _MARK}))
