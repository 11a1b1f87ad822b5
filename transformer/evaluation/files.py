"""Evaluates and scores files."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from transformer.data.readers import aligned, is_table, read_pairs, read_texts
from transformer.data.store import TokenStore
from transformer.data.streams import chunked
from transformer.decoding.options import MAX_LENGTH, WINDOW_LINES
from transformer.errors import TransformerError

if TYPE_CHECKING:
    from transformer.decoding.ready import ReadyModel


def read_test_set(
    path: str, references: Sequence[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[list[str], list[list[str]]]:
    """The lines of `path`, and those of each reference. Without references, `path` is a file of pairs."""
    if references:
        # Where a table stands for one side, it is the source's column, or for a reference the target's.
        source, target = (columns[0], columns[-1]) if columns else (None, "2")
        paths = [path, *references]
        sides = zip(paths, [source] + [target] * len(references), strict=True)
        rows = list(
            aligned(paths, [read_texts(name, side if is_table(name) else None, encoding) for name, side in sides])
        )
    else:
        rows = [pair for pair in read_pairs([path], columns, encoding).rows if any(pair)]
    if not rows:
        raise TransformerError(f"{path}: has no lines to evaluate.")
    lines, *reference_lines = map(list, zip(*rows, strict=True))
    return lines, reference_lines


def score_lines(model: "ReadyModel", pairs: Iterator[tuple[str, ...]], prefix: str | None) -> Iterator[dict[str, Any]]:
    """A result for every pair. One that is too long has no score, and the flag `too_long`."""
    from transformer.inference.scoring import score_pairs

    tokenizer, prefix = model.tokenizer, model.request({"prefix": prefix}).options.prefix
    for window in chunked(pairs, WINDOW_LINES):
        sources = tokenizer.encode_source([prefix + source for source, _ in window])
        targets = tokenizer.encode_target([target for _, target in window])
        fitting = [max(len(source), len(target)) <= MAX_LENGTH for source, target in zip(sources, targets, strict=True)]
        sides = ([ids for ids, fits in zip(side, fitting, strict=True) if fits] for side in (sources, targets))
        scores = iter(score_pairs(model.placed, TokenStore.of(*sides)).tolist())
        for source, target, fits in zip(sources, targets, fitting, strict=True):
            flags = {"too_long": not fits, "unknown_tokens": tokenizer.unknown_id in source + target}
            yield {
                "score": next(scores) if fits else None,
                "input_tokens": len(source),
                "output_tokens": len(target),
                "flags": [name for name, raised in flags.items() if raised],
            }
