"""Chooses the pairs that --valid-split holds out."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from transformer.data.corpus import Pair, in_chunks
from transformer.errors import TransformerError
from transformer.parallel.workers import map_in_workers
from transformer.terminal import plural
from transformer.text.normalize import CorpusStatistics, Normalizer

_DEFAULT_NORMALIZER = Normalizer(CorpusStatistics())


def text_key(text: str) -> int:
    """Hash a text. Texts that differ only in case, spacing or typography get the same key."""
    return int.from_bytes(hashlib.blake2b(_DEFAULT_NORMALIZER(text).casefold().encode(), digest_size=8).digest())


def pair_keys(pairs: Sequence[Pair], sides: int) -> np.ndarray:
    """Return a row for each pair, with the key of its source, and with two `sides` also that of its target."""
    return np.fromiter((text_key(text) for pair in pairs for text in pair[:sides]), np.uint64).reshape(-1, sides)


def hold_out(read: Callable[[], Iterable[Pair]], count: int, both_sides: bool, workers: int = 1) -> list[Pair]:
    """Choose up to `count` pairs that share no source with the others, and with `both_sides` no text at all.

    Pairs that share a text form a group, which is held out whole. The groups with the highest hashes are chosen, so the
    choice doesn't depend on a seed or on the corpus's order.
    """
    sides = 2 if both_sides else 1
    keys = np.concatenate(list(map_in_workers(functools.partial(pair_keys, sides=sides), in_chunks(read()), workers)))
    if count >= len(keys):
        raise TransformerError(
            f"--valid-split {count} would leave nothing to train on, since the corpus has only "
            f"{plural(len(keys), 'example')}. Lower it, or give --valid."
        )
    group_of_pair = _connected_groups(keys) if both_sides else keys[:, 0]
    groups, sizes = np.unique(group_of_pair, return_counts=True)
    chosen: dict[int, list[Pair]] = {}
    room = count
    for group, size in zip(groups[::-1][: 2 * count].tolist(), sizes[::-1][: 2 * count].tolist(), strict=True):
        if size <= room:
            chosen[group], room = [], room - size
    if not chosen:
        shared = "source or target" if both_sides else "source"
        raise TransformerError(
            f"--valid-split {count} is too small. Examples that share a {shared} are held out together, and each such "
            "group is larger than that."
        )
    for pair, group in zip(read(), map(int, group_of_pair), strict=False):
        if group in chosen:
            chosen[group].append(pair)
    return [pair for pairs in chosen.values() for pair in pairs]


def _connected_groups(keys: np.ndarray) -> np.ndarray:
    """Each pair links its two texts. Return the lowest key among all the texts that are linked to each pair."""
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    texts, indices = np.unique(keys, return_inverse=True)
    links = coo_array((np.ones(len(keys), bool), tuple(indices.reshape(-1, 2).T)), shape=(len(texts), len(texts)))
    components = csgraph.connected_components(links, directed=False)[1]
    # With the lowest key, a large group is seldom chosen, and so can't fill the set with one text.
    lowest = texts[np.unique(components, return_index=True)[1]]
    return lowest[components[links.row]]
