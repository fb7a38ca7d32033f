"""A transformers model whose matrices stay as a GGUF file has them."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import tqdm

from dispatcher.errors import InputError, UnsupportedError, how_to_install
from dispatcher.ops.common.quantized.formats import GGUF_FORMATS
from dispatcher.torch.quantized import QuantizedEmbedding, QuantizedLinear, expect_float
from dispatcher.transformers.families import NAME

if TYPE_CHECKING:
    from dispatcher.transformers.gguf_file import GgufFile

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def load_gguf(path: str | os.PathLike[str], dtype: Any = torch.bfloat16, device: Any = None) -> Any:
    """The Llama, Mistral, Qwen2 or Qwen3 model in a GGUF file, in eval mode and on our attention.

    `path` may be any part of a split file. With no `device`, the model goes to the GPU if there is one.
    """
    if find_spec("gguf") is None:
        raise ModuleNotFoundError(f"load_gguf needs gguf: {how_to_install('transformers')}", name="gguf")
    from dispatcher.transformers.gguf_config import ROPE_FACTORS, config_of
    from dispatcher.transformers.gguf_file import open_gguf

    expect_float(dtype)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    file = open_gguf(path)
    config = config_of(file)
    file.tensors.pop(ROPE_FACTORS, None)  # The config has them.
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=NAME)
    stems = _stems(file, model)
    _check_tensors(file, model, stems)

    total = sum(int(tensor.n_bytes) for tensor in file.tensors.values())
    with tqdm(total=total, desc=f"Loading {file.path.name}", unit="B", unit_scale=True) as progress:
        for name, stem in stems.items():
            module = model.get_submodule(name)
            tensors = {kind: file.tensors[f"{stem}.{kind}"] for kind, _ in module.named_parameters()}
            model.set_submodule(name, _filled(module, tensors, _paired_rows(config, stem), dtype, device))
            progress.update(sum(int(tensor.n_bytes) for tensor in tensors.values()))
    if config.tie_word_embeddings:
        _tie_output(model)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for module in model.modules():
        module._is_hf_initialized = True  # Or a model that is built around this one draws new weights for it.
    return model.eval()


def _stems(file: GgufFile, model: Any) -> dict[str, str]:
    """For each module with weights of its own, what the file calls it."""
    import gguf

    architecture = gguf.MODEL_ARCH[file.value("general.architecture").upper()]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    modules = (name.rpartition(".")[0] for name, _ in model.named_parameters())
    return {module: names.get_name(module) for module in modules}


def _check_tensors(file: GgufFile, model: Any, stems: dict[str, str]) -> None:
    """Before any is read. One that the model has no place for would change the answers."""
    shapes = {
        f"{stem}.{kind}": tuple(parameter.shape)
        for name, stem in stems.items()
        for kind, parameter in model.get_submodule(name).named_parameters()
    }
    if missing := [name for name in shapes if name not in file.tensors]:
        raise InputError(f"{file.path} has no tensor {missing[0]}")
    for name, tensor in file.tensors.items():
        if name not in shapes:
            raise UnsupportedError(f"{file.path}: {type(model).__name__} has no place for the tensor {name}")
        if (shape := tuple(tensor.shape.tolist()[::-1])) != shapes[name]:
            raise InputError(f"{file.path}: {name} has shape {shape}; the metadata asks for {shapes[name]}")
        served = (*GGUF_FORMATS, *_FLOATS) if len(shape) == 2 else _FLOATS
        if _type(tensor) not in served:
            raise UnsupportedError(
                f"{file.path}: {name} is of type {_type(tensor)}; expected one of: {', '.join(served)}"
            )


def _paired_rows(config: Any, stem: str) -> int:
    """The head size where RoPE's pairs are neighbouring rows, as in Q and K of a `llama` file; else 0."""
    is_paired = config.model_type in ("llama", "mistral") and stem.endswith((".attn_q", ".attn_k"))
    return int(config.head_dim) if is_paired else 0


def _filled(module: Any, tensors: dict[str, Any], paired_rows: int, dtype: Any, device: Any) -> Any:
    """The module with these weights, or the quantized one that takes its place."""
    arrays = {kind: tensor.data for kind, tensor in tensors.items()}
    if paired_rows:  # A row is whole blocks, so its bytes move as they are.
        halves = np.arange(len(arrays["weight"])).reshape(-1, paired_rows // 2, 2).swapaxes(1, 2).reshape(-1)
        arrays = {kind: array[halves] for kind, array in arrays.items()}
    for kind, tensor in tensors.items():
        if _type(tensor) in _FLOATS:
            setattr(module, kind, torch.nn.Parameter(_floats(arrays[kind], tensor, dtype, device)))
    weight_format = _type(tensors["weight"])
    if weight_format in _FLOATS:
        return module
    if isinstance(module, torch.nn.Embedding):
        return QuantizedEmbedding(arrays["weight"], weight_format, dtype, device)
    return QuantizedLinear(arrays["weight"], weight_format, module.bias, dtype, device)


def _tie_output(model: Any) -> None:
    table = model.get_input_embeddings()
    if isinstance(table, QuantizedEmbedding):
        model.set_output_embeddings(QuantizedLinear(table.packed(), table.weight_format, dtype=table.dtype))
    model.get_output_embeddings().weight = table.weight


def _type(tensor: Any) -> str:
    return str(tensor.tensor_type.name).lower()


def _floats(array: Any, tensor: Any, dtype: Any, device: Any) -> Any:
    """By way of bytes, since NumPy has no bfloat16."""
    return torch.tensor(array.view(np.uint8), device=device).view(_FLOATS[_type(tensor)]).to(dtype)
