"""The ops as PyTorch custom ops: for autograd, `torch.compile`, `torch.export` and CUDA graphs."""

from importlib.util import find_spec

from dispatcher.errors import how_to_install

if find_spec("torch") is None:
    raise ModuleNotFoundError(f"dispatcher.torch needs PyTorch: {how_to_install('torch')}", name="torch")

from dispatcher.torch.attention import scaled_dot_product_attention
from dispatcher.torch.operator import Operator
from dispatcher.torch.quantized import QuantizedEmbedding, QuantizedLinear

__all__ = ["Operator", "QuantizedEmbedding", "QuantizedLinear", "scaled_dot_product_attention"]
