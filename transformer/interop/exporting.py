"""Exports a model, and checks the result in the other toolkit."""

import importlib.util
from pathlib import Path
from typing import Any

from transformer.interop import to_ctranslate2, to_huggingface
from transformer.interop.checking import check_scores, check_text
from transformer.storage.folder import StoredModel, new_folder
from transformer.terminal import note

TARGETS: dict[str, Any] = {"ctranslate2": to_ctranslate2, "huggingface": to_huggingface}
CHECK_PAIRS = [
    ("The house is small.", "Das Haus ist klein."),
    ("We will buy two books at school tomorrow.", "我们明天会在学校买两本书。"),
    ("Where is the station?", "Where is the station?"),
]


def export(model: StoredModel, to: str, output: Path) -> None:
    """The folder appears only once it is whole and has passed the check."""
    target = TARGETS[to]
    with new_folder(output) as folder:
        target.write(model, folder)
        if all(map(importlib.util.find_spec, target.TOOLKIT)):
            checked = _check(model, target, folder)
        else:
            checked = f"It wasn't checked, which needs {' and '.join(target.TOOLKIT)}."
    note(f"Wrote {output}. {checked}")
    if prefix := model.usage.options.get("prefix"):
        note(f"The other toolkit won't add the run's prefix. Put {prefix!r} before each source.")


def _check(model: StoredModel, target: Any, folder: Path) -> str:
    sources = model.tokenizer.encode_source([source for source, _ in CHECK_PAIRS])
    targets = model.tokenizer.encode_target([text for _, text in CHECK_PAIRS])
    difference = check_scores(model, target, folder, sources, targets)
    check_text(model, target, folder, sources)
    return f"{target.TOOLKIT[0]} gives the same scores, to {difference:.0e} a token, and writes the same text."
