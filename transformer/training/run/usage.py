"""How a run's model is to be decoded, as learnt from its data."""

from dataclasses import replace

import numpy as np

from transformer.data.packing import round_up
from transformer.data.store import TokenStore
from transformer.storage.folder import Usage
from transformer.training.config import TrainConfig


def learnt_usage(config: TrainConfig, store: TokenStore, prefix: str, initial: Usage) -> tuple[Usage, list[str]]:
    """Decoding's limits follow the lengths that the model is trained on. Also gives what to tell the user."""
    sources, targets = store.source.lengths, store.target.lengths
    if not config.init_from:
        initial = replace(initial, max_source_length=32, length_margin=16, max_output_length=2048)
    usage = replace(
        initial,
        max_source_length=max(round_up(sources.max(), 16), initial.max_source_length),
        length_margin=max(int(np.quantile(targets - 2 * sources, 0.999, method="higher")) + 8, initial.length_margin),
        options=initial.options | {"prefix": prefix},
    )
    if config.init_from and not config.max_source_length and usage.max_source_length > initial.max_source_length:
        return usage, [
            f"Warning: decoding will split only lines of over {usage.max_source_length} tokens, where the initial "
            f"model's limit was {initial.max_source_length}. If this run is too short to teach it such lines, give "
            f"--max-source-length {initial.max_source_length}, here or in decoding."
        ]
    return usage, []
