"""The interface of every tokenizer, and the two ways in which a model is told its languages.

In this package, a `token` is an integer id, and a `piece` is the string that the vocabulary has for it.
"""

import copy
import functools
import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from transformer.text.languages import model_language_code
from transformer.text.normalize import CorpusStatistics

SOURCE_FLAG, TARGET_FLAG = "--source-language", "--target-language"
REPLACEMENT_CHARACTER = "\ufffd"
SENTINEL = re.compile(r"<extra_id_\d+>")
DEFAULT_SENTINELS = 100


def sentinel_name(number: int) -> str:
    return f"<extra_id_{number}>"


class Tokenizer(ABC):
    """A tokenizer is built from the contents of its files. Those files are all that is stored of it."""

    kind: ClassVar[str]
    size: int
    end_id: int
    unknown_id: int | None = None
    languages: tuple[str, ...] = ()  # The model's codes for the languages that it has a token or a tag for.
    needs_languages: ClassVar[bool] = False
    # The languages that it was made to read and to write, if its files name them.
    source_language: str | None = None
    target_language: str | None = None
    # The ids with which every source and every target begins.
    source_start: tuple[int, ...] = ()
    target_start: tuple[int, ...] = ()

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds it from the files. The library's own pickles may round a unigram model's scores."""
        bound = {name: vars(self)[name] for name in ("source_start", "target_start", "_tag") if name in vars(self)}
        return type(self), (self.files,), bound

    def __copy__(self) -> Self:
        """A copy shares the vocabulary, which is slow to build."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    @abstractmethod
    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, ending with end-of-sentence."""

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_source(texts)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text, without special tokens such as end-of-sentence and `<unk>`."""

    def decode_output(self, ids: Sequence[int]) -> str:
        """Like `decode`, but U+FFFD marks each `<unk>`, so that a reader sees that something is missing."""
        return self._decode_with_unknown(ids) if self.unknown_id in ids else self.decode(ids)

    def decode_outputs(self, outputs: Sequence[Sequence[int]]) -> list[str]:
        """`decode_output` for many outputs, which may be faster than one at a time."""
        return list(map(self.decode_output, outputs))

    def _decode_with_unknown(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    @property
    def fallback_ids(self) -> frozenset[int]:
        """The tokens for characters that have no token of their own."""
        return frozenset([] if self.unknown_id is None else [self.unknown_id])

    def lacks(self, ids: Sequence[int]) -> bool:
        """Whether the ids stand for some text that a model can't read."""
        return self.unknown_id in ids

    @abstractmethod
    def piece(self, token: int) -> str:
        """Return the vocabulary's string for a token."""

    def readable_piece(self, token: int) -> str:
        """Return a token's string for display."""
        return self.piece(token)

    @abstractmethod
    def blank_ids(self) -> list[int]:
        """Return the tokens that add nothing but white space to the decoded text."""

    @functools.cached_property
    def sentinels(self) -> list[int]:
        """The tokens `<extra_id_0>`, `<extra_id_1>` and so on, which stand for hidden spans in T5's pre-training."""
        # mT5's pieces begin with a space mark. Some of its files repeat them as later tokens, which are untrained.
        pieces = ((self.piece(token).lstrip("▁"), token) for token in reversed(range(self.size)))
        ids = {piece: token for piece, token in pieces if SENTINEL.fullmatch(piece)}
        return [ids[name] for name in itertools.takewhile(ids.__contains__, map(sentinel_name, itertools.count()))]

    def for_languages(self, source: str | None, target: str | None) -> Self:
        """Return a tokenizer that adds the model's tokens or tags for these languages to each text. This is cheap."""
        return self

    def language_of(self, token: int) -> str | None:
        """Return the code of the language that a target's first token stands for, if any."""
        return None

    def language_tag(self, code: str) -> str:
        """Return the source prefix that selects one of `languages` as the target, or "" if the model has no tags."""
        return ""

    def identity(self) -> str:
        """Return a hash of the files, by which a resumed job checks that the tokenizer is unchanged."""
        return hashlib.sha256(b"".join(contents for _, contents in sorted(self.files.items()))).hexdigest()

    def normalizer(self, corpus_stats: CorpusStatistics) -> Callable[[str], str]:
        """Return the function to apply to a source before encoding. Imported tokenizers do their own normalisation."""
        return str

    def loses_line_breaks(self) -> bool:
        """Whether a line break in a target becomes a space or `<unk>`, as it does in SentencePiece's vocabularies."""
        return "\n" not in self.decode(self.encode_target(["a\nb"])[0])

    def split_language_tag(self, text: str) -> tuple[str, str]:
        """Split a text into its leading language tag, which each of its sentences needs, and the rest."""
        return "", text


class WithLanguageTokens(Tokenizer):
    """Source and target each begin with a language token, which no input text can produce (NLLB, mBART, M2M100)."""

    needs_languages = True
    language_ids: dict[str, int]

    def for_languages(self, source: str | None, target: str | None) -> Self:
        bound = copy.copy(self)
        bound.source_start = self._start_ids(source, SOURCE_FLAG)
        bound.target_start = self._start_ids(target, TARGET_FLAG)
        return bound

    def language_of(self, token: int) -> str | None:
        return next((code for code, language_id in self.language_ids.items() if language_id == token), None)

    def _start_ids(self, code: str | None, setting: str) -> tuple[int, ...]:
        return (self.language_ids[model_language_code(code, self.languages, setting)],) if code else ()


class WithLanguageTags(Tokenizer):
    """A source may begin with a tag for the target language, which users can also type (Marian, MADLAD-400)."""

    tag_template: ClassVar[str]  # This has {} in place of the language's code.
    tag_pattern: ClassVar[re.Pattern[str]]
    _tag = ""

    def for_languages(self, source: str | None, target: str | None) -> Self:
        if not self.languages:
            return self
        bound = copy.copy(self)
        bound._tag = self.language_tag(model_language_code(target, self.languages, TARGET_FLAG)) if target else ""  # noqa: SLF001
        return bound

    def language_tag(self, code: str) -> str:
        return self.tag_template.format(code) + " "

    def split_language_tag(self, text: str) -> tuple[str, str]:
        tag = self.tag_pattern.match(text)
        return (tag[1] + " ", text[tag.end() :]) if tag else ("", text)

    def _add_tag(self, source: str) -> str:
        """Prepend the tag, unless the source already has one."""
        return source if not self._tag or self.tag_pattern.match(source) else self._tag + source
