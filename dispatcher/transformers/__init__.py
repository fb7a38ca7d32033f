"""Our kernels inside transformers' models."""

from importlib.util import find_spec

from dispatcher.errors import how_to_install

for _package in ("torch", "transformers"):
    if find_spec(_package) is None:
        raise ModuleNotFoundError(
            f"dispatcher.transformers needs {_package}: {how_to_install('transformers')}",
            name=_package,
        )

from dispatcher.transformers.attention import register  # noqa: E402
from dispatcher.transformers.gguf_model import load_gguf  # noqa: E402
from dispatcher.transformers.layers import patch_model, unpatch_model  # noqa: E402

register()  # So that a pickled model, which imports this package, runs in a new process.

__all__ = ["load_gguf", "patch_model", "register", "unpatch_model"]
