"""What a model is shown in place of a span, and what it writes for that."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from transformer.text.tidying import has_words
from transformer.text.tokenizer import Tokenizer

# None is part of another, or of two in a row. Digits would share tokens with the punctuation after them.
LETTERS = [first + second for first in "XQJVKGFB" for second in "YZWHDNTPRLMC"]
BRACKETS = ["[]", "()"]
NAMES = ["Tom", "Mary", "John", "Peter", "Anna", "Maria", "汤姆", "玛丽", "约翰"]
PROBES = ["{}", "{}.", "{}?", "{}!"]


class StandIn(NamedTuple):
    shown: str
    written: str


NONE = StandIn("", "")


class Supply(NamedTuple):
    """The stand-ins for one model, best first."""

    words: Sequence[StandIn]
    brackets: Sequence[tuple[StandIn, StandIn]]  # For a pair of tags. With none, their places are guessed.

    def unused_in(self, text: str) -> "Supply":
        def are_free(*stand_ins: StandIn) -> bool:
            return not any(form in text for stand_in in stand_ins for form in stand_in)

        return Supply(list(filter(are_free, self.words)), [pair for pair in self.brackets if are_free(*pair)])


def usual_supply(can_write: Callable[[str], bool]) -> Supply:
    """Published models have seen enough text to copy these."""
    words = [StandIn(word, word) for word in LETTERS if can_write(word)]
    pairs = (pair for pair in BRACKETS if all(map(can_write, pair)))
    return Supply(words, [(StandIn(pair[0], pair[0]), StandIn(pair[1], pair[1])) for pair in pairs])


def probed_supply(tokenizer: Tokenizer, usual: Supply, translate: Callable[[list[str]], list[list[int]]]) -> Supply:
    """For a model of a small corpus. It may copy nothing, yet translate a name that it knows steadily."""
    known = [name for name, ids in zip(NAMES, tokenizer.encode_source(NAMES), strict=True) if len(ids) == 2]
    plain = [*known, LETTERS[0]]
    bracketed = {pair: pair[0].shown + plain[0] + pair[1].shown for pair in usual.brackets}
    shown = [*plain, *bracketed.values()]
    outputs = iter(translate([probe.format(each) for each in shown for probe in PROBES]))
    by_shown = {each: [next(outputs) for _ in PROBES] for each in shown}
    by_name = {name: by_shown[name] for name in plain}
    names = [StandIn(name, tokenizer.decode(_its_own(name, by_name)).strip()) for name in known]

    def is_copied(pair: tuple[StandIn, StandIn]) -> bool:
        texts = map(tokenizer.decode, by_shown[bracketed[pair]])
        return any(all(mark.written in text for mark in pair) for text in texts)

    words = [*(name for name in names if has_words(name.written)), *usual.words]
    return Supply(words, list(filter(is_copied, usual.brackets)))


def _its_own(name: str, outputs: Mapping[str, list[list[int]]]) -> list[int]:
    """The tokens that are written for the name in every probe, and for no other."""
    of_others = {token for other in outputs if other != name for ids in outputs[other] for token in ids}
    first, *rest = outputs[name]
    return [token for token in dict.fromkeys(first) if token not in of_others and all(token in ids for ids in rest)]
