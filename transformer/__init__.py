"""Train and decode the encoder-decoder Transformer of "Attention Is All You Need".

The names in `__all__` are the public API. The modules behind them may change between releases.
"""

import importlib
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.decoding.results import Translation
    from transformer.decoding.translator import Translator
    from transformer.errors import TransformerError
    from transformer.loading import load
    from transformer.model.config import ModelConfig
    from transformer.model.network import Transformer
    from transformer.runtime import tune_process
    from transformer.tracing.recording import Trace, trace
    from transformer.training.spec import TrainConfig
    from transformer.training.train import train

__version__ = "0.3.0"
__all__ = [
    "ModelConfig",
    "Trace",
    "TrainConfig",
    "Transformer",
    "TransformerError",
    "Translation",
    "Translator",
    "load",
    "trace",
    "train",
    "tune_process",
]

# The compilation cache uses this: a source file that changed later may differ from the code that is running.
_IMPORT_TIME = time.time()
# These are imported on first use, so that --help needs no JAX.
_MODULES = {
    "ModelConfig": "model.config",
    "Trace": "tracing.recording",
    "TrainConfig": "training.spec",
    "Transformer": "model.network",
    "TransformerError": "errors",
    "Translation": "decoding.results",
    "Translator": "decoding.translator",
    "load": "loading",
    "trace": "tracing.recording",
    "train": "training.train",
    "tune_process": "runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
