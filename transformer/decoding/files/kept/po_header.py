"""What a gettext header says about the language and its plurals, and what it must say of the output."""

import gettext
import re
from collections.abc import Mapping

from transformer.data.formats.wording import shown
from transformer.text.language_codes import parsed

RULE = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
DEFAULT_RULE = "nplurals=2; plural=(n != 1);"  # What gettext assumes where there is none.


class Header:
    def __init__(self, fields: Mapping[str, str], target_language: str | None, has_plurals: bool) -> None:
        self._own, self._target = _locale(fields.get("Language")), _locale(target_language)
        rule = fields.get("Plural-Forms", "")
        self.lacks_rule = has_plurals and not _forms(rule)
        known = _rule_of(self._own or self._target) if self.lacks_rule else rule
        self._is_guess, self._rule = self.lacks_rule and not known, known or DEFAULT_RULE
        self._count, self._form_of = _forms(self._rule) or (0, [])
        self._is_unnamed = not fields.get("Language")

    def sources(self, singular: str, plural: str) -> list[str]:
        """What each form is translated from."""
        one = self._form_of[1]
        # Russian's form for 1 is also for 21, so "One file" won't do for it, though "%d file" will.
        fits = one not in self._form_of[2:] or all(singular.count(sign) >= plural.count(sign) for sign in "%{")
        return [singular if form == one and fits and self._count > 1 else plural for form in range(self._count)]

    def completed(self, text: str) -> str:
        """The header's own text, with the output's charset and with what a template leaves open."""
        if not re.search(r"^Content-Type:.*charset=UTF-8\b", text, re.IGNORECASE | re.MULTILINE):
            text = _with_field(text, "Content-Type", "text/plain; charset=UTF-8")
        if self._is_unnamed and self._target:
            text = _with_field(text, "Language", self._target)
        return _with_field(text, "Plural-Forms", self._rule) if self.lacks_rule else text

    def warnings(self) -> list[str]:
        warnings = []
        if self._is_guess:
            warnings.append(
                "has no rule for plurals, so it got two forms, as in English. "
                "For another rule, give --target-language, or make the catalogue with msginit."
            )
        if self._own and self._target and self._own.partition("_")[0] != self._target.partition("_")[0]:
            warnings.append(f"its header's language is {shown(self._own)}, but the target is {shown(self._target)}.")
        return warnings


def _locale(code: str | None) -> str | None:
    """As gettext spells it: de for deu_Latn, and pt_BR for pt-BR."""
    language = parsed(code.partition("@")[0]) if code else None
    return "_".join(filter(None, (language.language, language.territory))) if language else None


def _forms(rule: str) -> tuple[int, list[int]] | None:
    """How many forms there are, and which is for each of the first amounts. None for a template's placeholder."""
    if not (found := RULE.search(rule)):
        return None
    try:
        return int(found[1]), list(map(gettext.c2py(found[2].strip()), range(200)))
    except (ValueError, ArithmeticError):
        return None


def _rule_of(language: str | None) -> str | None:
    from babel import UnknownLocaleError
    from babel.messages.plurals import get_plural

    try:
        return get_plural(language).plural_forms if language else None
    except (UnknownLocaleError, ValueError):
        return None


def _with_field(text: str, name: str, value: str) -> str:
    line = f"{name}: {value}\n"
    text, found = re.subn(rf"^{name}:.*\n?", lambda _: line, text, count=1, flags=re.MULTILINE)
    return text if found else text + "\n" * (text[-1:] not in ("", "\n")) + line
