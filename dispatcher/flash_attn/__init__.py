"""The attention functions of the flash-attn 2 package, with its signatures, defaults and meaning."""

from importlib.util import find_spec

from dispatcher.errors import how_to_install

if find_spec("torch") is None:
    raise ModuleNotFoundError(f"dispatcher.flash_attn needs PyTorch: {how_to_install('torch')}", name="torch")

from dispatcher.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
