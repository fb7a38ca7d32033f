"""Reads named tensors from .safetensors and .npz files. The content decides the format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from safetensors import safe_open

from dispatcher.core.contract.dtypes import DATA_TYPES, Array
from dispatcher.errors import InputError
from dispatcher.support.spelling import fold

Names = Collection[str]

EXPECTED = "expected a .safetensors or .npz file"
_LISTED_NAMES = 40
_NO_PICKLES = "pickles are never loaded, since they can run code. Save it with safetensors or numpy.savez"
_OTHER_FORMATS = {
    rb"\Z": f"is empty; {EXPECTED}",
    rb"\x80": f"is a pickle; {_NO_PICKLES}",
    rb"\x93NUMPY": f"is a .npy file, whose one array has no name; {EXPECTED}",
    rb"\x1f\x8b": "is packed with gzip; unpack it, or save it with numpy.savez_compressed",
    rb"version h": "is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    rb"(?!PK)": f"is of another format; {EXPECTED}",
}


class TensorFile:
    """Only the tensors that are asked for are read. Any fault is an `InputError` that names the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            with path.open("rb") as file:
                start = file.read(9)
            self._is_npz = start[8:] != b"{"
            if not self._is_npz:
                with safe_open(path, framework="np") as tensors:
                    self.names = list(tensors.keys())
                    self.metadata: dict[str, str] = tensors.metadata() or {}
                return
            for pattern, cause in _OTHER_FORMATS.items():
                if re.match(pattern, start):
                    raise InputError(f"{path} {cause}")
            with ZipFile(path) as archive:
                members = archive.namelist()
                self.metadata = {"written_by": archive.comment.decode(errors="replace")}
        if any(member.endswith(".pkl") for member in members):
            raise InputError(f"{path} is a PyTorch pickle; {_NO_PICKLES}")
        self.names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]

    def find(
        self, required: Names, optional: Names, renamed: Mapping[str, str], given: Names, hint: str
    ) -> dict[str, str]:
        """For each argument that is not `given`, the file's spelling of its name, if the file has it.

        `hint` says how to name another tensor, and has a field for the argument.
        """
        found = {}
        for argument in (each for each in (*required, *optional) if each not in given):
            name = renamed.get(argument, argument)
            spelt = [name] if name in self.names else [own for own in self.names if fold(own) == fold(name)]
            fix = f"Name a tensor with {hint.format(argument)}."
            if len(spelt) > 1:
                raise InputError(f"{self.path} has {' and '.join(map(repr, spelt))}. {fix}")
            if spelt:
                found[argument] = spelt[0]
            elif argument in required or argument in renamed:
                listed = ", ".join(self.names[:_LISTED_NAMES]) or "no tensors"
                if len(self.names) > _LISTED_NAMES:
                    listed += f" and {len(self.names) - _LISTED_NAMES} more"
                raise InputError(f"{self.path} has no tensor {name!r}; it has {listed}. {fix}")
        return found

    def read(self, name: str) -> Array:
        """The tensor, in this machine's byte order."""
        with self._reading(f" in {name!r}"):
            array = self._from_npz(name) if self._is_npz else self._from_safetensors(name)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def _from_npz(self, name: str) -> Array:
        with ZipFile(self.path) as archive, archive.open(f"{name}.npy") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return array.view(DATA_TYPES["bf16"]) if array.dtype == "V2" else array  # As numpy.savez stores it.

    def _from_safetensors(self, name: str) -> Array:
        with safe_open(self.path, framework="np") as tensors:
            stored = tensors.get_slice(name).get_dtype()
            if not stored.startswith(("F8", "F6", "F4")):
                return np.asarray(tensors.get_tensor(name))
        if stored != "F8_E4M3":
            raise InputError(f"{self.path}: {name} has dtype {stored}, which no kernel takes")
        with self.path.open("rb") as file:  # The library has checked the header, but gives NumPy no fp8.
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            begin, end = entry["data_offsets"]
            return np.fromfile(file, DATA_TYPES["fp8"], end - begin, offset=begin).reshape(entry["shape"])

    @contextmanager
    def _reading(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, MemoryError) as error:
            raise InputError(f"cannot read {self.path}: {getattr(error, 'strerror', '') or error}") from None
        except Exception as error:  # zipfile, zlib, NumPy and safetensors each have errors of their own.
            raise InputError(f"{self.path} is cut short, damaged or not of numbers{where}: {error}") from None
