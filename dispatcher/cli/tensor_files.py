"""Named tensors in .safetensors and .npz files. The content decides the format of a file that is read."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
import safetensors.numpy

from dispatcher.core.call.limits import host_bytes
from dispatcher.core.contract.dtypes import DATA_TYPES, Array
from dispatcher.errors import InputError
from dispatcher.support.files import Kind, whole_file

_EXPECTED = "expected a .safetensors or .npz file"
_NO_PICKLES = "pickles are never loaded, since they can run code. Save it with safetensors or numpy.savez"
_MARK = "dispatcher run"


class TensorFile:
    """An open file. Only the tensors that are asked for are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stack = ExitStack()
        self._archive: zipfile.ZipFile | None = None
        with path.open("rb") as file:
            start = file.read(9)
        with self._reading(), ExitStack() as stack:
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) and start[8:] != b"{":
                self._archive = stack.enter_context(zipfile.ZipFile(path))
                members = self._archive.namelist()
                if any(member.endswith(".pkl") for member in members):
                    raise InputError(f"{path} is a PyTorch pickle; {_NO_PICKLES}")
                self.names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
                self.is_output = self._archive.comment == _MARK.encode()
            elif start[8:] == b"{":
                self._tensors = stack.enter_context(safetensors.safe_open(path, framework="np"))
                self.names = list(self._tensors.keys())
                self.is_output = (self._tensors.metadata() or {}).get("written_by") == _MARK
            else:
                raise InputError(f"{path} {_identify(start)}")
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def read(self, name: str) -> Array:
        """The tensor, in this machine's byte order."""
        with self._reading():
            if self._archive is None:
                self._check_dtype(name, self._tensors.get_slice(name).get_dtype())
                array: Array = self._tensors.get_tensor(name)
            else:
                member = self._archive.getinfo(f"{name}.npy")
                with self._archive.open(member) as file:
                    self._check_header(name, file, member.file_size)
                    file.seek(0)
                    array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype == np.dtype("V2"):  # What numpy.savez makes of bfloat16.
            return array.view(DATA_TYPES["bf16"])
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def _check_dtype(self, name: str, stored: str) -> None:
        if stored.startswith(("F8", "F6", "F4")):
            raise InputError(
                f"{self.path}: {name} has dtype {stored}; floats of 8 bits or fewer are not supported. "
                "Convert it to the config's data_type."
            )

    def _check_header(self, name: str, file: IO[bytes], stored: int) -> None:
        """NumPy would allocate whatever a header claims, before it reads any data."""
        version = np.lib.format.read_magic(file)
        read = (
            np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
        if dtype.hasobject:
            raise InputError(f"{self.path}: {name} holds Python objects; {_NO_PICKLES}")
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > stored:
            raise InputError(f"{self.path} is damaged: {name} of shape {shape} has only {stored} bytes")
        memory = host_bytes()
        if memory is not None and nbytes > memory:
            raise InputError(f"{self.path}: {name} takes {nbytes:,} bytes, and this machine has {memory:,}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib, NumPy and safetensors each have errors of their own.
            raise InputError(f"{self.path} is cut short, damaged or of an unknown dtype: {error}") from None


def _identify(start: bytes) -> str:
    if not start:
        return f"is empty; {_EXPECTED}"
    if start.startswith(b"\x80"):
        return f"is a pickle; {_NO_PICKLES}"
    if start.startswith(b"\x93NUMPY"):
        return f"is a .npy file, whose one array has no name; {_EXPECTED}"
    if start.startswith(b"\x1f\x8b"):
        return "is packed with gzip; unpack it, or save it with numpy.savez_compressed"
    if start.startswith(b"version h"):
        return "is a Git LFS pointer; fetch the file itself with `git lfs pull`"
    return f"is of another format; {_EXPECTED}"


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(f"cannot tell the format of {path} from its name; {_EXPECTED}")


def outputs_kind(names: Collection[str]) -> Kind:
    """A checkpoint has the same format, so the file must be from `run`, or hold just these tensors."""

    def recognises(path: Path) -> bool:
        try:
            with closing(TensorFile(path)) as file:
                return file.is_output or set(file.names) == set(names)
        except InputError:
            return False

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
