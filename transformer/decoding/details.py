"""What `--details` adds to translations."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from transformer.decoding.results import Decoded, Passage, Translation
from transformer.inference.placed import PlacedModel
from transformer.text.tokenizer import Tokenizer


def with_details(
    lines: Iterable[Decoded], model: PlacedModel, tokenizer: Tokenizer, translates: bool
) -> Iterator[Translation]:
    for line in lines:
        characters = list(dict.fromkeys("".join(part.text for part in line.parts if isinstance(part, Passage))))
        encoded = zip(characters, tokenizer.encode_source(characters), strict=True)
        yield replace(
            line.translation, unknown_characters=[each for each, ids in encoded if tokenizer.unknown_id in ids]
        )
