"""The two ways in which a model is told its languages."""

import copy
import re
from typing import ClassVar, Self

from transformer.text.language_codes import own_code
from transformer.text.tokenizer import Tokenizer

SOURCE_FLAG, TARGET_FLAG = "--source-language", "--target-language"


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
        return (self.language_ids[own_code(code, self.languages, setting)],) if code else ()


class WithLanguageTags(Tokenizer):
    """A source may begin with a tag for the target's language, which users can also type."""

    tag_form: ClassVar[str]  # With {} for the code.
    typed_tag: ClassVar[re.Pattern[str]]
    _tag = ""

    def for_languages(self, source: str | None, target: str | None) -> Self:
        if not self.languages:
            return self
        bound = copy.copy(self)
        bound._tag = self.language_tag(own_code(target, self.languages, TARGET_FLAG)) if target else ""  # noqa: SLF001
        return bound

    def language_tag(self, code: str) -> str:
        return self.tag_form.format(code) + " "

    def split_language_tag(self, text: str) -> tuple[str, str]:
        tag = self.typed_tag.match(text)
        return (tag[1] + " ", text[tag.end() :]) if tag else ("", text)

    def _tagged(self, source: str) -> str:
        """A tag that the text has already is kept."""
        return source if not self._tag or self.typed_tag.match(source) else self._tag + source
