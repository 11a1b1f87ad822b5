"""Finds the one of a model's own language codes that a user means."""

import difflib
import functools
from typing import NamedTuple

from transformer.errors import TransformerError

NEAREST = 3
# The written standard that models mean by the wider code.
WIDER = {"nb": "no"}


class Language(NamedTuple):
    """A code's meaning. deu_Latn, de_DE and de have one `language`, and so do arb and ar."""

    language: str
    script: str | None  # As the code names it.
    territory: str | None
    written_in: str | None  # The script that it names or implies.
    group: str | None  # The macrolanguage that it belongs to, such as no for nb and nn.
    as_named: str | None  # The language, before a macrolanguage took its place.


@functools.lru_cache(4096)
def parsed(code: str) -> Language | None:
    import langcodes  # It is slow to import.
    from langcodes.data_dicts import MACROLANGUAGES

    if not langcodes.tag_is_valid(code):
        return None
    tag = langcodes.get(code).prefer_macrolanguage()
    if not tag.language or not tag.language.isalpha():
        return None
    script = tag.maximize().script
    written_in = "Kore" if script == "Hang" else script  # NLLB's Korean is in the one, and ko implies the other.
    group = MACROLANGUAGES.get(tag.language)
    return Language(tag.language, tag.script, tag.territory, written_in, group, langcodes.get(code).language)


def checked_code(code: str, setting: str) -> Language:
    if not (language := parsed(code)):
        raise TransformerError(f"{setting} can't be {code!r}. It takes a language's code, such as de, zh or pt-BR.")
    return language


def same_language(one: str | None, other: str | None) -> bool:
    """Whether two codes name one language in one script."""
    first, second = (parsed(code) if code else None for code in (one, other))
    if not first or not second:
        return one == other
    return (first.language, first.written_in) == (second.language, second.written_in)


@functools.lru_cache(4096)
def own_code(code: str, own: tuple[str, ...], setting: str) -> str:
    """`own` are the model's codes. `setting` is named in errors."""
    if code in own:
        return code
    fitting = [each for each in own if _spelling(each) == _spelling(code)] or _fitting(code, own)
    if len(fitting) > 1:
        raise TransformerError(
            f"{setting} {code} fits several of the model's languages: {', '.join(fitting)}. Name one."
        )
    if not fitting:
        nearest = ", ".join(_nearest(code, own))
        raise TransformerError(f"{setting} can't be {code!r}: the model has no such language. Its nearest: {nearest}.")
    return fitting[0]


def _spelling(code: str) -> str:
    return code.casefold().replace("-", "_")


def _related(wanted: Language, own: tuple[str, ...]) -> dict[str, Language]:
    """The codes of that language, in any script. Failing those, the codes of its kinds."""
    known = {code: language for code in own if (language := parsed(code))}
    same = {code: each for code, each in known.items() if each.language == wanted.language}
    wider = WIDER.get(wanted.language)
    return same or {
        code: each for code, each in known.items() if wanted.language == each.group or wider == each.language
    }


def _fitting(code: str, own: tuple[str, ...]) -> list[str]:
    if not (wanted := parsed(code)):
        return []
    found = _related(wanted, own)
    if wanted.script or wanted.territory:
        found = {name: each for name, each in found.items() if each.written_in == wanted.written_in}
    # Of pt and pt_BR, each is the better fit for itself, and pt for pt-PT. So it is with scripts.
    for field in ("territory", "script"):
        for value in (getattr(wanted, field), None):
            if closer := {name: each for name, each in found.items() if getattr(each, field) == value}:
                found = closer
                break
    return [name for name, each in found.items() if each.as_named == wanted.as_named] or list(found)


def _nearest(code: str, own: tuple[str, ...]) -> list[str]:
    if (wanted := parsed(code)) and (related := _related(wanted, own)):
        return list(related)

    def likeness(each: str) -> float:
        plain = parsed(each)
        forms = (each, each.partition("_")[0], plain.language if plain else each)
        return max(difflib.SequenceMatcher(None, _spelling(code), _spelling(form)).ratio() for form in forms)

    return sorted(own, key=likeness, reverse=True)[:NEAREST]
