"""The ops as PyTorch custom ops: for `torch.compile`, `torch.export` and CUDA graphs. Forward only."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "dispatcher.torch needs PyTorch: pip install 'kernel-dispatcher[torch]'", name="torch"
    )

from dispatcher.torch.attention import scaled_dot_product_attention
from dispatcher.torch.operator import Operator

__all__ = ["Operator", "scaled_dot_product_attention"]
