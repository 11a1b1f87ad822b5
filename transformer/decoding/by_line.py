"""Languages that are given line by line. Each pair has a request of its own, and all share the engine's pool."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from typing import Any

from transformer.decoding.ready import ReadyModel
from transformer.decoding.request import Request
from transformer.decoding.task import LANGUAGES
from transformer.errors import TransformerError

# One code for all lines, or one for each. None leaves it to the model.
Codes = str | Iterable[str | None] | None
_END = object()


def with_requests(
    model: ReadyModel, texts: Iterable[str], given: Mapping[str, Any], count: int | None, writes: bool = True
) -> Iterator[tuple[Request, str]]:
    """Each text with its request, lazily. `count` is the number of texts, if known. Lists are checked at once."""
    listed = {name: given[name] for name in LANGUAGES if _is_listed(given.get(name))}
    if not listed:
        return zip(itertools.repeat(model.request(given, writes)), texts)

    @functools.cache
    def request(*codes: str | None) -> Request:
        return model.request({**given, **dict(zip(listed, codes, strict=True))}, writes)

    def request_of(number: int, codes: Iterable[Any]) -> Request:
        try:
            return request(*(code if code is None else str(code) for code in codes))
        except TransformerError as error:
            raise TransformerError(f"Line {number:,}: {error}") from error

    for name, codes in listed.items():
        if isinstance(codes, Sized) and count not in (None, len(codes)):
            raise TransformerError(f"There are {count:,} lines, but {name} has {len(codes):,} codes.")
    if all(isinstance(codes, Sized) for codes in listed.values()):
        for number, codes in enumerate(zip(*listed.values(), strict=False), 1):
            request_of(number, codes)

    def paired() -> Iterator[tuple[Request, str]]:
        rows: Iterator[tuple[Any, ...]] = itertools.zip_longest(texts, *listed.values(), fillvalue=_END)
        for number, (text, *codes) in enumerate(rows, 1):
            # An iterator of codes may be endless.
            if text is _END and not any(isinstance(each, Sized) and len(each) >= number for each in listed.values()):
                return
            if any(each is _END for each in (text, *codes)):
                raise TransformerError(f"{' and '.join(listed)} must have as many codes as there are lines.")
            yield request_of(number, codes), text

    return paired()


def in_runs(paired: Iterable[tuple[Request, str]]) -> Iterator[tuple[Request, list[str]]]:
    """Neighbours that share a request are tokenised together."""
    for request, run in itertools.groupby(paired, lambda each: each[0]):
        yield request, [text for _, text in run]


def _is_listed(codes: Any) -> bool:
    return isinstance(codes, Iterable) and not isinstance(codes, str | bytes | Mapping | Set)
