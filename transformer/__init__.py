"""Train and decode the encoder-decoder Transformer of "Attention Is All You Need".

The names in `__all__` are the public API. The modules behind them may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.decoding.results import Translation
    from transformer.decoding.translator import Translator
    from transformer.errors import TransformerError
    from transformer.loading import load
    from transformer.tracing.recording import Trace, trace
    from transformer.training.config import TrainConfig
    from transformer.training.run import train

__all__ = ["Trace", "TrainConfig", "TransformerError", "Translation", "Translator", "load", "trace", "train"]

# Imported on first use, so that --help needs no JAX.
_MODULES = {
    "Trace": "tracing.recording",
    "TrainConfig": "training.config",
    "TransformerError": "errors",
    "Translation": "decoding.results",
    "Translator": "decoding.translator",
    "load": "loading",
    "trace": "tracing.recording",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
