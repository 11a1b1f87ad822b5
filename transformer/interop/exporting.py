"""Exports a model, and checks the result in the other toolkit."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from transformer.data.store import TokenStore
from transformer.devices import local_devices
from transformer.errors import TransformerError
from transformer.inference.placed import PlacedModel
from transformer.inference.scoring import score_pairs
from transformer.interop import to_ctranslate2, to_huggingface
from transformer.storage.folder import StoredModel, new_folder
from transformer.terminal import note

TARGETS: dict[str, Any] = {"ctranslate2": to_ctranslate2, "huggingface": to_huggingface}
CHECK_PAIRS = [
    ("The house is small.", "Das Haus ist klein."),
    ("We will buy two books at school tomorrow.", "我们明天会在学校买两本书。"),
    ("Where is the station?", "Where is the station?"),
]
TOLERANCE = 1e-3  # In log-probability, for each token.


def export(model: StoredModel, to: str, output: Path) -> None:
    """The folder appears only once it is whole and has passed the check."""
    target = TARGETS[to]
    with new_folder(output) as folder:
        target.write(model, folder)
        if all(map(importlib.util.find_spec, target.TOOLKIT)):
            checked = f"{target.TOOLKIT[0]} gives the same scores, to {_difference(model, target, folder):.0e} a token."
        else:
            checked = f"It wasn't checked, which needs {' and '.join(target.TOOLKIT)}."
    note(f"Wrote {output}. {checked}")
    if prefix := model.usage.options.get("prefix"):
        note(f"The other toolkit won't add the run's prefix. Put {prefix!r} before each source.")


def _difference(model: StoredModel, target: Any, folder: Path) -> float:
    sources = model.tokenizer.encode_source([source for source, _ in CHECK_PAIRS])
    targets = model.tokenizer.encode_target([text for _, text in CHECK_PAIRS])
    placed = PlacedModel(model.config, model.params, "float32", local_devices()[:1])
    ours = score_pairs(placed, TokenStore.of(sources, targets))
    difference = np.max(np.abs(ours - target.score(model, folder, sources, targets)) / list(map(len, targets)))
    if not difference <= TOLERANCE:
        raise TransformerError(
            f"The export failed its check: scores in {target.TOOLKIT[0]} differ from ours by {difference:.3g} a token. "
            "Nothing was written."
        )
    return float(difference)
