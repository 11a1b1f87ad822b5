"""The interface of every tokenizer, and the two ways in which a model is told its languages."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

from transformer.text.languages import model_language_code
from transformer.text.normalize import CorpusStatistics

SOURCE_FLAG, TARGET_FLAG = "--source-language", "--target-language"


# What every tokenizer offers.


class Tokenizer(ABC):
    """Made from the contents of its files, which are also all that is stored of it."""

    kind: ClassVar[str]
    size: int
    end_id: int
    unknown_id: int | None = None
    languages: tuple[str, ...] = ()  # The model's own codes for those that it has a token or a tag for.
    needs_languages: ClassVar[bool] = False
    # The ids with which every source and every target begins.
    source_start: tuple[int, ...] = ()
    target_start: tuple[int, ...] = ()

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)

    @abstractmethod
    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, the last of which is end-of-sentence."""

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_source(texts)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text, leaving out pieces that aren't text, such as end-of-sentence and `<unk>`."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it."""

    def readable_piece(self, token: int) -> str:
        """The same, for people to read."""
        return self.piece(token)

    @abstractmethod
    def blank_ids(self) -> list[int]:
        """The tokens that add nothing but white space to the decoded text."""

    def for_languages(self, source: str | None, target: str | None) -> Self:
        """This tokenizer, putting whatever tells the model these languages into each text. It is cheap to make."""
        return self

    def language_of(self, token: int) -> str | None:
        """The code of the language that a target's first token stands for, if any."""
        return None

    def language_tag(self, code: str) -> str:
        """The text before a source that asks for one of the model's own `languages`, if it has such tags."""
        return ""

    def identity(self) -> str:
        return hashlib.sha256(b"".join(contents for _, contents in sorted(self.files.items()))).hexdigest()

    def normalizer(self, corpus_stats: CorpusStatistics) -> Callable[[str], str]:
        """What to do to a source before it is encoded. Imported tokenizers have rules of their own."""
        return str

    def translates(self, prefix: str) -> bool:
        """Whether a model with this tokenizer is being asked to translate, as far as its prefix tells."""
        return True

    def split_language_tag(self, text: str) -> tuple[str, str]:
        """A leading instruction that each sentence of the text needs, and the rest."""
        return "", text


# The two ways in which a model is told its languages.


class WithLanguageTokens(Tokenizer):
    """Each side begins with the token of its language, which no text can spell."""

    needs_languages = True
    language_ids: dict[str, int]

    def for_languages(self, source: str | None, target: str | None) -> Self:
        bound = copy.copy(self)
        bound.source_start, bound.target_start = self._start(source, SOURCE_FLAG), self._start(target, TARGET_FLAG)
        return bound

    def language_of(self, token: int) -> str | None:
        return next((code for code, own in self.language_ids.items() if own == token), None)

    def _start(self, code: str | None, setting: str) -> tuple[int, ...]:
        return (self.language_ids[model_language_code(code, self.languages, setting)],) if code else ()


class WithLanguageTags(Tokenizer):
    """A source may begin with a tag for the target's language, which users can also type."""

    tag_form: ClassVar[str]  # With {} for the code.
    typed_tag: ClassVar[re.Pattern[str]]
    _tag = ""

    def for_languages(self, source: str | None, target: str | None) -> Self:
        if not self.languages:
            return self
        bound = copy.copy(self)
        bound._tag = self.language_tag(model_language_code(target, self.languages, TARGET_FLAG)) if target else ""  # noqa: SLF001
        return bound

    def language_tag(self, code: str) -> str:
        return self.tag_form.format(code) + " "

    def split_language_tag(self, text: str) -> tuple[str, str]:
        tag = self.typed_tag.match(text)
        return (tag[1] + " ", text[tag.end() :]) if tag else ("", text)

    def _tagged(self, source: str) -> str:
        """A tag that the text has already is kept."""
        return source if not self._tag or self.typed_tag.match(source) else self._tag + source
