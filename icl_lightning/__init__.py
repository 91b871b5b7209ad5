"""In-context learning experiments on PyTorch Lightning.

The names in `__init__.pyi` are the public API. The modules behind them are private, and may move.
"""

import lazy_loader

# Imported on first use, so that `icl --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def adapters() -> dict[str, type]:
    """The classes for other libraries' models, by the prefix of their names. The core knows no more of them."""
    return {"hf": __getattr__("LanguageModel")}
