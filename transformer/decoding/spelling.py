"""How a model writes a phrase that it must, in tokens."""

import functools

from transformer.decoding.search.constraints import (
    BEGINS_WITH_LETTER,
    ENDS_WITH_LETTER,
    LONGEST_SPELLING,
    Spelling,
)
from transformer.text.stand_ins import Supply
from transformer.text.tokenizer import Tokenizer
from transformer.text.words import is_letter

# After a space, and after a mark. A vocabulary may lack some of the marks, or join them to the phrase.
CONTEXTS = ("a ", "(", '"', "/", "1")
FOLLOWERS = ".,"  # A vocabulary may have one token for a bracket and the mark after it.
REMEMBERED = 1 << 12


class Speller:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.spellings = functools.lru_cache(REMEMBERED)(self._spellings)
        self.supplies: dict[str, Supply] = {}  # The stand-ins that have been found, by prefix.

    def can_write(self, phrase: str) -> bool:
        return bool(self.spellings(phrase))

    @functools.cached_property
    def word_edges(self) -> bytes:
        """Each token is decoded after another, since a first one loses its space."""
        decode, first = self._tokenizer.decode, self._ids("a")
        start = len(decode(first))
        texts = (decode([*first, token])[start:] for token in range(min(self._tokenizer.size, self._vocab_size)))
        edges = (BEGINS_WITH_LETTER * is_letter(text[:1]) + ENDS_WITH_LETTER * is_letter(text[-1:]) for text in texts)
        return bytes(edges).ljust(self._vocab_size, b"\0")

    def _spellings(self, phrase: str) -> tuple[Spelling, ...]:
        """The usual ones first."""
        may_follow_letter = not is_letter(phrase[0])
        usual = [Spelling(ids, spaced or may_follow_letter) for spaced, ids in self._in_contexts(phrase).items()]
        joined = (
            Spelling(ids, spaced or may_follow_letter)
            for mark in FOLLOWERS
            for spaced, ids in self._in_contexts(phrase + mark).items()
            if all(ids[: len(each.tokens)] != each.tokens for each in usual)
        )
        return (*usual, *joined) if usual else ()

    def _in_contexts(self, phrase: str) -> dict[bool, tuple[int, ...]]:
        """Its tokens, by whether a space stands before it."""
        found = {}
        for context in CONTEXTS:
            before, ids = self._ids(context.strip()), self._ids(context + phrase)
            own, spaced = tuple(ids[len(before) :]), context.endswith(" ")
            is_apart = ids[: len(before)] == before and 0 < len(own) <= LONGEST_SPELLING
            if is_apart and self._tokenizer.decode(ids) == context + phrase:
                found[spaced] = own
                if not spaced:
                    break
        return found

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode_target([text])[0][len(self._tokenizer.target_start) : -1]
