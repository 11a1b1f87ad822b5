"""The names of the model's parts, as --freeze takes them."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Sequence

from transformer.errors import TransformerError


def weights_in(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Those of the weights' names, with slashes, that lie in a part that some pattern matches."""
    parts = {name: _parts_around(name) for name in names}
    chosen = set()
    for pattern in patterns:
        matched = {name for name in names if any(fnmatch.fnmatchcase(part, pattern.strip("/")) for part in parts[name])}
        if not matched:
            raise TransformerError(
                f"--freeze {pattern!r} matches no part of the model. Its parts are {_listed(names)}. "
                "Join names as in decoder/layer_0/cross_attention, where * stands for any text."
            )
        chosen |= matched
    return chosen


def _parts_around(name: str) -> set[str]:
    """Every unbroken stretch of the name. A stack's positions are stored beside it, but count as within it too."""
    paths = name.split("/"), name.replace("_positions/", "/positions/").split("/")
    return {
        "/".join(path[first:stop]) for path in paths for first, stop in itertools.combinations(range(len(path) + 1), 2)
    }


def _listed(names: Collection[str]) -> str:
    """From the largest parts to the smallest."""
    by_depth = itertools.zip_longest(*(name.split("/")[:-1] for name in sorted(names)))
    words = list(dict.fromkeys(word for depth in by_depth for word in depth if word))
    layers = sum(word.startswith("layer_") for word in words)
    span = f"layer_0 to layer_{layers - 1}" if layers > 1 else "layer_0"
    return ", ".join(dict.fromkeys(re.sub(r"layer_\d+", span, word) for word in words))
